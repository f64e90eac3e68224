"""The one loop over tiles. It runs each tile's calls, and gathers their results into whole tensors.

`tiling` and `slices` choose the tiles. Within one, a term that several others read is computed once, and is
freed or overwritten at its last use.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from snugfit.runtime.memory.protocols import Staging
from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.devices import to_device
from snugfit.runtime.pytorch.tensors import Geometry, map_items
from snugfit.runtime.tiles import rules
from snugfit.runtime.tiles.labels import Box
from snugfit.runtime.tiles.spaces import matrix_strides
from snugfit.runtime.tiles.terms import (
    Index,
    Operand,
    RowSpace,
    Slot,
    Term,
    cut,
    is_compact,
    storage_order,
    with_ancestors,
)


class Target(NamedTuple):
    """One output of a term, to be computed whole."""

    term: Term
    output: int
    rows: Index | None = None  # of the term's first `RowSpace`. The others are zero, or stay as they are.
    destination: Tensor | None = None  # an existing tensor to write to


class Read(NamedTuple):
    """An operand of a step."""

    origin: "Step | Slot"
    output: int
    view: Geometry
    picks: tuple[int, Index] | None = None  # a dimension, and the offset of each of its indices


@dataclass(eq=False)
class Step:
    """One term's call for one tile."""

    term: Term
    box: Box
    reads: list[Read]
    space: RowSpace | None = None
    rows: Index | None = None  # of the space
    places: list[Index] | None = None  # for a term that moves rows: where those of each read go
    targets: list[tuple[int, Index | None]] = field(default_factory=list)  # by place, with the rows wanted
    frees: list["Step"] = field(default_factory=list)
    is_read: bool = False  # by a later step
    is_in_place: bool = False  # its result overwrites its first operand

    def layout(self, index: int) -> Geometry | None:
        """Of this tile of an output, as later steps read it."""
        if (output := self.term.outputs[index]) is None:
            return None
        layout = cut(output.layout, output.labels, self.box)._replace(offset=0)
        if self.space is None:
            return layout
        strides, width = matrix_strides(output, self.space.labels)
        return layout._replace(stride=tuple(stride or width for stride in strides))

    @property
    def allocations(self) -> Hashable:
        """All that decides what the step allocates."""
        reads = [(view.size, view.stride, picks is None) for _, _, view, picks in self.reads]
        fills = [rows is None or (len(rows), rows[-1] - rows[0] < len(rows)) for _, rows in self.targets]
        ranges = [(bool(start), length) for start, length in self.box.values()]
        return (
            self.term,
            self.is_in_place,
            *ranges,
            *reads,
            *fills,
            *(place for place, _ in self.targets),
        )

    @property
    def size(self) -> int:
        layouts = filter(None, map(self.layout, range(len(self.term.outputs))))
        return sum(math.prod(layout.size) * layout.dtype.itemsize for layout in layouts)


class Tile(NamedTuple):
    """`plan` gives the steps, in one list or in several that each fit."""

    height: int
    plan: Callable[[], Iterable[list[Step]]]


def with_lifetimes(steps: list[Step]) -> list[Step]:
    """Notes after which step each result is freed, and which steps may overwrite one."""
    last_readers = {origin: step for step in steps for origin, *_ in step.reads}
    for origin, reader in last_readers.items():
        if isinstance(origin, Step):
            reader.frees.append(origin)
            origin.is_read = True
    for step in steps:
        if not (step.term.rule.in_place and step.reads and (own := step.layout(0))):
            continue
        origin, _, view, picks = step.reads[0]
        is_only_use = origin in step.frees and sum(read.origin is origin for read in step.reads) == 1
        is_all = isinstance(origin, Step) and origin.size == math.prod(view.size) * view.dtype.itemsize
        is_alike = math.prod(view.size) == math.prod(own.size) and view.dtype == own.dtype
        is_alike &= step.places is not None or (view.size, storage_order(view)) == (
            own.size,
            storage_order(own),
        )
        step.is_in_place = is_only_use and is_all and is_alike and picks is None and is_compact(view)
    return steps


def peak_of(steps: list[Step]) -> int:
    """The most bytes that a tile's intermediates take at once."""
    peak = live = 0
    sizes = {
        step: 0 if step.targets and (step.term.rule.narrows or step.term.rule.has_addend) else step.size
        for step in steps
    }
    for step in steps:
        gathered = (read.view for read in step.reads if read.picks is not None)
        copies = sum(math.prod(view.size) * view.dtype.itemsize for view in gathered if 0 not in view.stride)
        peak = max(peak, live + copies + (0 if step.is_in_place else sizes[step]))
        live += sizes[step] * step.is_read - sum(sizes[freed] for freed in step.frees)
    return peak


def view_of(tensor: Tensor, view: Geometry) -> Tensor:
    with internals.no_dispatch_modes():
        return tensor.as_strided(view.size, view.stride, tensor.storage_offset() + view.offset)


def _picked(tensor: Tensor, view: Geometry, dim: int, starts: Index) -> Tensor:
    first = int(starts.min())
    unit = int(np.gcd.reduce(starts - first))
    sizes = [size if stride else 1 for size, stride in zip(view.size, view.stride, strict=True)]
    sizes[dim], count = 1, (int(starts.max()) - first) // unit + 1
    table = view_of(tensor, view._replace(size=(count, *sizes), stride=(unit, *view.stride), offset=first))
    rows = table.index_select(0, to_device((starts - first) // unit, tensor.device))
    return rows.transpose(0, dim + 1)[0].expand(view.size)


def _laid_out(tensor: Tensor, layout: Geometry) -> Tensor:
    """Kernels nearly always give these strides anyway."""
    if tensor.dtype == layout.dtype and all(
        tensor.stride(d) == layout.stride[d] for d in storage_order(layout)
    ):
        return tensor
    return tensor.new_empty_strided(layout.size, layout.stride, dtype=layout.dtype).copy_(tensor)


def _in_one_height(term: Term, height: int, args: Any, kwargs: Any) -> Tensor:
    """A product, made of products that all have `height` rows. The last one is padded."""
    place = rules.PRODUCTS[term.operator.name]
    count, parts = args[place].shape[-2], []
    for start in range(0, count, height):
        rows = to_device(np.arange(start, start + height).clip(max=count - 1), args[place].device)
        have_rows = (each.dim() > 1 and each.shape[-2] == count for each in args[: place + 1])
        own = [
            each.index_select(-2, rows) if has else each for each, has in zip(args, have_rows, strict=False)
        ]
        part: Tensor = term.operator.kernel(*own, *args[place + 1 :], **kwargs)[..., : count - start, :]
        if count <= height:
            return part
        parts = parts or [part.new_empty(*part.shape[:-2], count, part.shape[-1])]
        parts[0][..., start : start + height, :].copy_(part)
        del part
    return parts[0]


def _moved(step: Step, parts: list[Tensor], device: torch.device) -> Tensor:
    layout = step.layout(0)
    assert layout is not None and step.rows is not None and step.places is not None
    if step.is_in_place and len(parts) == 1 and np.array_equal(step.places[0], np.arange(len(step.rows))):
        return view_of(parts[0], layout)
    width = math.prod(layout.size) // len(step.rows)
    matrix = torch.zeros(len(step.rows), width, dtype=layout.dtype, device=device)
    for part, places in zip(parts, step.places, strict=True):
        _add_rows(matrix, [places], part.reshape(len(places), width))
    return view_of(matrix, layout)


def _add_rows(total: Tensor, index: list[Index], rows: Tensor) -> None:
    """Each device has one operator that adds repeated indices in the same order every time."""
    places = [to_device(each, total.device) for each in index]
    if total.is_cpu and len(index) == 1:
        total.index_add_(0, places[0], rows)
    elif total.is_cpu:
        for row, *place in zip(rows, *index, strict=True):
            total[tuple(place)].add_(row)
    else:
        total.index_put_(tuple(places), rows, accumulate=True)


class TilePass:
    """A function from the tensors of `slots` to the targets. Its tiles are fixed, and so are its bits."""

    def __init__(
        self, terms: list[Term], targets: list[Target], tiles: list[Tile], device: torch.device, picks: bool
    ) -> None:
        self.targets, self.tiles, self._device, self._picks = targets, tiles, device, picks
        self.staging: Staging | None = None  # set if operands or results may be too large for fast memory
        self.repeats: Callable[[Hashable, Callable[[], None]], None] | None = None  # runs a tile of some kind
        terms = with_ancestors(terms)
        origins = (operand.origin for term in terms for operand in term.operands)
        self.slots = list(dict.fromkeys(origin for origin in origins if isinstance(origin, Slot)))
        shapes = ((term.operator.name, *(each.view.size for each in term.operands)) for term in terms)
        self.signature = hash((len(tiles), *shapes))
        self.heights = product_heights(targets) if picks else {}

    def keep_a_sample(self) -> float:
        """Keeps two tiles of each height, for fake tensors. Gives the cost of all over theirs."""
        by_height: dict[int, list[Tile]] = {}
        for tile in self.tiles:
            by_height.setdefault(tile.height, []).append(tile)
        rows, self.tiles = (
            sum(tile.height for tile in self.tiles),
            [t for ts in by_height.values() for t in ts[:2]],
        )
        return rows / max(1, sum(tile.height for tile in self.tiles))

    def may_write_to(self, destination: Tensor, tensors: list[Tensor]) -> bool:
        """Whether each tile reads no other part of the destination's storage than the one that it writes."""
        storage, whole = destination.untyped_storage(), Geometry.of(destination)
        pairs = zip(self.slots, tensors, strict=True)
        offsets: dict[Step | Slot, int] = {
            s: int(t.storage_offset()) for s, t in pairs if t.untyped_storage() is storage
        }
        for steps in (steps for tile in self.tiles for steps in tile.plan()):
            written = cut(whole, steps[-1].term.rule.outputs[0], steps[-1].box)
            for origin, _, view, _ in (read for step in steps for read in step.reads):
                if origin in offsets and view._replace(offset=view.offset + offsets[origin]) != written:
                    return False
        return True

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        given = dict(zip(self.slots, tensors, strict=True))
        totals = [_Total(each, given, self._device, self._picks, self.staging) for each in self.targets]
        for steps in (steps for tile in self.tiles for steps in tile.plan()):
            if self.repeats is None:
                self._run_tile(steps, given, totals)
            else:
                kind = *(step.allocations for step in steps), *(total.is_empty for total in totals)
                self.repeats(kind, functools.partial(self._run_tile, steps, given, totals))
        return [total.finished() for total in totals]

    def _run_tile(self, steps: list[Step], given: dict[Slot, Tensor], totals: list["_Total"]) -> None:
        values: dict[Step | Slot, list[Any]] = {slot: [tensor] for slot, tensor in given.items()}
        for step in steps:
            values[step] = self._run(step, values, totals)
            for freed in step.frees:
                del values[freed]

    def _run(self, step: Step, values: dict[Step | Slot, list[Any]], totals: list["_Total"]) -> list[Any]:
        term, rule = step.term, step.term.rule
        views = [
            view_of(values[origin][index], view)
            if picks is None
            else _picked(values[origin][index], view, *picks)
            for origin, index, view, picks in step.reads
        ]
        tensors = views if self.staging is None else list(map(self.staging.compacted, views))
        if step.places is not None:
            made: Any = _moved(step, tensors, self._device)
        else:
            operands = iter(tensors)
            args, kwargs = map_items((term.args, term.kwargs), Operand, lambda _: next(operands))
            if step.targets and totals[step.targets[0][0]].accumulates(step, args, kwargs):
                return []
            kernel = rule.in_place if rule.in_place and step.is_in_place else term.operator.kernel
            if term in self.heights and step.space is term.spaces[0]:
                made = _in_one_height(term, self.heights[term], args, kwargs)
            else:
                made = (
                    kernel(*args, **kwargs) if rule.run is None else rule.run(kernel, args, kwargs, step.box)
                )
            written = term.operator.written(args, kwargs) if term.operator.changes_arguments else []
            for view, tensor in zip(views, tensors, strict=True):
                if view is not tensor and any(tensor is each for each in written):
                    view.copy_(tensor)
        results = list(made) if isinstance(made, tuple | list) else [made]
        for place, rows in step.targets:
            totals[place].add(step, rows, results)
        if not step.is_read:
            return []
        layouts = [step.layout(index) if term.is_row_wise(index) else None for index in range(len(results))]
        return [layout and _laid_out(result, layout) for result, layout in zip(results, layouts, strict=True)]


def product_heights(targets: list[Target]) -> dict[Term, int]:
    """The products whose rows must have the same bits as in other passes, each with its one height."""
    is_read = any(each.destination is None and each.term.is_row_wise(each.output) for each in targets)
    is_read &= not any(each.term.rule.narrows and not each.term.product for each in targets)
    products = ((term, term.product) for term in with_ancestors([each.term for each in targets]))
    return {
        term: product.height
        for term, product in products
        if product is not None and term.spaces and (product.is_compared or (is_read and product.is_head))
    }


class _Total:
    """One target, filled tile by tile. A sum over tiles is kept in at least float32."""

    def __init__(
        self,
        target: Target,
        given: dict[Slot, Tensor],
        device: torch.device,
        picks: bool,
        staging: Staging | None,
    ) -> None:
        term, self._index, self._staging = target.term, target.output, staging
        output, self._rule = term.outputs[target.output], term.rule
        assert output is not None
        self._labels, self._dtype = output.labels, output.layout.dtype
        self._sizes = {row.label: row.size for row in term.rows}
        if picks:
            self._sizes = dict(zip(term.spaces[0].labels, term.spaces[0].sizes, strict=True))
        self._summed = [label for label in self._sizes if label not in output.labels]
        self.is_empty = True
        if target.destination is not None:
            self._tensor = target.destination
            return
        is_widened = self._summed and self._dtype.is_floating_point
        dtype = torch.promote_types(self._dtype, torch.float32) if is_widened else self._dtype
        is_zeroed = bool(self._summed) or target.rows is not None
        self._tensor = self._new(output.layout._replace(dtype=dtype), device, is_zeroed)
        if self._summed and self._rule.has_addend:
            self._tensor.copy_(self._addend(term.operands[0], given))

    @staticmethod
    def _addend(operand: Operand, given: dict[Slot, Tensor]) -> Tensor:
        assert isinstance(operand.origin, Slot)
        return view_of(given[operand.origin], operand.view)

    def _new(self, layout: Geometry, device: torch.device, is_zeroed: bool) -> Tensor:
        if self._staging is not None and (away := self._staging.new_if_large(layout, is_zeroed)) is not None:
            return away
        tensor = torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=device)
        return tensor.zero_() if is_zeroed else tensor

    def _change(self, box: Box, change: Callable[[Tensor], Any]) -> None:
        part = view_of(self._tensor, cut(Geometry.of(self._tensor)._replace(offset=0), self._labels, box))
        near = part if self._staging is None else self._staging.compacted(part)
        change(near)
        if near is not part:
            part.copy_(near)

    def accumulates(self, step: Step, args: Any, kwargs: Any) -> bool:
        """Adds the step's result to the total without making it, if the rule has a way."""
        accumulate = self._rule.accumulate
        if accumulate is None or not self._summed or (step.space and len(self._summed) < len(self._sizes)):
            return False
        self._change(step.box, lambda part: accumulate(part, *args, **kwargs))
        return True

    def add(self, step: Step, rows: Index | None, results: list[Any]) -> None:
        if (result := results[self._index]) is None:
            return
        box = step.box
        ranges = [(*box.get(label, (0, self._sizes[label])), self._sizes[label]) for label in self._summed]
        if self._rule.averages and ranges:
            result = result.to(self._tensor.dtype) * math.prod(length / size for _, length, size in ranges)
        is_first = self.is_empty if step.space else not any(start for start, _, _ in ranges)
        self.is_empty = False
        if step.space is not None and len(self._summed) < len(self._sizes):
            self._add_picked(step, rows, result)
        elif ranges and (self._rule.combine is Tensor.add_ or not is_first):
            self._change(box, lambda part: self._rule.combine(part, result))
        else:
            layout = Geometry.of(self._tensor)._replace(offset=0)
            view_of(self._tensor, cut(layout, self._labels, box)).copy_(result)

    def _add_picked(self, step: Step, rows: Index | None, result: Tensor) -> None:
        space, whole = step.space, self._tensor
        assert space is not None and step.rows is not None and rows is not None
        kept = [label for label in space.labels if label in self._labels]
        dims = [self._labels.index(label) for label in kept]
        result = result.movedim(self._labels.index(space.carrier), 0).to(whole.dtype)
        with internals.no_dispatch_modes():
            whole = whole.movedim(dims, list(range(len(dims))))
        result = result.reshape(len(result), *whole.shape[len(dims) :])
        if len(rows) < len(step.rows):
            result = result.index_select(0, to_device(np.searchsorted(step.rows, rows), whole.device))
        index = [
            each
            for k, each in zip(space.labels, np.unravel_index(rows, space.sizes), strict=True)
            if k in kept
        ]
        sizes, strides = whole.shape[: len(dims)], whole.stride()[: len(dims)]
        if all(strides[d] == strides[d + 1] * sizes[d + 1] for d in range(len(dims) - 1)):
            whole, index = whole.flatten(0, len(dims) - 1), [np.ravel_multi_index(index, sizes)]
        if self._summed:
            _add_rows(whole, index, result)
        elif len(index) == 1 and index[0][-1] - index[0][0] == len(rows) - 1:
            whole[index[0][0] : index[0][-1] + 1].copy_(result)
        else:
            whole.index_put_(tuple(to_device(each, whole.device) for each in index), result)

    def finished(self) -> Tensor:
        tensor = self._tensor
        del self._tensor
        if not self._summed or tensor.dtype == self._dtype:
            return tensor
        return self._new(Geometry.of(tensor)._replace(dtype=self._dtype), tensor.device, False).copy_(tensor)
