"""The tensor that stands for a reduction of deferred logits, such as their argmax or a loss for each token.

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
    contents: SharedResult

    @classmethod
    def on(cls, contents: SharedResult, like: Tensor) -> Self:
        pending: Self = internals.make_wrapper(cls, like, contents.lazy_buffer.buffer.device)
        pending.contents = contents
        return pending

    def _is_known(self) -> bool:
        return self.contents.is_real or not self.contents.lazy_buffer.missing().any()

    def _read(self) -> Tensor:
        contents, view = self.contents, Geometry.of(self)
        if not self._is_known():
            fill(contents.context, [(contents.lazy_buffer, positions(view).ravel())])
        return contents.lazy_buffer.at(view)

    def _force(self) -> Tensor:
        self.contents.make_real()
        return self._read()

    def _alias(self, like: Tensor, operator: Operator) -> Self:
        return self.on(self.contents, like)

    @classmethod
    def _postpone(cls, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        tensors = tensors_in((args, kwargs))
        if any(isinstance(tensor, LazyTensor) and not isinstance(tensor, LazyResult) for tensor in tensors):
            return NotImplemented  # the logits' turn
        waiting = [tensor for tensor in tensors if isinstance(tensor, LazyResult) and not tensor._is_known()]
        if operator.is_view and isinstance(args[0], LazyResult) and (waiting or operator.writes):
            return args[0]._view(operator, args, kwargs, args[0].contents.lazy_buffer.buffer.numel())
        if not waiting or not stays_on(waiting[0].device, kwargs) or not all(map(_is_usable, tensors)):
            return None
        context = waiting[0].contents.context
        if any(tensor.contents.context is not context for tensor in waiting):
            return None
        if operator.writes:
            return _in_place(operator, args, kwargs, waiting) if context.may_wait() else None
        if (found := _derived(operator, args, kwargs, waiting)) is None:
            return None
        result = cls.on(SharedResult(waiting[0].contents.results, found[0]), found[1])
        return result if context.may_wait() else result._read()


def _is_usable(tensor: Tensor) -> bool:
    is_ordinary = isinstance(tensor, LazyResult) or (type(tensor) in PLAIN_TYPES and is_dense(tensor))
    return is_ordinary and tensor.numel() <= MOST_ELEMENTS


class _Input(NamedTuple):
    lazy_buffer: LazyBuffer
    view: Geometry


def _derived(
    operator: Operator, args: Args, kwargs: Kwargs, waiting: list[LazyResult]
) -> tuple[LazyBuffer, Tensor] | None:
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
            else Link(tensor.contents.lazy_buffer, positions(Geometry.of(tensor)).ravel(), None)
            for tensor in waiting
        ]

    def frozen(tensor: Tensor) -> _Input | Tensor:
        if any(tensor is each for each in waiting):
            return _Input(tensor.contents.lazy_buffer, Geometry.of(tensor))  # type: ignore[attr-defined]
        return tensor.detach().clone()

    with waiting[0].contents.context.internal_ops():
        inputs = map_items(args, Tensor, frozen)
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
        return Link(tensor.contents.lazy_buffer, read.ravel(), readers.ravel())
    matters = np.broadcast_to(matters, like.shape)
    return Link(tensor.contents.lazy_buffer, read[matters], readers[matters])


def _where_it_matters(operator: Operator, args: Args, tensor: LazyResult) -> Mask | None:
    """Elsewhere the result is the same whatever finite value `tensor` has."""
    name = operator.name
    masks = [arg for arg in args if type(arg) in PLAIN_TYPES and arg.numel() > 1]
    if not masks or sum(arg is tensor for arg in args) > 1:
        return None
    mask = masks[0]
    with tensor.contents.context.internal_ops():
        if name in ("mul", "bitwise_and", "logical_and"):
            return as_array(mask != 0)
        if name in ("eq", "ne") and tensor.contents.lazy_buffer.holds_classes:
            return as_array(mask >= 0)
        if name == "where" and mask is args[0]:
            return as_array(mask != 0 if tensor is args[1] else mask == 0)
        if name == "masked_fill" and mask is args[1] and tensor is args[0]:
            return as_array(mask == 0)
    return None


def _moved(
    operator: Operator, args: Args, kwargs: Kwargs, waiting: list[LazyResult]
) -> tuple[Tensor, list[Link]] | None:
    """Follows the elements through an operator that only moves them."""
    sources = tensors_in(args[0])
    if not all(any(tensor is source for source in sources) for tensor in waiting):
        return None
    if any(source.dtype != sources[0].dtype for source in sources):
        return None
    # An element is named by its position, and by which of the sources has it.
    names = [positions(Geometry.of(source)) * len(sources) + number for number, source in enumerate(sources)]
    try:
        if operator.name in ("stack", "cat"):
            join: Any = np.stack if operator.name == "stack" else np.concatenate
            moved = join(names, operator.argument("dim", args, kwargs, 0))
        else:
            indices = as_indices(args[1] if operator.name == "index" else [args[1]])
            is_mask_of_all = args[1].shape == args[0].shape if operator.name == "masked_select" else True
            if indices is None or not is_mask_of_all:
                return None
            moved = np.asarray(names[0][indices])
    except (IndexError, ValueError):  # PyTorch's to refuse
        return None
    if not 0 < moved.size <= MOST_ELEMENTS:
        return None
    with unobserved():
        like = torch.empty(moved.shape, dtype=sources[0].dtype, device="meta")
    read, owners = np.divmod(moved.ravel(), len(sources))
    return like, [
        Link(source.contents.lazy_buffer, read[owners == number], np.flatnonzero(owners == number))
        for number, source in enumerate(sources)
        if isinstance(source, LazyResult) and not source._is_known()
    ]


def _in_place(operator: Operator, args: Args, kwargs: Kwargs, waiting: list[LazyResult]) -> LazyResult | None:
    target, functional = args[0], out_of_place(operator)
    if not isinstance(target, LazyResult) or target.contents.is_real:
        return None
    if target.numel() != target.contents.lazy_buffer.buffer.numel() or not target.is_contiguous():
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
    target.contents.lazy_buffer = found[0]
    return target
