"""Small storages that are filled on demand, each element from only the rows of logits that it depends on."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.devices import to_device
from snugfit.runtime.pytorch.tensors import Geometry
from snugfit.runtime.rowwise import tile_loop
from snugfit.runtime.rowwise.context import TileContext
from snugfit.runtime.rowwise.terms import Index

Mask = NDArray[np.bool_]

_serials = itertools.count()


class LazyBuffer:
    """A flat storage whose elements may be missing. In this base class, all of them are computed."""

    holds_classes = False  # whether its values are class indices, and so never negative

    def __init__(self, buffer: Tensor, first_projection: int = 0) -> None:
        self.buffer = buffer
        self.first_projection = first_projection  # the number of the oldest projection that it reads
        self.serial = next(_serials)

    def missing(self) -> Mask:
        return np.zeros(self.buffer.numel(), dtype=bool)

    def needs(self, wanted: Mask) -> Iterator[tuple["LazyBuffer", Index]]:
        """The elements of other buffers that the `wanted` elements are computed from."""
        yield from ()

    def at(self, view: Geometry) -> Tensor:
        with internals.no_dispatch_modes():
            return view.on(self.buffer.untyped_storage())


class ReducedBuffer(LazyBuffer):
    """One of the results of a reduction."""

    def __init__(
        self, reduction: tile_loop.Reduction, results: tile_loop.Results, buffer: Tensor, first: int
    ) -> None:
        super().__init__(buffer, first)
        self.reduction, self.results = reduction, results

    def missing(self) -> Mask:
        return np.repeat(~self.results.done, self.buffer.shape[1])


class Link(NamedTuple):
    """Which elements of `lazy_buffer` are read by which elements of a derived buffer."""

    lazy_buffer: LazyBuffer
    read: Index
    readers: Index | None  # one for each of `read`, or None where all of them read all


class DerivedBuffer(LazyBuffer):
    """The result of an operator on other lazy buffers."""

    def __init__(
        self, buffer: Tensor, view: Geometry, links: list[Link], compute: Callable[[], Tensor]
    ) -> None:
        super().__init__(buffer, min(link.lazy_buffer.first_projection for link in links))
        self._view, self._links = view, links
        self._compute: Callable[[], Tensor] | None = compute
        self._missing = np.ones(buffer.numel(), dtype=bool)

    def missing(self) -> Mask:
        return self._missing

    def needs(self, wanted: Mask) -> Iterator[tuple[LazyBuffer, Index]]:
        for lazy_buffer, read, readers in self._links:
            yield lazy_buffer, read if readers is None else read[wanted[readers]]

    def fill(self, wanted: Mask) -> None:
        assert self._compute is not None
        self.at(self._view).copy_(self._compute())
        self._missing = self._missing & ~wanted
        if self._missing.any():  # zero the missing elements, since a NaN there would survive a mask
            self.buffer.masked_fill_(to_device(self._missing, self.buffer.device), 0)
        else:
            self._links, self._compute = [], None


Requests = Iterable[tuple[LazyBuffer, Index | slice]]


def needs_tiles(lazy_buffer: LazyBuffer) -> bool:
    return bool(_work_for([(lazy_buffer, slice(None))])[0])


def fill(context: TileContext, requests: Requests) -> None:
    """Computes the requested elements. All their rows are found first, so that they share tiles."""
    row_requests, derived = _work_for(requests)
    if row_requests or derived:
        with context.internal_ops():
            tile_loop.run(row_requests, {})
            for lazy_buffer, mask in derived:
                lazy_buffer.fill(mask)


def _work_for(requests: Requests) -> tuple[list[tile_loop.RowRequest], list[tuple[DerivedBuffer, Mask]]]:
    """The rows to compute for the requests, and then the derived buffers to fill, inputs first."""
    wanted: dict[LazyBuffer, Mask] = {}

    def want(more: Requests) -> None:
        for lazy_buffer, places in more:
            wanted.setdefault(lazy_buffer, np.zeros(lazy_buffer.buffer.numel(), dtype=bool))[places] = True

    want(requests)
    derived: list[tuple[DerivedBuffer, Mask]] = []
    rows: dict[tuple[tile_loop.Reduction, tile_loop.Results], Mask] = {}
    while wanted:
        lazy_buffer = max(wanted, key=lambda each: each.serial)  # newest first, so after its readers
        if not (mask := wanted.pop(lazy_buffer) & lazy_buffer.missing()).any():
            continue
        want(lazy_buffer.needs(mask))
        if isinstance(lazy_buffer, DerivedBuffer):
            derived.append((lazy_buffer, mask))
        elif isinstance(lazy_buffer, ReducedBuffer):
            key = lazy_buffer.reduction, lazy_buffer.results
            needed = rows.setdefault(key, np.zeros_like(lazy_buffer.results.done))
            needed[np.flatnonzero(mask) // lazy_buffer.buffer.shape[1]] = True
    return [tile_loop.RowRequest(*key, np.flatnonzero(mask)) for key, mask in rows.items()], derived[::-1]
