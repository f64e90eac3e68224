"""The tensor that stands for unevaluated logits.

Views, casts and row-wise scaling stay deferred in `__torch_dispatch__`, beneath real autograd, so any
gradient that does flow through them is PyTorch's own. Any other operator gets evaluated logits.
"""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from snugfit.runtime import internals
from snugfit.runtime.handles import Handle
from snugfit.runtime.head.expression import OPERAND, TILE, Expression, Selection, Step
from snugfit.runtime.head.loss import TILED_LOSSES
from snugfit.runtime.internals import OpOverload
from snugfit.runtime.operators import Args, Kwargs, Operator, describe
from snugfit.runtime.tensors import (
    PLAIN_TYPES,
    Geometry,
    is_dense,
    map_items,
    meta_twin,
    tensors_in,
    unobserved,
)

_ELEMENTWISE = {
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "neg",
    "tanh",
    "sigmoid",
    "clamp",
    "clamp_min",
    "clamp_max",
    "hardtanh",
}
# These hand out the bytes themselves, so they need real memory that stays.
_NEED_MEMORY = {
    Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage,
    Tensor.__dlpack__, Tensor.share_memory_,
}  # fmt: skip
# These read the values without going through an operator.
_NEED_VALUES = {Tensor.tolist, Tensor.__repr__, Tensor.__format__, Tensor.__deepcopy__, Tensor.__reduce_ex__}
_WATCH_GRADIENT = {Tensor.register_hook, Tensor.retain_grad, Tensor.requires_grad_, Tensor.detach_}
_DIFFERENTIATE = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}


class Deferred(Tensor):
    expression: Expression
    # Whether autograd's path from here to the projection is exactly the expression's steps. A detach or a
    # custom Function on the way would be lost by a loss that goes straight to the projection.
    is_faithful: bool

    @staticmethod
    def on(expression: Expression, like: Tensor, is_faithful: bool) -> "Deferred":
        deferred: Deferred = internals.make_wrapper(Deferred, like, expression.device)
        deferred.expression, deferred.is_faithful = expression, is_faithful
        return deferred

    def selection(self) -> Selection | None:
        return self.expression.select(Geometry.of(self))

    def _read(self) -> Tensor:
        return self.expression.read(Geometry.of(self), self.is_contiguous())

    def _force(self) -> Tensor:
        return self.expression.force(Geometry.of(self))

    def _meta(self) -> Tensor:
        whole = torch.empty(self.expression.numel, dtype=self.dtype, device="meta")
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    @internals.hidden_from_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with internals.no_subclass_function():
            if func in TILED_LOSSES and isinstance(args[0], Deferred):
                loss = TILED_LOSSES[func](*args, **kwargs)
                if loss is not None:
                    return loss
            elif func is Tensor.register_hook and internals.is_fsdp_hook(args[-1]):
                pass  # it reads no gradient, so the loss can still be tiled
            elif func in _WATCH_GRADIENT or func in _DIFFERENTIATE:
                watched = args[0] if func in _WATCH_GRADIENT else (args[1:], kwargs)
                for tensor in tensors_in(watched):
                    if isinstance(tensor, Deferred):
                        tensor.expression.watch.is_set = True
            elif (func in _NEED_MEMORY or func in _NEED_VALUES) and isinstance(args[0], Deferred):
                with internals.no_torch_function():
                    real = args[0]._force() if func in _NEED_MEMORY else args[0]._read()
                    args = (real.detach().requires_grad_(args[0].requires_grad), *args[1:])
            return func(*args, **kwargs)

    @classmethod
    @internals.hidden_from_compiler
    def __torch_dispatch__(cls, func: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operator, kwargs = describe(func), kwargs or {}
        if operator.is_composite:
            return internals.call_composite(func, args, kwargs)
        with internals.no_torch_function():
            result = _view(operator, args, kwargs) if operator.is_view else _step(operator, args, kwargs)
            return _evaluated(operator, args, kwargs) if result is None else result


def _is_tracked() -> bool:
    return torch.is_grad_enabled() and internals.outside_custom_forward()


def _view(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    source = args[0]
    with unobserved():
        views = operator.func(source._meta(), *args[1:], **kwargs)
        if any(view.dtype != source.dtype or view.is_neg() for view in tensors_in(views)):
            return None
        if operator.writes:  # such as squeeze_
            source.as_strided_(views.shape, views.stride(), views.storage_offset())
            return source
    is_faithful = source.is_faithful and _is_tracked() and operator.name != "detach"
    return map_items(views, Tensor, lambda view: Deferred.on(source.expression, view, is_faithful))


def _step(operator: Operator, args: Args, kwargs: Kwargs) -> Deferred | None:
    """The deferred result of a call that treats every row alike, or None for any other call."""
    if operator.family not in _ELEMENTWISE and operator.name not in ("clone", "_to_copy", "_log_softmax"):
        return None
    tensors = tensors_in((args, kwargs))
    sources = [tensor for tensor in tensors if isinstance(tensor, Deferred)]
    if len(sources) != 1 or len(tensors) > 2 or tensors_in(kwargs):
        return None
    source = sources[0]
    selection = source.selection()
    if selection is None or selection.axis is None:
        return None
    if operator.writes:
        return _step_in_place(operator, args, kwargs, source, selection) if len(tensors) == 1 else None
    steps = _steps_for(operator, args, kwargs, source, selection.axis)
    if steps is None:
        return None
    with unobserved():
        twins = map_items(args, Tensor, meta_twin)
        result = operator.func(
            *twins, **{name: kwargs[name] for name in kwargs.keys() - {"device", "pin_memory"}}
        )
    if not result.is_floating_point() or result.shape != source.shape:
        return None
    derived = source.expression.derive(selection, steps, result)
    return Deferred.on(derived, result, source.is_faithful and _is_tracked())


def _steps_for(
    operator: Operator, args: Args, kwargs: Kwargs, source: Deferred, axis: int
) -> tuple[Step, ...] | None:
    if operator.name in ("clone", "_to_copy"):
        if kwargs.get("device") not in (None, source.device) or kwargs.get("pin_memory"):
            return None
        dtype = kwargs.get("dtype") or source.dtype
        return () if dtype == source.dtype else (Step(Tensor.to, (TILE, dtype), {}),)
    if operator.name == "_log_softmax":
        _, dim, half_to_float = args
        dtype = torch.float32 if half_to_float else source.dtype
        return (Step(torch.log_softmax, (TILE, 1, dtype), {}),) if dim % source.dim() == axis else None
    places = tuple(TILE if arg is source else OPERAND if isinstance(arg, Tensor) else arg for arg in args)
    operand = next((tensor for tensor in tensors_in(args) if tensor is not source), None)
    if operand is None:
        return (Step(operator.func, places, kwargs),)
    if type(operand) not in PLAIN_TYPES or not is_dense(operand) or operand.dim() > source.dim():
        return None
    shape = (1,) * (source.dim() - operand.dim()) + tuple(operand.shape)
    if operand.numel() != shape[axis] or shape[axis] not in (1, source.shape[axis]):
        return None  # it differs from row to row
    copy = operand.detach().reshape(-1 if operand.dim() else ()).clone()
    return (Step(operator.func, places, kwargs, copy, operand, internals.version(operand)),)


def _step_in_place(
    operator: Operator, args: Args, kwargs: Kwargs, source: Deferred, selection: Selection
) -> Deferred | None:
    """Scaling all of the logits in place adds a step, which every view of them then sees."""
    expression, recipe = source.expression, selection.recipe
    factors = recipe.projection.unchanged_factors()
    is_whole = source.numel() == expression.numel and source.is_contiguous()
    has_history = factors is None or any(factor.requires_grad for factor in factors)
    if not is_whole or args[0] is not source or (has_history and not (source.is_faithful and _is_tracked())):
        return None
    overload = operator.func.name().partition(".")[2] or "default"
    func = getattr(getattr(torch.ops.aten, operator.family), overload)
    assert expression.recipe is not None
    expression.recipe = replace(
        expression.recipe, steps=(*recipe.steps, Step(func, (TILE, *args[1:]), kwargs))
    )
    return cast(Deferred, source)


def _evaluated(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    written = operator.written(args, kwargs)
    real: dict[int, Tensor] = {id(t): t._force() for t in written if isinstance(t, Deferred)}

    def evaluate(tensor: Deferred) -> Tensor:
        if id(tensor) not in real:
            real[id(tensor)] = tensor._force() if operator.is_view else tensor._read()
        return real[id(tensor)]

    real_args, real_kwargs = map_items((args, kwargs), Deferred, evaluate)
    result = operator.func(*real_args, **real_kwargs)
    originals = {id(real[id(t)]): t for t in written if isinstance(t, Deferred)}
    return map_items(result, Tensor, lambda tensor: originals.get(id(tensor), tensor))


def evaluated(tensor: Tensor) -> Tensor:
    """Logits on real memory, for code that will keep them beyond the block."""
    if not isinstance(tensor, Deferred):
        return tensor
    with internals.no_torch_function():
        return tensor._read()


def note_saved(tensor: Tensor, handle: Handle) -> None:
    """Keep a handle from pinning logits that have been, or will be, evaluated."""
    if isinstance(tensor, Deferred):
        handle.watcher = tensor.detach()
        del handle.watcher.expression  # type: ignore[attr-defined]
        if tensor.expression.recipe is None:
            tensor.expression.make_real(handle)
        else:
            tensor.expression.handles.append(handle)
