"""Small storages that are filled on demand, each element from only the rows of logits that it depends on."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from snugfit.runtime import internals
from snugfit.runtime.devices import to_device
from snugfit.runtime.head import tiles
from snugfit.runtime.head.context import Head
from snugfit.runtime.head.terms import Index
from snugfit.runtime.tensors import Geometry

Mask = NDArray[np.bool_]

_serials = itertools.count()


class Cell:
    """One with nothing left to compute."""

    holds_classes = False  # so its values are never negative

    def __init__(self, buffer: Tensor, first_projection: int = 0) -> None:
        self.buffer = buffer
        self.first_projection = first_projection  # the number of the oldest that it keeps alive
        self.serial = next(_serials)

    def missing(self) -> Mask:
        return np.zeros(self.buffer.numel(), dtype=bool)

    def needs(self, wanted: Mask) -> Iterator[tuple["Cell", Index]]:
        yield from ()

    def at(self, view: Geometry) -> Tensor:
        with internals.no_dispatch_modes():
            return view.on(self.buffer.untyped_storage())


class Reduced(Cell):
    """One of the results of a reduction."""

    def __init__(
        self, reduction: tiles.Reduction, results: tiles.Results, buffer: Tensor, first: int
    ) -> None:
        super().__init__(buffer, first)
        self.reduction, self.results = reduction, results

    def missing(self) -> Mask:
        return np.repeat(~self.results.done, self.buffer.shape[1])


class Link(NamedTuple):
    """Which elements of a cell the elements of another read."""

    cell: Cell
    read: Index
    readers: Index | None  # one for each of `read`, or None where all of them read all


class Derived(Cell):
    """The result of an operator on other cells."""

    def __init__(
        self, buffer: Tensor, view: Geometry, links: list[Link], compute: Callable[[], Tensor]
    ) -> None:
        super().__init__(buffer, min(link.cell.first_projection for link in links))
        self._view, self._links = view, links
        self._compute: Callable[[], Tensor] | None = compute
        self._missing = np.ones(buffer.numel(), dtype=bool)

    def missing(self) -> Mask:
        return self._missing

    def needs(self, wanted: Mask) -> Iterator[tuple[Cell, Index]]:
        for cell, read, readers in self._links:
            yield cell, read if readers is None else read[wanted[readers]]

    def fill(self, wanted: Mask) -> None:
        assert self._compute is not None
        self.at(self._view).copy_(self._compute())
        self._missing = self._missing & ~wanted
        if self._missing.any():  # they came from placeholders, and a NaN among them would survive a mask
            self.buffer.masked_fill_(to_device(self._missing, self.buffer.device), 0)
        else:
            self._links, self._compute = [], None


Requests = Iterable[tuple[Cell, Index | slice]]


def needs_tiles(cell: Cell) -> bool:
    return bool(_work_for([(cell, slice(None))])[0])


def fill(head: Head, requests: Requests) -> None:
    """Compute these elements. All the rows that they need are found first, so that they share tiles."""
    uses, derived = _work_for(requests)
    if uses or derived:
        with head.working():
            tiles.run(uses, {})
            for cell, mask in derived:
                cell.fill(mask)


def _work_for(requests: Requests) -> tuple[list[tiles.Use], list[tuple[Derived, Mask]]]:
    wanted: dict[Cell, Mask] = {}

    def want(more: Requests) -> None:
        for cell, places in more:
            wanted.setdefault(cell, np.zeros(cell.buffer.numel(), dtype=bool))[places] = True

    want(requests)
    derived: list[tuple[Derived, Mask]] = []
    rows: dict[tuple[tiles.Reduction, tiles.Results], Mask] = {}
    while wanted:
        cell = max(wanted, key=lambda each: each.serial)  # after all that read it
        if not (mask := wanted.pop(cell) & cell.missing()).any():
            continue
        want(cell.needs(mask))
        if isinstance(cell, Derived):
            derived.append((cell, mask))
        elif isinstance(cell, Reduced):
            key = cell.reduction, cell.results
            needed = rows.setdefault(key, np.zeros_like(cell.results.done))
            needed[np.flatnonzero(mask) // cell.buffer.shape[1]] = True
    return [tiles.Use(*key, np.flatnonzero(mask)) for key, mask in rows.items()], derived[::-1]
