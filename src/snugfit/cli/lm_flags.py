"""The flags that several commands of `snugfit lm` share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from snugfit.cli.flags import PRECISIONS, checked_by, finite, one_of, refuse_both
from snugfit.errors import InputError
from snugfit.recipes.lm.settings import COMBINE, DPO, FORMATS, SFT, WEIGHTS, ModelChoice
from snugfit.text.conversations import FIELDS, is_one_form

MODELS_DIR = Path("models")
DATA = (
    "A text, JSON, JSONL, CSV or Parquet file, a folder, a quoted glob, an .npz archive, or a data set on "
    "the hub as OWNER/NAME[:CONFIG][:SPLIT]."
)
SOURCE = "A run folder, a PEFT adapter, a transformers folder or a hub name."


@checked_by
def _below_one(share: float) -> None:
    if not share < 1:
        raise ValueError(f"{share} is not a share below 1, such as 0.05")


Source = Annotated[str, Argument(metavar="RUN_OR_MODEL", help=SOURCE)]
Model = Annotated[
    str | None, Option(metavar="NAME|DIR", help="A hub name or a folder, of a model or a PEFT adapter.")
]
ModelName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A GPT-2 size (117M, 345M, 774M, 1558M), or a folder in --models-dir.  [default: 117M]",
    ),
]
ModelsDir = Annotated[Path, Option(metavar="DIR", help="Where --model-name looks first.")]
Combine = Annotated[
    int | None,
    Option(
        min=0,
        metavar="N",
        help=f"Join text files until they have this many characters.  [default: {COMBINE}]",
    ),
]
TopK = Annotated[int, Option(min=0, metavar="K", help="Sample among the K likeliest tokens; 0 means all.")]
TopP = Annotated[
    float,
    Option(
        min=0,
        max=1,
        callback=finite,
        metavar="P",
        help="If positive, sample by probability mass, not --top-k.",
    ),
]
Format = Annotated[
    str | None,
    Option(
        help="How to read the files; text learns any as prose.  [default: auto, by name]", **one_of(*FORMATS)
    ),
]
Field = Annotated[
    list[str] | None,
    Option(
        metavar="FIELD=NAME", help="The records' own name for a field, as in prompt=question. Repeatable."
    ),
]
IgnoreField = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Leave this field out of every record and turn. Repeatable."),
]
ChatTemplate = Annotated[
    str | None,
    Option(
        metavar="FILE|MODEL", help="A Jinja template, or a model to borrow it from.  [default: the model's]"
    ),
]
Objective = Annotated[
    str | None,
    Option(
        help="sft learns texts and replies, and dpo prefers chosen to rejected.  [default: sft]",
        **one_of(SFT, DPO),
    ),
]
Beta = Annotated[
    float | None,
    Option(
        min=1e-6, callback=finite, metavar="B", help="Higher keeps dpo nearer to the base.  [default: 0.1]"
    ),
]
ValSplit = Annotated[
    float | None,
    Option(
        min=0, callback=_below_one, metavar="SHARE", help="Hold this share of --dataset out, and score it."
    ),
]
HeldWeights = Annotated[
    str | None, Option(help="Hold the weights in this type.  [default: the run's]", **one_of(*WEIGHTS))
]
Precision = Annotated[
    str | None,
    Option(
        help="Compute in this type.  [default: bf16 if the model is published in 16 bits and the "
        "device is fast in it, or else fp32]",
        **one_of(*PRECISIONS),
    ),
]


def chosen_fields(choices: list[str]) -> dict[str, str]:
    """A bare name is that of the text."""
    fields: dict[str, str] = {}
    for choice in choices:
        field, name = choice.split("=", 1) if "=" in choice else ("text", choice)
        if (field := field.strip().lower()) not in FIELDS or field in fields or not name.strip():
            raise InputError(
                f"--field {choice} must be FIELD=NAME, with each of {', '.join(FIELDS)} at most once"
            )
        fields[field] = name
    if not is_one_form(fields):
        raise InputError(f"--field names {' and '.join(fields)}, which no one form of record has together")
    return fields


def model_choice(model: str | None, model_name: str | None, models_dir: Path) -> ModelChoice:
    refuse_both("--model", model, "--model_name", model_name)
    return ModelChoice(model=model, model_name=model_name, models_dir=models_dir.expanduser())
