"""The flags that commands share, and checks for flags' values."""

import math
import os
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from snugfit.errors import InputError
from snugfit.sizes import parse_limit
from snugfit.training.settings import EACH_EPOCH

NO_BUDGET = "none"
LARGEST_SEED = 2**32 - 1
_RUNS = Path("checkpoint")
PRECISIONS = ("fp32", "bf16", "fp16")


def checked_by(check: Callable[[Any], object]) -> Callable[[Any], Any]:
    """A flag's callback, from a function that raises ValueError."""

    def callback(value: Any) -> Any:
        try:
            if value is not None:
                check(value)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from error
        return value

    return callback


def one_of(*choices: str) -> dict[str, Any]:
    """The arguments of an Option that takes one of some words, in any letter case."""

    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise typer.BadParameter(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return {"parser": parse, "metavar": "|".join(choices)}


@checked_by
def finite(number: float) -> None:
    if not math.isfinite(number):
        raise ValueError(f"{number} is not a finite number")


@checked_by
def _limit_or_none(text: str) -> None:
    if text.lower() != NO_BUDGET:
        parse_limit(text)


@checked_by
def _picture(path: Path) -> None:
    from snugfit.plots import picture_format

    picture_format(path)


def picture(help: str) -> Any:
    return Option(metavar="FILE", dir_okay=False, callback=_picture, help=help)


class OffloadCommand(TyperCommand):
    """Gives a bare `--offload` an empty value, since typer has no flags whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = [
            f"{word}=" if word == "--offload" and following.startswith("-") else word
            for word, following in pairwise([*args, "-"])
        ]
        return super().parse_args(ctx, given)


def limit_of(budget: str | None, offload: str | None) -> str | None:
    """Offload keeps a run within a limit, so without `--budget` it takes the memory that is free."""
    if budget is None:
        return None if offload is None else "auto"
    is_unlimited = budget.lower() == NO_BUDGET
    refuse_both("--offload", offload is not None, "--budget none", is_unlimited)
    return None if is_unlimited else budget


def offload_settings(offload: str | None) -> dict[str, Any]:
    return {"offload": offload is not None, "offload_dir": Path(offload) if offload else None}


def refuse_both(one: str, has_one: object, other: str, has_other: object) -> None:
    if has_one and has_other:
        raise InputError(f"{one} and {other} contradict each other: give one of them")


def run_folder(out: Path | None, run_name: str | None) -> Path:
    refuse_both("--out", out, "--run_name", run_name)
    return out.expanduser() if out else _RUNS / (run_name or "run1")


def launchers_precision(otherwise: str = "fp32") -> str:
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if asked not in ("no", *PRECISIONS):
        raise InputError(f"Accelerate is set to {asked}: give --precision {', '.join(PRECISIONS)}")
    return otherwise if asked == "no" else asked


def out_option(*aliases: str) -> Any:
    help = "The run folder.  [default: checkpoint/run1]"
    return Option("--out", *aliases, "--output-dir", metavar="DIR", help=help)


def steps_between(what: str) -> Any:
    return Option(min=0, metavar="N", help=f"Steps between {what}.  [default: an epoch]")


def or_each_epoch(steps: int | None) -> int:
    return EACH_EPOCH if steps is None else steps


Out = Annotated[Path | None, out_option()]
RunName = Annotated[str | None, Option(metavar="NAME", help="Means --out checkpoint/NAME.")]
Steps = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The total, so the same command resumes.  [default: until Ctrl-C]"),
]
_BUDGET = (
    "The most tensor memory to use, weights and optimizer state included: "
    "a size (12G, 1.5GiB), a share of the device (80%), auto or none."
)
Budget = Annotated[
    str | None, Option(metavar="LIMIT", callback=_limit_or_none, help=f"{_BUDGET}  [default: auto]")
]
OptionalBudget = Annotated[
    str | None,
    Option(metavar="LIMIT", callback=_limit_or_none, help=f"{_BUDGET}  [default: none; auto with --offload]"),
]
Offload = Annotated[
    str | None,
    Option(
        metavar="[DIR]",
        help="Let weights, gradients and optimizer state wait in slower memory, so the budget may be far "
        "below their size: host memory for a GPU, and for the CPU files in DIR or a temporary folder.",
    ),
]
Device = Annotated[
    str, Option(metavar="NAME", help="cpu, cuda, cuda:1, mps, or auto: a GPU if there is one.")
]
Precision = Annotated[
    str | None,
    Option(
        help="Compute in this type, under autocast.  [default: fp32, or that of accelerate launch]",
        **one_of(*PRECISIONS),
    ),
]
Plot = Annotated[Path | None, picture("Draw the result, as .png, .svg or .pdf.")]
Encoding = Annotated[str, Option(metavar="NAME", help="The encoding of the text files.")]
BatchSize = Annotated[int, Option(min=1, metavar="N", help="Examples in a batch.")]
SeqLen = Annotated[
    int | None, Option(min=2, metavar="N", help="Tokens in an example.  [default: the context, at most 1024]")
]
Seed = Annotated[
    int,
    Option(
        "--seed", "--random-seed", min=0, max=LARGEST_SEED, metavar="N", help="Fixes every random choice."
    ),
]
LogLevel = Annotated[
    str,
    Option(
        "--log-level",
        "--log",
        help="debug adds memory reports and tracebacks.",
        **one_of("debug", "info", "warning", "error", "critical"),
    ),
]
LogEvery = Annotated[int, Option(min=1, metavar="N", help="Steps between logged steps.")]
SaveEvery = Annotated[
    int, Option(min=0, metavar="N", help="Steps between checkpoints; 0 saves only at the end.")
]
RestoreFrom = Annotated[
    str,
    Option(
        metavar="latest|fresh|PATH",
        help="Resume the run, start it again, or start it from the weights of a checkpoint or another run.",
    ),
]
