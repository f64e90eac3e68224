"""Refuses a budget that a run cannot meet before it trains, and names one that it can."""

import math
from collections.abc import Callable

from torch.optim import Optimizer

from snugfit.diagnostics.estimates import find_floor, trials_of
from snugfit.diagnostics.trials import UNLIMITED, Trials
from snugfit.errors import LimitNotMet, first_line
from snugfit.runtime.budget import resident_bytes
from snugfit.sizes import format_size
from snugfit.training.display import log
from snugfit.training.task import Task
from snugfit.training.trainer import describe_fixed_memory


def require_fit(
    step: Callable[[], None], task: Task, optimizer: Optimizer, limit: int, excludes_state: bool
) -> None:
    """`excludes_state`: the user's flag gives the limit on top of weights and optimizer state."""
    try:
        with trials_of(step, task.model, optimizer, exact=False) as trials:
            if trials.run(limit).fits:
                return
            uncounted = resident_bytes(task.model, optimizer) if excludes_state else 0
            size = _round_size_that_works(trials, limit, uncounted)
    except Exception as error:  # if the step itself is at fault, it will say so
        log.info("The budget is checked as the run goes, not in advance: %s", first_line(error))
        return
    flag = "--twremat_memlimit" if excludes_state else "--budget"
    raise LimitNotMet(
        f"this run does not fit in {format_size(limit)}, but it does with {flag} {size}.\n"
        f"{describe_fixed_memory(task, optimizer)}\nTry {task.memory_advice}."
    )


def _round_size_that_works(trials: Trials, too_low: int, uncounted: int) -> str:
    floor, _ = find_floor(trials, trials.run(UNLIMITED), too_low)
    name, unit = ("MiB", 2**20) if floor - uncounted > 32 * 2**20 else ("KiB", 2**10)
    count = math.ceil((floor - uncounted) / unit)
    while not trials.run(uncounted + count * unit).fits:  # the limit sets the size of the loss's tiles
        count += count // 100 + 1
    return f"{count}{name}"
