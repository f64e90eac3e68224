import re
from pathlib import Path

import pytest
import typer

from snugfit.cli.app import app

DOCS = Path(__file__).parents[1] / "docs"


def read(name):
    return (DOCS / name).read_text(encoding="utf-8")


def test_the_librarys_example_runs(capsys):
    [example] = re.findall(r"```python\n(.*?)```", read("library.md"), re.DOTALL)
    exec(example, {})
    assert "recompute share" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["train", "encode", "sample"])
def test_every_flag_is_documented(command):
    manual = (read("lm.md") + read("runs.md")).replace("_", "-")
    parameters = typer.main.get_command(app).commands["lm"].commands[command].params
    flags = {flag for parameter in parameters for flag in parameter.opts if flag.startswith("--")}
    assert flags and flags <= set(re.findall(r"`(--[\w-]+)", manual))
