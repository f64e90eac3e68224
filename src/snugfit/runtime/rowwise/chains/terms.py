"""The expression behind a lazy tensor: recorded calls, each of which can compute any range of its rows.

A term holds no tensor, so the tape may keep it. A view is only sizes, strides and an offset, and
`Output.span` works out from those which rows it reads, so no view operator needs code of its own.
"""

import itertools
import math
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import Geometry
from snugfit.runtime.rowwise.chains.rules import Box, Labels, Rule, is_exact


class Row(NamedTuple):
    """One of the dimensions that count a tensor's rows."""

    label: int
    size: int
    stride: int


def storage_order(view: Geometry) -> list[int]:
    """The dimensions that move through the storage, outermost first."""
    dims = (dim for dim, size in enumerate(view.size) if size > 1 and view.stride[dim])
    return sorted(dims, key=lambda dim: -view.stride[dim])


def is_compact(view: Geometry) -> bool:
    """Whether the view covers the start of its storage, each element once."""
    expected = 1
    for dim in reversed(storage_order(view)):
        if view.stride[dim] != expected:
            return False
        expected *= view.size[dim]
    return not view.offset and expected == math.prod(view.size)


def cut(view: Geometry, labels: Labels, box: Box) -> Geometry:
    """The view's part inside the box. A dimension of size 1 is broadcast, and stays."""
    sizes, offset = list(view.size), view.offset
    for dim, label in enumerate(labels):
        if label in box and sizes[dim] > 1:
            start, sizes[dim] = box[label]
            offset += start * view.stride[dim]
    return view._replace(size=tuple(sizes), offset=offset)


def rows_of(view: Geometry, labels: Labels, width: int) -> list[Row]:
    """The view's outer dimensions that may be cut, and that step over whole rows of this width."""
    rows = []
    for dim in storage_order(view):
        if (label := labels[dim]) is None or view.stride[dim] < width:
            break
        rows.append(Row(label, view.size[dim], view.stride[dim]))
    return rows


def row_counts(rows: list[Row]) -> list[int]:
    """Into how many parts the first of these dimensions divides the rows, then the first two, and so on."""
    return list(itertools.accumulate((row.size for row in rows), mul))


class Output:
    """One result of a term, laid out compactly. Its last dimension in memory is never cut."""

    def __init__(self, layout: Geometry, labels: Labels) -> None:
        self.layout, self.labels = layout, labels
        self.numel = math.prod(layout.size)
        self.rows = rows_of(layout, labels, 1 if layout.size[-1:] == (1,) else 2)
        self.width = self.rows[-1].stride if self.rows else self.numel

    def span(self, view: Geometry) -> tuple[Box, int]:
        """The fewest consecutive rows that form a box and contain the view, and their offset."""
        box, offset, last = {}, 0, view.offset + view.extent - 1
        for label, size, stride in self.rows:
            start, end = view.offset // stride % size, last // stride % size + 1
            if end - start < size:
                box[label], offset = (start, end - start), offset + start * stride
            if end - start > 1:
                break
        return box, offset

    def numel_in(self, box: Box) -> int:
        return math.prod(cut(self.layout, self.labels, box).size)


class Slot:
    """Stands for an ordinary tensor that terms read. A pass over the tiles is given the tensor itself."""


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor in a term's arguments: a view of another term's output, or of a slot's tensor."""

    origin: "Term | Slot"
    index: int  # among the origin's outputs
    view: Geometry  # of a slot, the offset counts from its tensor's own
    labels: Labels

    @property
    def output(self) -> Output | None:
        return self.origin.outputs[self.index] if isinstance(self.origin, Term) else None


@dataclass(eq=False)
class Term:
    """One operator call, with an `Operand` for each tensor. It never changes."""

    operator: Operator
    args: Args
    kwargs: Kwargs
    operands: list[Operand]
    outputs: list[Output | None]  # None for a gradient that was not asked for
    rule: Rule
    rows: list[Row]  # the dimensions that a pass cuts, to compute the outputs whole
    depth: int  # of the longest path to a slot

    @property
    def row_count(self) -> int:
        return math.prod(row.size for row in self.rows)

    def is_row_wise(self, index: int) -> bool:
        """Whether a range of this output's rows needs only that range of the term's."""
        output = self.outputs[index]
        kept = set() if output is None else {row.label for row in output.rows}
        return bool(self.rows) and all(row.label in kept for row in self.rows)


def cuts_finely(operand: Operand, rows: list[Row], most: int) -> bool:
    """Whether one of these rows needs one row of a lazy operand, or a small part: `most` elements."""
    output = operand.output
    assert output is not None
    box, _ = output.span(cut(operand.view, operand.labels, {row.label: (0, 1) for row in rows}))
    return output.numel_in(box) <= max(output.width, min(most, output.numel // 4))


def repeats_its_bits(term: Term) -> bool:
    """Whether every pass gives the term the same bits, so that what one selects equals what another sees."""
    return all(is_exact(each.operator, each.args, each.kwargs) for each in with_ancestors([term]))


def with_ancestors(terms: list[Term]) -> list[Term]:
    """These terms and all that they read, each once."""
    found = dict.fromkeys(terms)
    stack = list(found)
    while stack:
        for operand in stack.pop().operands:
            if isinstance(operand.origin, Term) and operand.origin not in found:
                found[operand.origin] = None
                stack.append(operand.origin)
    return list(found)
