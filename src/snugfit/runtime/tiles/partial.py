"""Small results that are filled on demand, each element from only the rows that it depends on.

Waiting has two gains. Rows that a mask goes on to discard are never computed, and a loss that is first read
after backward gets its value from the tiles that give its gradient.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.tensors import Geometry
from snugfit.runtime.tiles.inputs import KeptInput
from snugfit.runtime.tiles.spaces import row_strides
from snugfit.runtime.tiles.steps import Target
from snugfit.runtime.tiles.terms import Index, Mask, Slot, Term, positions

MOST_ELEMENTS = 2**20  # a larger result is computed at once, since each element takes bookkeeping
_MOST_PASSES = 4  # a loop that reads a result in parts then gets all of it, since each pass has a cost
_serials = itertools.count()


class Partial:
    """A flat storage whose elements may be missing. Those are zero."""

    holds_classes = False  # whether its values are class indices, and so never negative

    def __init__(self, buffer: Tensor, oldest: int) -> None:
        self.buffer, self.missing = buffer, np.ones(buffer.numel(), dtype=bool)
        self.oldest = oldest  # counts the leads of all waiting results, up to the oldest that this one reads
        self.serial = next(_serials)

    def at(self, view: Geometry) -> Tensor:
        with internals.no_dispatch_modes():
            return view.on(self.buffer.untyped_storage())


class Reduced(Partial):
    """An output of a term that turns each wide row into a few numbers."""

    def __init__(
        self, buffer: Tensor, oldest: int, term: Term, index: int, inputs: dict[Slot, KeptInput]
    ) -> None:
        super().__init__(buffer, oldest)
        output = term.outputs[index]
        assert output is not None
        self.term, self.inputs, self._index, self._layout = term, inputs, index, output.layout
        self.holds_classes = term.rule.selects and (index == 1 or term.operator.name.startswith("arg"))
        self.passes = 0
        self.gradients: Any = None  # a cross-entropy's `UnitGradients`
        self._row_of = np.empty(buffer.numel(), dtype=np.int64)
        rows = output.layout._replace(stride=row_strides(output, term.spaces[0]))
        self._row_of[positions(output.layout)] = positions(rows)

    def target(self, wanted: Mask) -> Target:
        """For a pass that fills the rows of these elements."""
        return Target(self.term, self._index, np.unique(self._row_of[wanted]), self.at(self._layout))

    def from_lead(self, lead_rows: Index) -> Mask:
        """The missing elements that come from these rows of the lead."""
        return self.missing & np.isin(self.term.spaces[0].lead_rows[self._row_of], lead_rows)

    def note_filled(self, target: Target) -> None:
        assert target.rows is not None
        self.missing, self.passes = self.missing & ~np.isin(self._row_of, target.rows), self.passes + 1
        if not self.missing.any():
            self.inputs, self.gradients = {}, None


class Dependence(NamedTuple):
    """Which elements of `partial` are read by which elements of a derived result."""

    partial: Partial
    read: Index
    readers: Index | None  # one for each of `read`, or None where all of them read all


class Derived(Partial):
    """The result of a call on other partial results."""

    def __init__(self, buffer: Tensor, dependences: list[Dependence], fill: Callable[[Partial], Any]) -> None:
        super().__init__(buffer, min(each.partial.oldest for each in dependences))
        self.dependences, self.fill = dependences, fill


Requests = Iterable[tuple[Partial, Index | slice]]


def work_for(requests: Requests) -> tuple[list[tuple[Reduced, Mask]], list[tuple[Derived, Mask]]]:
    """The elements that a pass must give for the requests, and then those to derive, inputs first."""
    wanted: dict[Partial, Mask] = {}

    def want(more: Requests) -> None:
        for partial, places in more:
            wanted.setdefault(partial, np.zeros_like(partial.missing))[places] = True

    want(requests)
    reduced, derived = [], []
    while wanted:
        partial = max(wanted, key=lambda each: each.serial)  # newest first, so after its readers
        if not (mask := wanted.pop(partial) & partial.missing).any():
            continue
        if isinstance(partial, Reduced):
            reduced.append((partial, mask if partial.passes < _MOST_PASSES else partial.missing))
        elif isinstance(partial, Derived):
            derived.append((partial, mask))
            want((own, read if to is None else read[mask[to]]) for own, read, to in partial.dependences)
    return reduced, derived[::-1]
