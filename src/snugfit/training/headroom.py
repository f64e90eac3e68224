"""Lets an update run with no block, where an equal one has run in a block and left most of the limit free.

A block makes a step of a millisecond three times as long, and with that much room it has nothing to do.
"""

from collections.abc import Hashable, Sequence

from snugfit.runtime import Report
from snugfit.training.task import Batch

# A sparse update's temporaries depend on how many rows differ, and are at most 12 times the gradient. So a
# step takes at most 13 times what a measured one did, above the weights and the optimizer's state.
_LEAST_HEADROOM = 16
_MEASURED_EVERY = 200  # steps


def shapes_of(batches: Sequence[Batch]) -> Hashable:
    return tuple(tuple(each.shape for each in batch.tensors.values()) for batch in batches)


class Headroom:
    """For a task with `has_uniform_steps`."""

    def __init__(self) -> None:
        self._peaks: dict[Hashable, int] = {}  # of the shapes that have room to spare

    def known_peak(self, step: int, shapes: Hashable) -> int | None:
        """The measured peak of an equal update, or None if this one needs a block."""
        return self._peaks.get(shapes) if step % _MEASURED_EVERY else None

    def note(self, shapes: Hashable, report: Report, resident_bytes: int) -> None:
        """An update has run in a block, with these bytes of weights and state both before and after it."""
        own = report.peak - resident_bytes
        if resident_bytes + _LEAST_HEADROOM * own <= report.limit and not report.dropped_by_module:
            self._peaks[shapes] = report.peak
        else:
            self._peaks.pop(shapes, None)
