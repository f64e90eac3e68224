import functools
import re
from pathlib import Path

import pytest
import typer

from snugfit.cli.app import app

DOCS = Path(__file__).parents[1] / "docs"


def read(name):
    return (DOCS / name).read_text(encoding="utf-8")


@pytest.mark.parametrize(("page", "output"), [("library.md", "recompute share"), ("estimate.md", "floor")])
def test_the_example_runs(capsys, page, output):
    [example] = re.findall(r"```python\n(.*?)```", read(page), re.DOTALL)
    exec(example, {})
    assert output in capsys.readouterr().out


@pytest.mark.parametrize(
    "command",
    [
        *("lm train", "lm encode", "lm sample", "bench", "estimate", "solve"),
        *("seq2seq train", "seq2seq decode"),
        *("embeddings train", "embeddings neighbors", "embeddings evaluate"),
        *("transformer datagen", "transformer train", "transformer decode"),
    ],
)
def test_every_flag_is_documented(command):
    manual = (read(f"{command.split()[0]}.md") + read("runs.md") + read("pairs.md")).replace("_", "-")
    group = typer.main.get_command(app)
    parameters = functools.reduce(lambda group, name: group.commands[name], command.split(), group).params
    flags = {flag for parameter in parameters for flag in parameter.opts if flag.startswith("--")}
    assert flags and flags <= set(re.findall(r"`(--[\w-]+)", manual))
