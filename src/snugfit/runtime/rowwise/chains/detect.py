"""Decides which calls on ordinary tensors begin a chain, by their shapes and the limit alone.

A wrong guess costs time or memory, since a lazy tensor can always be evaluated.
"""

import enum

import torch
from torch import Tensor

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import Geometry, is_dense, tensors_in
from snugfit.runtime.rowwise.chains import rules
from snugfit.runtime.rowwise.context import TileContext

_FEWEST_ELEMENTS = 2**16
_FEWEST_ROWS = 16
_LEAST_WIDENING = 1.5  # a product's columns over its inner dimension
_LEAST_BROADCAST = 64  # a mask's elements over those of what it is made from
# What an untiled backward holds at once: tensors as large as a wide product, and as its input.
_WIDE_COPIES, _NARROW_COPIES = 6, 4
_COPIES_WITH_ONE_ACTIVATION = 3
# Attention turns a mask into floats, and those must leave most of the room to the rest of a layer.
_MASK_COPIES = 4
# A Function's own formulas name each step, so all their results are alive together.
_BUFFER_COPIES = 16
# No chain begins with a result below this share of the room. A mask has a quarter of the bytes of its floats.
_SMALLEST_SHARE = 1 / 32


class WholeUse(enum.IntEnum):
    """What can follow a wide product that is left whole. Each needs more room than the one before."""

    NONE = 0
    PARTS = 1  # a loop over small parts of it, such as an RNN's over time
    SHORT_CHAIN = 2  # at most one activation, and a call that narrows it


def _left_factor(operator: Operator, args: Args) -> Tensor | None:
    place = 0 if operator.name in rules.PACKED_PRODUCTS else rules.PRODUCTS.get(operator.name)
    return None if place is None else args[place]


def _has_many_rows(tensor: Tensor) -> bool:
    return tensor.dim() >= 2 and tensor.numel() >= max(_FEWEST_ELEMENTS, _FEWEST_ROWS * tensor.shape[-1])


class Detector:
    """Recognises a product that widens its rows or fills a buffer, and a mask that is broadcast or filled."""

    def __init__(self, context: TileContext) -> None:
        self._context = context

    def smallest_result(self) -> float:
        """In bytes."""
        return max(_FEWEST_ELEMENTS - 1, self._context.room * _SMALLEST_SHARE)

    def may_expand(self, operator: Operator, args: Args, size: int) -> bool:
        """A quick test that spares most calls a meta run. `size` is the bytes of the results."""
        if not rules.has_rule(operator):
            return False
        if (left := _left_factor(operator, args)) is not None:
            return is_dense(left) and size > left.nbytes
        if operator.name in rules.CONSTANTS or (first := next(iter(tensors_in(args)), None)) is None:
            return True
        return is_dense(first) and (_LEAST_BROADCAST * first.numel() <= size or 0 in first.stride())

    def begins_chain(self, operator: Operator, args: Args, kwargs: Kwargs, result: Tensor) -> bool:
        """For a call in forward, with a meta tensor like its result."""
        return self._exceeds_room(self._needed_untiled(operator, args, kwargs, result))

    def whole_use(self, operator: Operator, args: Args, result: Tensor) -> WholeUse:
        """For a call that begins a chain: what it has room for, if it is a product that is left whole."""
        if operator.name not in ("mm", "addmm") or (left := _left_factor(operator, args)) is None:
            return WholeUse.NONE
        if internals.backward_id() >= 0 or not (
            torch.is_grad_enabled() and self._context.owns_saved_tensors()
        ):
            return WholeUse.NONE
        wide = _COPIES_WITH_ONE_ACTIVATION * result.nbytes
        if not self._exceeds_room(wide + _NARROW_COPIES * left.numel() * max(4, left.itemsize)):
            return WholeUse.SHORT_CHAIN
        return WholeUse.PARTS if wide <= self._context.room else WholeUse.NONE

    def fills_wide_buffer(self, operator: Operator, args: Args, out: Tensor) -> bool:
        """Whether a call with `out=` is a product that widens its rows, and too large for many copies."""
        if (left := _left_factor(operator, args)) is None or not (is_dense(out) and _has_many_rows(out)):
            return False
        if args[0] is out:  # a total over chunks
            return False
        is_wide = out.shape[-1] >= _LEAST_WIDENING * left.shape[-1]
        return is_wide and self._exceeds_room(_BUFFER_COPIES * out.numel() * max(4, out.itemsize))

    def _exceeds_room(self, needed: float) -> bool:
        return needed > max(0, self._context.room)

    def _needed_untiled(self, operator: Operator, args: Args, kwargs: Kwargs, result: Tensor) -> float:
        """The bytes that a step would need with this result whole, or 0 if tiles would not help."""
        if not self.expands(operator, args, kwargs, result):
            return 0
        rows, columns = result.shape[-2:]
        as_floats = result.numel() * max(4, result.itemsize)
        if (left := _left_factor(operator, args)) is None:
            is_square = rows <= columns <= 2 * rows
            return _MASK_COPIES * as_floats if is_square or operator.name not in rules.CONSTANTS else 0
        if operator.name in ("mm", "addmm") and (rows, columns) == self._context.whole_head:
            return 0
        # Scores usually go through a softmax in float32.
        wide = as_floats if operator.name.endswith("bmm") else result.nbytes
        needed = _WIDE_COPIES * wide + _NARROW_COPIES * left.numel() * max(4, left.itemsize)
        return (
            needed if torch.is_grad_enabled() or self._context.interceptor.phase.function_call else needed / 2
        )

    def expands(self, operator: Operator, args: Args, kwargs: Kwargs, result: Tensor) -> bool:
        """Whether the result has many rows, and is larger than what it is made from."""
        if not _has_many_rows(result):
            return False
        if (left := _left_factor(operator, args)) is not None:
            inner = left.shape[-1]
            rows = left.shape[-2] if operator.name.endswith("bmm") else left.numel() // max(1, inner)
            return rows >= 2 * inner > 0 and result.shape[-1] >= _LEAST_WIDENING * inner
        if operator.name in rules.CONSTANTS:
            return True
        sizes = (min(each.numel(), Geometry.of(each).extent) for each in tensors_in((args, kwargs)))
        return _LEAST_BROADCAST * max(sizes, default=0) <= result.numel()
