"""A deferred row-wise expression: some rows of a projection, each put through the same steps.

An `Expression` stands for one storage that does not exist yet. Views of it are plain geometry, from which
`Expression.select` works out the rows, so no view operator needs code of its own.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.runtime import internals
from snugfit.runtime.handles import Handle
from snugfit.runtime.head.projection import Projection
from snugfit.runtime.tensors import Geometry
from snugfit.runtime.weak import WeakList

Rows = NDArray[np.int64]

TILE = object()
OPERAND = object()


@dataclass(frozen=True)
class Step:
    """One operator on a tile of shape (rows, classes). `TILE` and `OPERAND` mark places in `args`."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operand: Tensor | None = None  # a copy of a scalar or a per-class tensor
    original: Tensor | None = None  # that tensor itself, with its autograd history
    version: int = 0

    def __call__(self, tile: Tensor, operand: Tensor | None) -> Tensor:
        args = (tile if arg is TILE else operand if arg is OPERAND else arg for arg in self.args)
        result: Tensor = self.func(*args, **self.kwargs)
        return result


@dataclass(frozen=True)
class Recipe:
    projection: Projection
    rows: Rows  # which rows of the projection
    steps: tuple[Step, ...] = ()

    def evaluate(self, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """All its rows, as a matrix."""
        projection, rows = self.projection, self.rows.ravel()
        with projection.head.reads(projection):
            if not self.steps and np.array_equal(rows, np.arange(projection.row_count)):
                return projection.rows(None)
            result = torch.empty(len(rows), width, dtype=dtype, device=device)
            height = projection.head.tile_height(projection.class_count, copies=3)
            for start in range(0, len(rows), height):
                tile = projection.rows(torch.tensor(rows[start : start + height], device=device))
                for step in self.steps:
                    tile = step(tile, step.operand)
                result[start : start + height] = tile
            return result


class Selection(NamedTuple):
    """A view that takes the same run of classes from each of some rows."""

    recipe: Recipe  # its rows have the view's shape without the class axis
    axis: int | None  # None where a single class is taken
    width: int


class Watch:
    """Shared by all that derives from one projection: set when someone asks for the logits' own gradient."""

    is_set = False


class Expression:
    def __init__(
        self, recipe: Recipe, width: int, class_stride: int, like: Tensor, device: torch.device
    ) -> None:
        self.recipe: Recipe | None = recipe  # with rows in the order of the storage; None once evaluated
        self.dense: Tensor | None = None
        self.head = recipe.projection.head
        self.width = width
        self.class_stride = class_stride
        self.dtype = like.dtype
        self.device = device
        self.numel = recipe.rows.size * width
        self.watch = Watch()
        self.handles: WeakList[Handle] = WeakList()

    def select(self, view: Geometry) -> Selection | None:
        recipe, width, class_stride = self.recipe, self.width, self.class_stride
        if recipe is None or 0 in view.size:
            return None
        dims = list(zip(view.size, view.stride, strict=True))
        axis = next(
            (dim for dim, (size, stride) in enumerate(dims) if size > 1 and stride == class_stride), None
        )
        count = 1 if axis is None else dims.pop(axis)[0]
        if math.prod(size for size, _ in dims) > 4 * recipe.rows.size:
            return None
        starts = np.array(view.offset, dtype=np.int64)
        for size, stride in dims:
            starts = starts[..., None] + np.arange(size) * stride
        classes = starts // class_stride % width
        first = int(classes.min())
        if classes.max() != first or first + count > width:
            return None
        places = starts // (class_stride * width) * class_stride + starts % class_stride
        cut = () if count == width else (Step(torch.narrow, (TILE, 1, first, count), {}),)
        return Selection(
            Recipe(recipe.projection, np.asarray(recipe.rows[places]), recipe.steps + cut), axis, count
        )

    def derive(self, selection: Selection, steps: tuple[Step, ...], result: Tensor) -> "Expression":
        """The expression for an operator's result, which is laid out as the meta tensor `result` is."""
        assert selection.axis is not None
        strides = list(result.stride())
        class_stride = strides.pop(selection.axis)
        storage_order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        recipe = selection.recipe
        recipe = replace(
            recipe, rows=recipe.rows.transpose(storage_order).ravel(), steps=recipe.steps + steps
        )
        derived = Expression(recipe, selection.width, class_stride, result, self.device)
        derived.watch = self.watch
        return derived

    def read(self, view: Geometry, is_contiguous: bool) -> Tensor:
        """The view's values. A small part is computed alone, and does not alias the whole."""
        selection = self.select(view) if 2 * math.prod(view.size) <= self.numel else None
        if selection is None:
            return self.force(view)
        matrix = selection.recipe.evaluate(selection.width, self.dtype, self.device)
        if selection.axis is None:
            return matrix.view(view.size)
        part = matrix.view(*selection.recipe.rows.shape, selection.width).movedim(-1, selection.axis)
        return part.contiguous() if is_contiguous else part

    def force(self, view: Geometry) -> Tensor:
        """The view on real memory. The whole storage is evaluated, once."""
        if self.recipe is not None:
            self.head.note_forced()
            matrix = self.recipe.evaluate(self.width, self.dtype, self.device)
            self.dense = matrix.view(-1, self.class_stride, self.width).transpose(1, 2).contiguous()
            self.recipe = None
            for handle in self.handles:
                self.make_real(handle)
        assert self.dense is not None
        with internals.no_dispatch_modes():
            return view.on(self.dense.untyped_storage())

    def make_real(self, handle: Handle) -> None:
        """Point a handle at the evaluated storage, which the pool can then drop like any other."""
        assert handle.tensor is not None
        handle.tensor = self.force(Geometry.of(handle.tensor))
        with internals.no_dispatch_modes():
            self.head.handles.hand_to_pool(handle, handle.tensor)
