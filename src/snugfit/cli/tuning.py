"""The flags that say what is trained, and how the rest is held. `lm train` and `estimate` share them."""

from typing import Annotated

from typer import Option

from snugfit.cli.flags import checked_by, finite, one_of
from snugfit.recipes.lm.settings import ALL_LINEAR, WEIGHTS

_HIGHEST_RANK = 4096


def _sorted_names(text: str) -> str:
    return ",".join(sorted(set(text.replace(",", " ").split())))


@checked_by
def _not_empty(names: str) -> None:
    if not names:
        raise ValueError("it names no layer")


def given(**flags: object) -> dict[str, object]:
    """Those that were left out keep a resumed run's values."""
    return {name: value for name, value in flags.items() if value is not None}


LoraRank = Annotated[
    int | None,
    Option(
        min=0, max=_HIGHEST_RANK, metavar="N", help="Freeze the model and train LoRA adapters of this rank."
    ),
]
LoraAlpha = Annotated[
    float | None,
    Option(
        min=1e-6,
        callback=finite,
        metavar="ALPHA",
        help="Adapters are scaled by this over the rank.  [default: twice the rank]",
    ),
]
LoraTargets = Annotated[
    str | None,
    Option(
        parser=_sorted_names,
        callback=_not_empty,
        metavar="NAMES",
        help=f"The layers to adapt, such as q_proj,v_proj.  [default: {ALL_LINEAR}]",
    ),
]
LoraDropout = Annotated[
    float | None,
    Option(min=0, max=0.99, callback=finite, metavar="P", help="On each adapter's input.  [default: 0]"),
]
Weights = Annotated[
    str | None,
    Option(
        help="With LoRA, hold the frozen weights in this type.  "
        "[default: fp32, or in `lm train` bf16 where that is exact and fast]",
        **one_of(*WEIGHTS),
    ),
]
