import functools
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import typer
from transformers import GPT2LMHeadModel

from snugfit.cli.app import app
from tests.commands import tiny_gpt2
from tests.support import adamw

DOCS = Path(__file__).parents[1] / "docs"


def read(name):
    return (DOCS / name).read_text(encoding="utf-8")


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


@pytest.mark.parametrize(("page", "output"), [("library.md", "recompute share"), ("estimate.md", "floor")])
def test_the_example_runs(capsys, page, output):
    [example] = blocks("python", page)
    exec(example, {})
    assert output in capsys.readouterr().out


def test_the_readmes_loop_trains(capsys):
    model = GPT2LMHeadModel(tiny_gpt2())
    ids, before = torch.randint(300, (2, 16)), model.lm_head.weight.clone()
    given = {"model": model, "optimizer": adamw(model), "loader": [{"input_ids": ids, "labels": ids}] * 2}
    [loop] = blocks("python", "../README.md")
    exec(loop, given)
    assert "recompute share" in capsys.readouterr().out and not torch.equal(model.lm_head.weight, before)


def test_the_readmes_commands_run(cli, tiny_model):
    """With a model and a race that are small enough for a test."""
    shutil.copy(DOCS.parent / "LICENSE", ".")
    text = "".join(blocks("sh", "../README.md")).replace(
        "distilbert/distilgpt2", shlex.quote(str(tiny_model))
    )
    text = text.replace("bench llama", "bench words --seq-len 2 --batch-size 2 --rounds 1 --room 200%")
    commands = [shlex.split(line) for line in re.findall(r"snugfit (.*)", text)]
    assert [cli.run(*command).status for command in commands] == [0] * 4


def test_ci_runs_the_readmes_test_command():
    [command] = re.findall(r"python -m pytest.*", read("../README.md"))
    assert command in read("../.ci/run").splitlines()


def test_every_link_leads_somewhere():
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for name, anchor in re.findall(
            r'(?:\]\(|src=")([^)"#]*)#?([^)"]*)', page.read_text(encoding="utf-8")
        ):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                    page.name
                )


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
