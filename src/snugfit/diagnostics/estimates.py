"""`estimate`: a step's plain peak, a limit that works, and the cost in time of the limits between."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch.nn import Module
from torch.optim import Optimizer

from snugfit.diagnostics.isolation import off_the_meta_device
from snugfit.diagnostics.kernels import NeedsValues
from snugfit.diagnostics.trials import UNLIMITED, Trial, Trials
from snugfit.runtime import device_of, is_in_block, models_and_optimizers
from snugfit.runtime.pytorch.tensors import own_tensors
from snugfit.sizes import format_size

_POINTS = 6
# The floor is found to this share of itself, and raised by as much, as no real step is quite the same.
_PRECISION = 1 / 200
# Trials allow this share of the usual replays, so that a real step at the floor is far from giving up.
REPLAY_SHARE = 1 / 8
_BOUND = "These are upper bounds, since some shapes depend on what the weights compute."


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Sizes are bytes, with weights and optimizer state. `curve` has (limit, extra share of time), rising."""

    plain_peak: int
    floor: int
    curve: list[tuple[int, float]]
    is_bound: bool = False  # a selection by what the weights compute was taken to keep every element

    def __str__(self) -> str:
        rows = [("plain peak", format_size(self.plain_peak)), ("floor", format_size(self.floor)), ("", "")]
        rows.append(("limit", "extra time"))
        rows += [(format_size(limit), f"{extra:.0%}") for limit, extra in reversed(self.curve)]
        rows += [("", ""), (_BOUND, "")] * self.is_bound
        return "\n".join(f"{left:<14}{right:>12}".rstrip() for left, right in rows)


def estimate(
    step: Callable[[], object],
    model: Module | Iterable[Module],
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    exact: bool = False,
    offload: bool | str | os.PathLike[str] = False,
) -> Estimate:
    """Size a step without running its kernels or changing the model, which may be on the meta device.

    step: takes no arguments, and runs forward and backward. It is called several times, on fake tensors.
    model, optimizer, exact, offload: as for `Budget`. An optimizer's state and update are added to the step.
    """
    with trials_of(step, model, optimizer, exact, offloads=bool(offload)) as trials:
        return estimate_from(trials)


def estimate_from(trials: Trials, has_curve: bool = True) -> Estimate:
    """Without `has_curve`, the floor is the curve's only point."""
    plain = _plain_trial(trials)
    floor, at_floor = find_floor(trials, plain)
    points = {floor: at_floor}
    # The limits are closer together near the floor, where the curve bends.
    spread = (floor + (plain.peak - floor) * point**2 // _POINTS**2 for point in range(1, _POINTS + 1))
    points |= {limit: trials.run(limit, REPLAY_SHARE) for limit in spread if has_curve and limit > floor}
    curve, least = [], float("inf")
    for limit, trial in sorted(points.items()):
        if trial.fits:
            least = min(least, trial.seconds)  # a plan for a lower limit serves a higher one
            curve.append((limit, max(0.0, least / plain.seconds - 1) if plain.seconds else 0.0))
    return Estimate(plain.peak, floor, curve, trials.kernels.has_bounded)


def _plain_trial(trials: Trials) -> Trial:
    """If the step needs values, all further trials compute larger tensors and bound the unknown shapes."""
    with suppress(NeedsValues):
        return trials.run(UNLIMITED)
    trials.kernels.tries_harder = True
    return trials.run(UNLIMITED)


@contextmanager
def trials_of(
    step: Callable[[], object],
    model: Module | Iterable[Module],
    optimizer: Optimizer | Iterable[Optimizer] | None,
    exact: bool,
    in_place_of_meta: torch.device | None = None,
    offloads: bool = False,
) -> Iterator[Trials]:
    """Checks the arguments and gives a step's `Trials`, with the models off the meta device meanwhile."""
    if not callable(step):
        raise TypeError(f"step must be a function that takes no arguments, not {type(step).__name__}")
    if is_in_block():
        raise RuntimeError("an estimate cannot be made inside a Budget block")
    models, optimizers = models_and_optimizers(model, optimizer)
    tensors, device = own_tensors(models), device_of(models)
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise ValueError(
            "the model has lazy parameters: run it once, to give them shapes, before an estimate"
        )
    is_meta = any(tensor.is_meta for tensor in tensors)
    if is_meta and (wanted := in_place_of_meta or torch.get_default_device()).type != "meta":
        device = wanted
    with off_the_meta_device(models, device):
        yield Trials(step, models, optimizers, exact, device, is_meta, offloads)


def find_floor(trials: Trials, plain: Trial, too_low: int = 0) -> tuple[int, Trial]:
    """Bisects for the lowest limit that a trial meets. Returns a slightly higher one, and its trial."""
    too_low = too_low if trials.offloads else max(too_low, plain.final_peak - 1)
    enough, reach = max(plain.peak, too_low + 1), int(too_low * _PRECISION) + 1
    while enough - too_low > enough * _PRECISION + 1:
        # The floor of a large model is usually just above what cannot be dropped, so look there first.
        limit = too_low + min(reach, (enough - too_low) // 2)
        trial = trials.run(limit, REPLAY_SHARE)
        too_low, enough = (too_low, limit) if trial.fits else (max(limit, trial.peak - 1), enough)
        reach = max(8 * reach, (enough - too_low) // 16)
    while True:
        enough += int(enough * _PRECISION) + 1024
        if (trial := trials.run(enough, REPLAY_SHARE)).fits:
            return enough, trial
        enough = max(enough, trial.peak)
