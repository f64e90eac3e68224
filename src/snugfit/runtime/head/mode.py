"""The function mode that decides which matrix products are loss heads worth deferring."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from snugfit.runtime import internals
from snugfit.runtime.handles import Handles
from snugfit.runtime.head.deferred import Deferred, note_saved
from snugfit.runtime.head.expression import Expression, Recipe
from snugfit.runtime.head.products import PRODUCTS
from snugfit.runtime.head.projection import Projection
from snugfit.runtime.interceptor import Interceptor
from snugfit.runtime.leaves import Leaves
from snugfit.runtime.ledger import Kind
from snugfit.runtime.pool import Pool
from snugfit.runtime.refusal import users_line
from snugfit.runtime.tensors import PLAIN_TYPES, is_dense, size_in_bytes, unobserved

_FEWEST_CLASSES = 512
_FEWEST_ROWS = 16
# A shape that a model has more often than this belongs to its layers, not to its embeddings and head.
_MOST_HEADS = 4
# Logits-sized tensors that an untiled loss holds at once: at least log-probabilities and two gradients,
# and also the logits and a shifted copy if the caller keeps them.
_FEWEST_COPIES, _MOST_COPIES = 3, 5.25
# Tiles take this share of what weights, gradients and state leave. Taller ones than this are no faster.
_TILE_SHARE = 1 / 4
_TALLEST_TILE = 1024


class HeadMode(TorchFunctionMode):
    def __init__(self, pool: Pool, leaves: Leaves, handles: Handles, interceptor: Interceptor) -> None:
        super().__init__()
        self.pool = pool
        self.leaves = leaves
        self.handles = handles
        self.interceptor = interceptor
        self.forced_at: str | None = None  # the line that last needed logits whole
        self.reading: Projection | None = None
        self._above_state = 0
        self._above_gradients = 0
        self._shape_counts: Counter[tuple[int, ...]] = Counter()
        handles.on_subclass = note_saved

    def begin_block(self, models: list[Module], weights_and_state: int, gradients: int) -> None:
        parameters = {parameter for model in models for parameter in model.parameters()}
        parameters = {parameter for parameter in parameters if not torch.nn.parameter.is_lazy(parameter)}
        self._shape_counts = Counter(tuple(sorted(p.shape)) for p in parameters if p.dim() == 2)
        self._above_state = self.pool.limit - weights_and_state
        self._above_gradients = self._above_state - gradients
        self.forced_at = None

    @internals.hidden_from_compiler
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        product = None if is_dynamo_compiling() else PRODUCTS.get(func)
        if product is not None and (found := product(*args, **kwargs)) is not None:
            hidden, weight, bias, class_dim = found
            if self._is_head([hidden, weight, bias], class_dim):
                return self._defer(hidden, weight.t() if class_dim else weight, bias)
        return func(*args, **kwargs)

    def owns_saved_tensors(self) -> bool:
        """False inside a user's checkpoint, whose second run would not take the same path."""
        return internals.top_pack_hook() in (None, self.handles.pack) and not internals.inside_transform()

    def _is_head(self, factors: list[Any], class_dim: int) -> bool:
        hidden, weight, bias = factors
        if type(weight) not in PLAIN_TYPES or not is_dense(weight) or weight.dim() != 2:
            return False
        classes, width = weight.shape[class_dim], weight.shape[1 - class_dim]
        if classes < _FEWEST_CLASSES or not 0 < 2 * width < classes:
            return False
        given = factors if bias is not None else factors[:2]
        if not all(type(t) in PLAIN_TYPES and is_dense(t) and t.is_floating_point() for t in given):
            return False
        is_valid = (
            hidden.dim() >= 2
            and hidden.shape[-1] == width
            and (bias is None or bias.shape == (classes,))
            and all(t.device == self.pool.ledger.device for t in given)
            and len({_dtype_after_autocast(t) for t in given}) == 1
        )
        may_defer = internals.outside_custom_forward() or torch.is_inference_mode_enabled()
        if not (is_valid and may_defer and self.owns_saved_tensors()):
            return False
        return self._is_too_large(hidden.numel() // width, weight, any(t.requires_grad for t in given))

    def _is_too_large(self, rows: int, weight: Tensor, requires_grad: bool) -> bool:
        """Whether the untiled loss would force replays or a refusal. Only shapes and the limit count."""
        logits = rows * max(weight.shape) * max(4, weight.element_size())
        is_training = requires_grad and torch.is_grad_enabled()
        most = _MOST_COPIES * logits + size_in_bytes(weight) if is_training else (_MOST_COPIES - 2) * logits
        is_head_shaped = self._shape_counts[tuple(sorted(weight.shape))] <= _MOST_HEADS
        if rows < _FEWEST_ROWS or not (is_head_shaped or most > self._above_gradients):
            return False
        held, droppable = self._made_in_this_block()
        if held + most > self._above_gradients:
            return True
        return is_training and held + droppable + _FEWEST_COPIES * logits > self._above_state

    def _made_in_this_block(self) -> tuple[int, int]:
        """What plain PyTorch would hold now, whatever has been dropped: (held by tensors, only saved)."""
        ledger = self.pool.ledger
        held = sum(
            entry.size
            for entry in list(ledger.entries.values())
            if entry.block == ledger.block and entry.kind is Kind.ACTIVATIONS
            if (storage := entry()) is not None and internals.tensors_on(storage)
        )
        droppable = sum(
            claim.value.size
            for claim in self.pool.tape.claims
            if claim.block == ledger.block
            and (claim.storage is None or not internals.tensors_on(claim.storage))
        )
        return held, droppable

    def _defer(self, hidden: Any, weight: Any, bias: Any) -> Tensor:
        factors = [hidden.reshape(-1, hidden.shape[-1]), weight] + ([] if bias is None else [bias])
        factors = [factor.to(_dtype_after_autocast(factor)) for factor in factors]
        with unobserved():
            projection = Projection(self, factors)
            like = torch.empty(*hidden.shape[:-1], weight.shape[0], dtype=factors[0].dtype, device="meta")
        for factor in factors:
            self.pool.ledger.enter(factor.untyped_storage(), Kind.INPUTS)
        recipe = Recipe(projection, np.arange(projection.row_count))
        logits: Tensor = _Project.apply(
            Expression(recipe, like.shape[-1], 1, like, hidden.device), [like], *factors
        )
        return logits

    def tile_height(self, classes: int, copies: int) -> int:
        height = min(_TALLEST_TILE, int(self._above_gradients * _TILE_SHARE) // (4 * classes * copies))
        return height // 16 * 16 if height >= 16 else max(2, height)

    def note_forced(self) -> None:
        self.forced_at = users_line()

    @contextmanager
    def reads(self, projection: Projection) -> Iterator[None]:
        projection.check_readable()
        previous, self.reading = self.reading, projection
        try:
            with internals.no_autocast():
                yield
        finally:
            self.reading = previous

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        previous, self.interceptor.is_recording = self.interceptor.is_recording, False
        try:
            yield
        finally:
            self.interceptor.is_recording = previous


def _dtype_after_autocast(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype is not torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


class _Project(torch.autograd.Function):
    """Gives deferred logits a grad_fn, for the gradients of every use that is not tiled."""

    @staticmethod
    def forward(ctx: Any, expression: Expression, like: list[Tensor], *factors: Tensor) -> Tensor:
        hidden, weight = factors[:2]
        # As in PyTorch's own linear, a factor is saved only if the other one needs its gradient.
        ctx.save_for_backward(
            hidden if weight.requires_grad else None, weight if hidden.requires_grad else None
        )
        ctx.set_materialize_grads(False)
        return Deferred.on(expression, like[0], is_faithful=True)

    @staticmethod
    def backward(ctx: Any, slope: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        if slope is None:
            return (None,) * (2 + len(wanted))
        hidden, weight = ctx.saved_tensors
        slope = slope.reshape(-1, slope.shape[-1])
        of_hidden = slope.mm(weight) if wanted[0] else None
        of_weight = slope.t().mm(hidden) if wanted[1] else None
        return None, None, of_hidden, of_weight, *(slope.sum(0) if want else None for want in wanted[2:])
