"""Decides which matrix products are loss heads whose logits should be lazy."""

from collections import Counter
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Linear, Module
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.parameter import is_lazy

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.modules import members_of
from snugfit.runtime.pytorch.tensors import (
    PLAIN_TYPES,
    is_dense,
    map_items,
    meta_twin,
    size_in_bytes,
    tensors_in,
    unobserved,
)
from snugfit.runtime.rowwise.chains.lazy_rows import LazyRows, around_attention
from snugfit.runtime.rowwise.lazy_tensor import with_memory
from snugfit.runtime.rowwise.loss.expression import Expression, GradRequested, Selection
from snugfit.runtime.rowwise.loss.gradients import Project
from snugfit.runtime.rowwise.loss.hidden_widths import hidden_widths
from snugfit.runtime.rowwise.loss.lazy_result import LazyResult
from snugfit.runtime.rowwise.loss.logits import Logits
from snugfit.runtime.rowwise.loss.pending import PendingResults
from snugfit.runtime.rowwise.loss.products import PRODUCTS
from snugfit.runtime.rowwise.sources import Projection
from snugfit.runtime.rowwise.terms import SourceRef, numbered
from snugfit.runtime.tape.records import Kind

_LAZY_TYPES = {Logits, LazyResult, LazyRows}
_WATCHED = {*PRODUCTS, scaled_dot_product_attention}
_FEWEST_CLASSES = 512
_FEWEST_ROWS = 16
# A shape that a model has more often than this belongs to its layers, not to its embeddings and head.
_MOST_HEADS = 4
# Logits-sized tensors that an untiled loss holds at once: at least log-probabilities and two gradients,
# and also the logits and a shifted copy if the caller keeps them.
_FEWEST_COPIES, _MOST_COPIES = 3, 5.25
_MOST_COPIES_OF_A_PAIR = 7.5  # for a divergence between these logits and earlier ones


def is_head_shaped(classes: int, width: int) -> bool:
    return classes >= _FEWEST_CLASSES and 0 < 2 * width < classes


def _has_head_shape(weight: Any, class_dim: int) -> bool:
    if type(weight) not in PLAIN_TYPES or weight.is_nested or len(shape := weight.shape) != 2:
        return False
    return is_head_shaped(shape[class_dim], shape[1 - class_dim]) and is_dense(weight)


_GIVES_VIEW: dict[tuple[Any, ...], bool] = {}  # a call on meta tensors is slow, and leaves cycles


def _gives_view(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether PyTorch's own result would be a view, which loses its hooks when it is changed in place."""
    with unobserved(), torch.no_grad():
        layouts = ((tensor.shape, tensor.stride()) for tensor in tensors_in((args, kwargs)))
        if (key := (func, *kwargs, *layouts)) not in _GIVES_VIEW:
            args, kwargs = map_items((args, kwargs), Tensor, lambda tensor: meta_twin(tensor).float())
            _GIVES_VIEW[key] = internals.is_view(func(*args, **kwargs))
        return _GIVES_VIEW[key]


class HeadMode(internals.FunctionMode):
    """One block's function mode. It returns `Logits` for a product that looks like a head and is too large.

    It judges by sizes and the limit. A wrong guess costs time or memory, since lazy logits can be evaluated.
    """

    def __init__(
        self, results: PendingResults, models: list[Module], weights_and_state: int, gradients: int
    ) -> None:
        super().__init__()
        self._results, self._context, self._pool, self._models = (
            results,
            results.context,
            results.context.pool,
            models,
        )
        self._above_state = self._pool.limit - weights_and_state - self._pool.first_blas_bytes
        self._shapes_seen: set[tuple[int, int]] = set()
        self._context.begin_block(self._above_state - gradients)

    @cached_property
    def _shape_counts(self) -> Counter[tuple[int, ...]]:
        parameters = (each for each in members_of(self._models).parameters if not is_lazy(each))
        return Counter(tuple(sorted(each.shape)) for each in parameters if each.dim() == 2)

    @cached_property
    def _input_widths(self) -> set[int]:
        modules = (module for model in self._models for module in model.modules())
        return {module.in_features for module in modules if isinstance(module, Linear)}

    @cached_property
    def _hidden_widths(self) -> set[tuple[int, int]]:
        return {each for model in self._models for each in hidden_widths(model)}

    @internals.hidden_from_compiler
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if func not in _WATCHED:
            if len(args) == 2 and type(args[1]) in _LAZY_TYPES and getattr(func, "__name__", "") == "__set__":
                # An assignment such as `kept.data = logits` calls no operator.
                return func(args[0], with_memory(args[1]))
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if (product := PRODUCTS.get(func)) is not None and (found := product(*args, **kwargs)) is not None:
            hidden, weight, bias, class_dim = found
            if _has_head_shape(weight, class_dim):
                with self._pool.lock:
                    if self._is_head([hidden, weight, bias], class_dim):
                        logits = self._defer(hidden, weight, bias, is_transposed=bool(class_dim))
                        return logits.view_as(logits) if _gives_view(func, args, kwargs) else logits
        if func is scaled_dot_product_attention:
            with around_attention(self._context.room, *args, **kwargs):
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _is_head(self, factors: list[Any], class_dim: int) -> bool:
        hidden, weight, bias = factors
        classes, width = weight.shape[class_dim], weight.shape[1 - class_dim]
        stored_dim = class_dim if weight.stride(1) == 1 else 1 - class_dim
        if (classes, stored_dim) in self._hidden_widths:
            return False
        given = factors if bias is not None else factors[:2]
        if not all(type(t) in PLAIN_TYPES and is_dense(t) and t.is_floating_point() for t in given):
            return False
        is_valid = (
            hidden.dim() >= 2
            and hidden.shape[-1] == width
            and (bias is None or bias.shape == (classes,))
            and all(t.device == self._pool.ledger.device for t in given)
            and len({_dtype_after_autocast(t) for t in given}) == 1
        )
        may_defer = internals.outside_custom_forward() or torch.is_inference_mode_enabled()
        if not (is_valid and may_defer and self._context.owns_saved_tensors()):
            return False
        rows = hidden.numel() // width
        is_training = torch.is_grad_enabled() and any(t.requires_grad for t in given)
        if not is_training:
            self._context.shared_shapes.add((rows, classes))
        is_too_large = self._is_too_large(rows, weight, is_training)
        self._context.whole_head = None if is_too_large else (rows, classes)
        return is_too_large

    def _is_too_large(self, rows: int, weight: Tensor, is_training: bool) -> bool:
        """Whether the untiled loss would force replays or a refusal, whatever has been dropped so far."""
        logits = rows * max(weight.shape) * max(4, weight.element_size())
        most = _MOST_COPIES * logits + size_in_bytes(weight) if is_training else (_MOST_COPIES - 2) * logits
        is_rare = self._shape_counts[tuple(sorted(weight.shape))] <= _MOST_HEADS
        may_be_one_of_many = most > self._context.room and max(weight.shape) not in self._input_widths
        if rows < _FEWEST_ROWS or not (is_rare or may_be_one_of_many):
            return False
        held, droppable = self._made_in_this_block()
        shape = rows, max(weight.shape)
        if shape in self._shapes_seen and held >= logits // 2:
            most = max(most, _MOST_COPIES_OF_A_PAIR * logits)
        self._shapes_seen.add(shape)
        slack = self._context.room - held - most
        if slack < 0 or (is_training and held + droppable + _FEWEST_COPIES * logits > self._above_state):
            return True
        if is_rare and slack < most:
            self._context.note_left_whole(logits, self._pool.limit - slack)
        return False

    def _made_in_this_block(self) -> tuple[int, int]:
        """The activation bytes that plain PyTorch would hold now: (in live tensors, only saved)."""
        ledger = self._pool.ledger
        held = sum(
            entry.size
            for entry in list(ledger.entries.values())
            if entry.block == ledger.block and entry.kind is Kind.ACTIVATIONS
            if (storage := entry()) is not None and internals.tensor_count(storage)
        )
        droppable = sum(
            saved_value.value.size
            for saved_value in self._pool.tape.saved_values
            if saved_value.block == ledger.block
            and (saved_value.storage is None or not internals.tensor_count(saved_value.storage))
        )
        return held, droppable

    def _defer(self, hidden: Any, weight: Any, bias: Any, is_transposed: bool) -> Tensor:
        # Autograd would save a matrix of hidden states and a right-hand matrix as they are, and views of the
        # rest. Doing the same gives a later assignment to `.data` the same effect.
        factors = [
            hidden if hidden.dim() == 2 else hidden.reshape(-1, hidden.shape[-1]),
            weight if is_transposed else weight[...],
            *([] if bias is None else [bias[...]]),
        ]
        factors = [factor.to(_dtype_after_autocast(factor)) for factor in factors]
        self._context.projection_count += 1
        # A teacher's results may wait for its student, but a loop must not pile up hidden states.
        self._results.finish(self._context.projection_count - 2)
        with unobserved():
            projection = Projection(self._context, factors, is_transposed)
            like = torch.empty(
                *hidden.shape[:-1], projection.class_count, dtype=factors[0].dtype, device="meta"
            )
        rows = numbered(SourceRef(projection), like.shape[:-1])
        selection = Selection(rows, like.dim() - 1, projection.class_count)
        without_history = Logits.on(
            Expression(selection, like, hidden.device, {GradRequested()}, self._results),
            like,
            has_direct_grad_path=True,
        )
        logits: Tensor = Project.apply(projection, [without_history], *factors)
        return logits


def _dtype_after_autocast(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype is not torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype
