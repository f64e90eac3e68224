"""The part that times the stacks of `snugfit bench stacks` against checkpointing."""

from dataclasses import asdict
from functools import partial

import torch

from accelerator_parts.case import Case, Part
from snugfit.bench import stacks
from snugfit.bench.catalogue import STACK_LAYERS, STACKS


def time_stack(stack: str, case: Case) -> None:
    try:
        row = stacks.measure(stack, torch.device(case.device), case.size(STACK_LAYERS, 2), case.size(15, 1))
    except ModuleNotFoundError as error:
        case.skip(f"{error.name} is not installed")
        return
    case.note(**asdict(row))
    case.check("the limit holds", row.peak_bytes is None or row.peak_bytes <= row.limit_bytes)


PART = Part({stack: partial(time_stack, stack) for stack in STACKS}, case_seconds=90, is_timed=True)
