"""The expression behind a lazy tensor: recorded calls, each of which can compute any range of its rows.

A term holds no tensor, so the tape may keep it. A view is only sizes, strides and an offset, and
`Output.span` works out from those which rows it reads, so no view operator needs code of its own.
"""

import itertools
import math
from dataclasses import dataclass, field
from operator import attrgetter, mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import Geometry
from snugfit.runtime.tiles.labels import Box, Labels, Rule
from snugfit.runtime.tiles.rules import is_exact

Index = NDArray[np.int64]
Mask = NDArray[np.bool_]
_serials = itertools.count()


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


def positions(view: Geometry) -> Index:
    """The storage index of each element of the view."""
    found = np.array(view.offset, dtype=np.int64)
    for size, stride in zip(view.size, view.stride, strict=True):
        found = found[..., None] + np.arange(size) * stride
    return found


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
    """One result of a term, laid out compactly. A range of `rows` never cuts its last dimension in memory."""

    def __init__(self, layout: Geometry, labels: Labels) -> None:
        self.layout, self.labels = layout, labels
        self.numel = math.prod(layout.size)
        self.cut_by(rows_of(layout, labels, 1 if layout.size[-1:] == (1,) else 2))

    def cut_by(self, rows: list[Row]) -> None:
        self.rows = rows
        self.width = rows[-1].stride if rows else self.numel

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


class Lead:
    """Stands for the rows of a term that reads no other. Leads whose rows line up are joined into one."""

    def __init__(self, count: int, is_product: bool) -> None:
        self.count, self.is_product, self.serial = count, is_product, next(_serials)
        self.joined_to: Lead | None = None

    @property
    def root(self) -> "Lead":
        return self if self.joined_to is None else self.joined_to.root


class Link(NamedTuple):
    """Where an operand is for each row of a `RowSpace`. The geometries have a dimension for each label."""

    origin: "RowSpace | None"  # None for a slot
    rows: Geometry  # gives the origin's row
    starts: Geometry  # gives the operand's first element in that row, or in the slot's tensor
    view: Geometry  # of one row's share of the operand, from that element
    dim: int | None  # along which a tile's rows lie. None if all rows share the operand.


@dataclass(eq=False)
class RowSpace:
    """A numbering of a term's rows, such that any of them can be computed together, wherever they lie.

    A tile of n rows has n indices of the `carrier` label, and one of each other label. It is laid out as a
    matrix with n rows, which is how later terms read it.
    """

    labels: tuple[int, ...]
    sizes: tuple[int, ...]
    carrier: int | None  # None if there is only one row
    links: list[Link]
    lead: Lead
    lead_rows: Index  # the lead's row that each row comes from, or -1. Passes cut their tiles by these.
    # For a term that only moves rows and adds them: its own rows, and each operand's that go there.
    moves: list[tuple[Index, Index]] | None = None

    @property
    def count(self) -> int:
        return len(self.lead_rows)


@dataclass
class Product:
    """What is known of a matrix product that stays lazy.

    A product's rounding depends on its shape, so a row's maximum from one pass might equal no element in the
    next. Once elements have been selected, every tile is therefore made of products with `height` rows.
    """

    height: int
    is_head: bool
    trained: tuple[bool, ...]  # whether each operand gets a gradient
    is_compared: bool = False
    cut_by: Lead | None = None  # its rows or its columns, whichever the first reduction left free


@dataclass(eq=False)
class Term:
    """One operator call, with an `Operand` for each tensor. Its values never change."""

    operator: Operator
    args: Args
    kwargs: Kwargs
    operands: list[Operand]
    outputs: list[Output | None]  # None for a gradient that was not asked for
    rule: Rule
    rows: list[Row] = field(default_factory=list)  # the dimensions that a pass may cut into ranges
    spaces: list[RowSpace] = field(default_factory=list)  # the best first
    product: Product | None = None
    serial: int = field(default_factory=_serials.__next__)

    def __post_init__(self) -> None:
        origins = [each.origin for each in self.operands if isinstance(each.origin, Term)]
        self.depth: int = 1 + max(
            (each.depth for each in origins), default=0
        )  # of the longest path to a slot
        self._reads_head: bool = any(each.is_of_head for each in origins)

    @property
    def is_of_head(self) -> bool:
        return self._reads_head or (self.product is not None and self.product.is_head)

    @property
    def row_count(self) -> int:
        return math.prod(row.size for row in self.rows)

    def is_row_wise(self, index: int) -> bool:
        """Whether some of this output's rows need only those rows of the term."""
        if (output := self.outputs[index]) is None:
            return False
        if self.spaces:
            return all(label in output.labels for label in self.spaces[0].labels)
        return bool(self.rows) and {row.label for row in self.rows} <= {row.label for row in output.rows}


def repeats_its_bits(term: Term, fixes_products: bool) -> bool:
    """Whether every pass gives the term the same bits, so that what one selects equals what another sees."""
    return all(
        is_exact(each.operator, each.args, each.kwargs)
        or (fixes_products and bool(each.spaces) and bool(each.product or each.spaces[0].moves))
        for each in with_ancestors([term])
    )


def with_ancestors(terms: list[Term]) -> list[Term]:
    """These terms and all that they read, each once, in the order in which they were made."""
    found, stack = set(terms), list(terms)
    while stack:
        for operand in stack.pop().operands:
            if isinstance(operand.origin, Term) and operand.origin not in found:
                found.add(operand.origin)
                stack.append(operand.origin)
    return sorted(found, key=attrgetter("serial"))
