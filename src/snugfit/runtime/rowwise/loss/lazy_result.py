"""The lazy result of a reduction of logits, such as their argmax or a loss for each token.

Waiting has two gains. Rows that a mask goes on to discard are never computed, and a loss that is first read
after backward gets its value from the tiles that give its gradient.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator, describe
from snugfit.runtime.pytorch.tensors import PLAIN_TYPES, Geometry, is_dense, map_items, tensors_in, unobserved
from snugfit.runtime.rowwise.lazy_tensor import (
    LazyTensor,
    as_array,
    as_indices,
    is_elementwise,
    layout_of,
    out_of_place,
    positions,
    stays_on,
)
from snugfit.runtime.rowwise.loss.lazy_buffers import DerivedBuffer, LazyBuffer, Link, Mask, fill
from snugfit.runtime.rowwise.loss.pending import SharedResult

MOST_ELEMENTS = 2**20  # a larger result is computed at once, since each element takes bookkeeping
_MOVES = ("index", "masked_select", "stack", "cat")


class LazyResult(LazyTensor):
    """A view of a `SharedResult`. Elementwise operators, sums, means, indexing and joins leave it lazy."""

    shared: SharedResult

    @classmethod
    def on(cls, shared: SharedResult, like: Tensor) -> Self:
        result: Self = internals.make_wrapper(cls, like, shared.lazy_buffer.buffer.device)
        result.shared = shared
        return result

    def _is_known(self) -> bool:
        return self.shared.is_real or not self.shared.lazy_buffer.missing().any()

    def _read(self) -> Tensor:
        shared, view = self.shared, Geometry.of(self)
        if not self._is_known():
            fill(shared.context, [(shared.lazy_buffer, positions(view).ravel())])
        return shared.lazy_buffer.at(view)

    def _force(self) -> Tensor:
        self.shared.make_real()
        return self._read()

    def _alias(self, like: Tensor, operator: Operator) -> Self:
        return self.on(self.shared, like)

    @classmethod
    def _postpone(cls, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        tensors = tensors_in((args, kwargs))
        if any(isinstance(tensor, LazyTensor) and not isinstance(tensor, LazyResult) for tensor in tensors):
            return NotImplemented  # PyTorch then tries the `__torch_dispatch__` of the logits
        waiting = [tensor for tensor in tensors if isinstance(tensor, LazyResult) and not tensor._is_known()]
        if operator.is_view and isinstance(args[0], LazyResult) and (waiting or operator.writes):
            return args[0]._view(operator, args, kwargs, args[0].shared.lazy_buffer.buffer.numel())
        if not waiting or not stays_on(waiting[0].device, kwargs) or not all(map(_is_usable, tensors)):
            return None
        context = waiting[0].shared.context
        if any(tensor.shared.context is not context for tensor in waiting):
            return None
        if operator.writes:
            return _in_place(operator, args, kwargs, waiting) if context.may_wait() else None
        if (found := _derived(operator, args, kwargs, waiting)) is None:
            return None
        result = cls.on(SharedResult(waiting[0].shared.results, found[0]), found[1])
        return result if context.may_wait() else result._read()


def _is_usable(tensor: Tensor) -> bool:
    is_ordinary = isinstance(tensor, LazyResult) or (type(tensor) in PLAIN_TYPES and is_dense(tensor))
    return is_ordinary and tensor.numel() <= MOST_ELEMENTS


class _Input(NamedTuple):
    """A lazy argument of a postponed operator, as it was at the time of the call."""

    lazy_buffer: LazyBuffer
    view: Geometry


def _derived(
    operator: Operator, args: Args, kwargs: Kwargs, waiting: list[LazyResult]
) -> tuple[LazyBuffer, Tensor] | None:
    """The buffer and layout of an operator's result on lazy results, or None if it cannot be postponed."""
    name = operator.name
    is_pointwise = is_elementwise(operator) or name in ("clone", "_to_copy")
    if not (is_pointwise or name in ("sum", "mean", *_MOVES)):
        return None
    if name in _MOVES:
        if (moved := _moved(operator, args, kwargs, waiting)) is None:
            return None
        like, links = moved
    elif (found := layout_of(operator, args, kwargs)) is None or found.numel() > MOST_ELEMENTS:
        return None
    else:
        like = found
        links = [
            _pointwise_link(operator, args, tensor, like)
            if is_pointwise
            else Link(tensor.shared.lazy_buffer, positions(Geometry.of(tensor)).ravel(), None)
            for tensor in waiting
        ]

    def snapshot(tensor: Tensor) -> _Input | Tensor:
        if any(tensor is each for each in waiting):
            return _Input(tensor.shared.lazy_buffer, Geometry.of(tensor))  # type: ignore[attr-defined]
        return tensor.detach().clone()

    with waiting[0].shared.context.internal_ops():
        inputs = map_items(args, Tensor, snapshot)
        buffer = torch.zeros(like.numel(), dtype=like.dtype, device=waiting[0].device)

    def compute() -> Tensor:
        result: Tensor = operator.func(
            *map_items(inputs, _Input, lambda it: it.lazy_buffer.at(it.view)), **kwargs
        )
        return result

    lazy_buffer = DerivedBuffer(buffer, Geometry.of(like), links, compute)
    lazy_buffer.holds_classes = name in ("clone", "index") and links[0].lazy_buffer.holds_classes
    return lazy_buffer, like


def _pointwise_link(operator: Operator, args: Args, tensor: LazyResult, like: Tensor) -> Link:
    read, readers = np.broadcast_to(positions(Geometry.of(tensor)), like.shape), positions(Geometry.of(like))
    if (matters := _where_it_matters(operator, args, tensor)) is None:
        return Link(tensor.shared.lazy_buffer, read.ravel(), readers.ravel())
    matters = np.broadcast_to(matters, like.shape)
    return Link(tensor.shared.lazy_buffer, read[matters], readers[matters])


def _where_it_matters(operator: Operator, args: Args, tensor: LazyResult) -> Mask | None:
    """The elements whose result depends on `tensor`, provided that it is finite. None means all of them."""
    name = operator.name
    masks = [arg for arg in args if type(arg) in PLAIN_TYPES and arg.numel() > 1]
    if not masks or sum(arg is tensor for arg in args) > 1:
        return None
    mask = masks[0]
    with tensor.shared.context.internal_ops():
        if name in ("mul", "bitwise_and", "logical_and"):
            return as_array(mask != 0)
        if name in ("eq", "ne") and tensor.shared.lazy_buffer.holds_classes:
            return as_array(mask >= 0)
        if name == "where" and mask is args[0]:
            return as_array(mask != 0 if tensor is args[1] else mask == 0)
        if name == "masked_fill" and mask is args[1] and tensor is args[0]:
            return as_array(mask == 0)
    return None


def _moved(
    operator: Operator, args: Args, kwargs: Kwargs, waiting: list[LazyResult]
) -> tuple[Tensor, list[Link]] | None:
    """The layout and links of the result of an operator that only moves elements."""
    sources = tensors_in(args[0])
    if not all(any(tensor is source for source in sources) for tensor in waiting):
        return None
    if any(source.dtype != sources[0].dtype for source in sources):
        return None
    # Each element gets an id that encodes its position and which input it comes from.
    ids = [positions(Geometry.of(source)) * len(sources) + number for number, source in enumerate(sources)]
    try:
        if operator.name in ("stack", "cat"):
            join: Any = np.stack if operator.name == "stack" else np.concatenate
            moved = join(ids, operator.argument("dim", args, kwargs, 0))
        else:
            indices = as_indices(args[1] if operator.name == "index" else [args[1]])
            is_mask_of_all = args[1].shape == args[0].shape if operator.name == "masked_select" else True
            if indices is None or not is_mask_of_all:
                return None
            moved = np.asarray(ids[0][indices])
    except (IndexError, ValueError):  # PyTorch will raise its own error
        return None
    if not 0 < moved.size <= MOST_ELEMENTS:
        return None
    with unobserved():
        like = torch.empty(moved.shape, dtype=sources[0].dtype, device="meta")
    read, owners = np.divmod(moved.ravel(), len(sources))
    return like, [
        Link(source.shared.lazy_buffer, read[owners == number], np.flatnonzero(owners == number))
        for number, source in enumerate(sources)
        if isinstance(source, LazyResult) and not source._is_known()
    ]


def _in_place(operator: Operator, args: Args, kwargs: Kwargs, waiting: list[LazyResult]) -> LazyResult | None:
    """Postpones an in-place operator on a whole result, by giving the result a derived buffer."""
    target, functional = args[0], out_of_place(operator)
    if not isinstance(target, LazyResult) or target.shared.is_real:
        return None
    if target.numel() != target.shared.lazy_buffer.buffer.numel() or not target.is_contiguous():
        return None
    if operator.name == "index_put_":  # as in `losses[~mask] = 0`
        indices, value, *accumulate = args[1:]
        is_fill = len(indices) == 1 and indices[0].dtype is torch.bool and indices[0].shape == target.shape
        if not is_fill or value.dim() or any(accumulate):
            return None
        functional, args = describe(torch.ops.aten.masked_fill.Tensor), (target, indices[0], value)
    if functional is None or not is_elementwise(functional):
        return None
    found = _derived(functional, args, kwargs, waiting)
    if found is None or Geometry.of(found[1]) != Geometry.of(target):
        return None
    target.shared.lazy_buffer = found[0]
    return target
