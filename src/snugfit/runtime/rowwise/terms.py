"""Row-wise expressions: matrices whose every row can be computed without the others.

An expression is a graph of terms. Each term is a `SourceRef`, or a `Step` on `Rows` of other terms.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.runtime.rowwise.sources import Projection, RowOperand, Source

Index = NDArray[np.int64]


class SourceRef(NamedTuple):
    """A term that reads a source directly."""

    source: Source
    is_flipped: bool = False  # its columns serve as rows, as in the second half of a contrastive loss


@dataclass(frozen=True, eq=False)
class Step:
    """A term that applies one operator to matrices of shape (rows, classes), given in `args` as `Rows`."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_elementwise: bool

    @cached_property
    def size(self) -> int:
        """The number of terms in its expression, counting a shared term once for each use."""
        return 1 + sum(arg.size for arg in self.args if isinstance(arg, Rows))


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a term, in any order and shape."""

    term: SourceRef | Step
    index: Index
    is_constant: bool = False  # no gradient flows into it

    @property
    def size(self) -> int:
        return self.term.size if isinstance(self.term, Step) else 1

    def take(self, places: Any) -> "Rows":
        return self.at(self.index[places])

    def at(self, index: Any) -> "Rows":
        return replace(self, index=np.asarray(index))

    def flat(self) -> "Rows":
        return self.at(self.index.ravel())

    def then(self, func: Any, *args: Any, is_elementwise: bool = False, **kwargs: Any) -> "Rows":
        """These rows, passed through `func` as its first argument."""
        return numbered(Step(func, (self.flat(), *args), kwargs, is_elementwise), self.index.shape)

    def inputs(self) -> list["Rows"]:
        """The rows of the step's arguments that these rows are computed from."""
        assert isinstance(self.term, Step)
        return [
            Rows(arg.term, arg.index[self.index], arg.is_constant or self.is_constant)
            for arg in self.term.args
            if isinstance(arg, Rows)
        ]

    def leaves(self) -> Iterator[tuple[SourceRef, "Rows"]]:
        """Each reference to a source in the expression, with the rows that are read from it."""
        if isinstance(self.term, SourceRef):
            yield self.term, self
        else:
            for rows in self.inputs():
                yield from rows.leaves()

    @cached_property
    def sources(self) -> list[Source]:
        return list({ref.source: None for ref, _ in self.leaves()})

    @cached_property
    def trained(self) -> list[Source]:
        """The sources that a gradient of these rows reaches."""
        reached = {ref.source: None for ref, rows in self.leaves() if not rows.is_constant}
        return [source for source in reached if any(source.wanted)]

    @cached_property
    def lead(self) -> tuple[SourceRef, Index]:
        """The projection by whose rows the work is split into tiles, and its row for each of these.

        It is the newest trained projection, or else the newest, so that its several uses can share tiles.
        """
        _, ref, index = max(
            (
                ((ref.source in self.trained, ref.source.number), ref, rows.index)
                for ref, rows in self.leaves()
                if isinstance(ref.source, Projection)
            ),
            key=lambda found: found[0],
        )
        return ref, index

    @property
    def lead_shape(self) -> tuple[int, int]:
        """The rows and classes of the leading projection."""
        projection = self.lead[0].source
        assert isinstance(projection, Projection)
        return projection.row_count, projection.class_count

    def beneath(self, func: Any) -> "Rows | None":
        """The input of the last step if that step is `func`, looking through casts to float32."""
        rows = self.uncast()
        return rows.inputs()[0] if isinstance(rows.term, Step) and rows.term.func is func else None

    def uncast(self) -> "Rows":
        term = self.term
        if isinstance(term, Step) and term.func is Tensor.to and term.args[1] is torch.float32:
            return self.inputs()[0].uncast()
        return self

    def flipped(self, height: int, width: int) -> "Rows | None":
        """The transpose of this whole matrix, if that is a row-wise expression too."""
        term = self.term
        source = term.source if isinstance(term, SourceRef) else None
        if isinstance(term, SourceRef) and isinstance(source, RowOperand):
            if term.is_flipped or len(source.row_shape) != 1:
                return None
            if source.row_shape[0] > 1 and not np.array_equal(self.index, np.arange(source.row_shape[0])):
                return None
            return replace(self, term=SourceRef(source, True), index=np.arange(width))
        if not np.array_equal(self.index, np.arange(height)):
            return None
        if isinstance(term, SourceRef):
            assert isinstance(source, Projection)
            if term.is_flipped or source.has_bias or source.row_count != height:
                return None
            return replace(self, term=SourceRef(source, True), index=np.arange(width))
        flips = {id(arg): arg.flipped(height, width) for arg in term.args if isinstance(arg, Rows)}
        if not term.is_elementwise or None in flips.values():
            return None
        args = tuple(flips.get(id(arg), arg) for arg in term.args)
        return replace(self, term=replace(term, args=args), index=np.arange(width))


def numbered(term: SourceRef | Step, shape: tuple[int, ...]) -> Rows:
    """All rows of a term, in order, arranged in `shape`."""
    return Rows(term, np.arange(math.prod(shape)).reshape(shape))
