"""Computes the gradients of hidden states, weight and bias without building the gradient of the logits.

`Reduce.backward` returns None for the logits, and leaves its work in `PendingResults.deferred_grads`: rows to
compute, or gradients that it has already summed. Autograd runs `Project.backward` after every consumer of the
logits, and that computes all the queued rows in one pass over the tiles.

A hook on the logits, or `create_graph=True`, needs their whole gradient and is not tiled.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.runtime.memory.protocols import DiscardCost
from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.devices import to_device
from snugfit.runtime.rowwise import tile_loop
from snugfit.runtime.rowwise.context import TileContext
from snugfit.runtime.rowwise.lazy_tensor import as_array
from snugfit.runtime.rowwise.loss.lazy_buffers import Mask
from snugfit.runtime.rowwise.loss.lazy_matrix import LazyMatrix
from snugfit.runtime.rowwise.loss.pending import DeferredGrad
from snugfit.runtime.rowwise.sources import Projection, RowOperand
from snugfit.runtime.rowwise.tile_values import GradBuffers, GradBuffersBySource
from snugfit.runtime.tape.records import Kind


class Project(torch.autograd.Function):
    """Gives lazy logits their autograd history. Backward adds up the tiled and the untiled gradients."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, logits: list[LazyMatrix], *factors: Tensor) -> Tensor:
        hidden, weight = factors[:2]
        # As in PyTorch's own linear, a factor is saved only if the other one needs its gradient.
        ctx.save_for_backward(
            hidden if weight.requires_grad else None, weight if hidden.requires_grad else None
        )
        ctx.set_materialize_grads(False)
        ctx.results, ctx.number = logits[0].expression.results, projection.number
        ctx.is_transposed = projection.is_transposed
        return logits.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        totals: list[Tensor | None] = [None] * len(wanted)
        if (
            deferred := ctx.results.deferred_grads.pop((internals.backward_id(), ctx.number), None)
        ) is not None:
            with ctx.results.context.internal_ops():
                tile_loop.run(
                    deferred.row_requests,
                    {deferred.projection: deferred.grad_buffers.open(deferred.projection)},
                )
                ctx.results.finish_free()
            totals = deferred.grad_buffers.totals
        if grad is not None:  # from the uses that were not tiled
            hidden, weight = ctx.saved_tensors
            weight = weight.t() if ctx.is_transposed and weight is not None else weight
            matrix = grad.reshape(-1, grad.shape[-1])
            formulas = (lambda: matrix.mm(weight), lambda: matrix.t().mm(hidden), lambda: matrix.sum(0))
            for place in np.flatnonzero(wanted):
                part, total = formulas[place](), totals[place]
                totals[place] = part if total is None else total.add_(part)
        if ctx.is_transposed and totals[1] is not None:
            totals[1] = totals[1].t()
        return None, None, *totals


@dataclass(eq=False)
class ReductionState:
    """What `Reduce.backward` needs to know of a reduction of logits that require a gradient."""

    logits: LazyMatrix
    axis: int
    reduction: tile_loop.Reduction
    results: tile_loop.Results
    counted: Mask  # the rows that have a gradient
    # A sum's gradients can be formed with its value and scaled later, which saves a third of the products.
    is_summed: bool
    prepared: GradBuffersBySource | None = None

    def __post_init__(self) -> None:
        self.context: TileContext = self.logits.expression.context
        self.grad_requests = self.logits.expression.grad_requests
        self.version = internals.version(self.logits)
        self.trained = self.reduction.rows.trained
        self.originals = [source.unchanged_originals() or [] for source in self.trained]

    def discard(self, needed_soon: Collection[Any]) -> None:
        self.prepared = None  # backward recomputes them, bit for bit

    def needs_whole_gradient(self) -> bool:
        """Whether the logits' gradient is asked for, or an operand that autograd would read has been written.

        Tiles would use the operand's old values, where plain PyTorch's backward uses the new ones.
        """
        operands = (each for each in self.reduction.rows.sources if isinstance(each, RowOperand))
        has_changed = any(each.is_saved and not each.unchanged_originals() for each in operands)
        return has_changed or any(request.is_set for request in self.grad_requests)

    def _buffers_by_source(self, factors: list[list[Tensor]]) -> GradBuffersBySource:
        pairs = zip(self.trained, factors, strict=True)
        return {source: GradBuffers(source.as_factors(own)) for source, own in pairs}

    def to_save(self) -> list[Tensor]:
        """The originals to save. One that PyTorch's product would not save skips the version check."""
        saved = []
        for source, own in zip(self.trained, self.originals, strict=True):
            is_read = [*source.wanted[1::-1], False] if isinstance(source, Projection) else [True]
            saved += [
                tensor if read else internals.data_of(tensor)
                for tensor, read in zip(own, is_read, strict=False)
            ]
        return saved

    def _request(self, rows: Mask, grad_output: Tensor) -> tile_loop.RowRequest:
        return tile_loop.RowRequest(self.reduction, self.results, np.flatnonzero(rows), grad_output)

    def _request_of_sum(self) -> tile_loop.RowRequest:
        return self._request(self.counted, torch.ones_like(self.results.buffers[0]))

    def prepare(self) -> None:
        """Computes a sum's gradients in forward, from the same tiles as its value, if they fit."""
        pool = self.context.pool
        # Only one reduction is prepared at a time, or a loss per time step would hold a weight gradient each.
        if any(getattr(other, "prepared", None) for other in pool.discardables[DiscardCost.TIME]):
            return
        request, by_source = self._request_of_sum(), self._buffers_by_source(self.originals)
        size = tile_loop.working_size(request, by_source)
        # A request that is sure to fail would still drop every saved tensor.
        may_fit = size <= pool.limit - (0 if pool.block.offloader else pool.fixed_bytes)
        if may_fit and pool.try_to_make_room(size):
            self.prepared = _accumulate(request, by_source)
            pool.discardables[DiscardCost.TIME].append(self)
            totals = (total for grad_buffers in by_source.values() for total in grad_buffers.totals)
            pool.ledger.count((total for total in totals if total is not None), Kind.GRADIENTS)

    def backward(self, grad_output: Tensor, saved: list[list[Tensor]]) -> list[Tensor | None]:
        """Returns the operands' gradients, and defers those of the projections to `Project.backward`."""
        prepared, self.prepared = self.prepared, None
        if not all(source.unchanged_originals() for source in self.trained):
            prepared = None  # autograd multiplies the old logits' gradient with the factors as they are now
        by_source = self._buffers_by_source(saved)
        deferred_grads = {
            source: self.logits.expression.results.deferred_grads.setdefault(
                (internals.backward_id(), source.number), DeferredGrad(source, grad_buffers)
            )
            for source, grad_buffers in by_source.items()
            if isinstance(source, Projection)
        }
        if self.is_summed:
            by_source = prepared or _accumulate(self._request_of_sum(), by_source)
            # A mean of no rows would scale by infinity.
            scale = grad_output[0, 0] if self.counted.any() else 0
            for source, grad_buffers in by_source.items():
                _scale(
                    grad_buffers,
                    scale,
                    deferred_grads[source].grad_buffers if isinstance(source, Projection) else grad_buffers,
                )
        else:
            is_nonzero = as_array((grad_output != 0).any(1))
            request = self._request(
                self.counted if is_nonzero is None else self.counted & is_nonzero, grad_output
            )
            if len(by_source) == len(deferred_grads) == 1:
                next(iter(deferred_grads.values())).row_requests.append(
                    request._replace(grad_output=grad_output.clone())
                )
            else:
                _accumulate(
                    request,
                    by_source
                    | {source: deferred.grad_buffers for source, deferred in deferred_grads.items()},
                )
        totals = [
            (source, by_source[source].totals[0]) for source in by_source if isinstance(source, RowOperand)
        ]
        return [None if total is None else operand.as_given(total) for operand, total in totals]

    def gradient_of_logits(self, grad_output: Tensor) -> Tensor:
        """The untiled gradient, for a hook on the logits or a derivative of higher order."""
        if internals.version(self.logits) != self.version:
            raise RuntimeError(
                "the logits have been modified by an inplace operation since they were reduced, and a hook "
                "or a derivative of higher order needs them as they were: clone them before changing them"
            )
        create_graph = torch.is_grad_enabled()
        with internals.no_torch_function(), internals.no_autocast(), torch.enable_grad():
            alias = self.logits.view_as(self.logits)  # so that hooks on the logits do not fire twice
            rows = to_device(np.flatnonzero(self.counted), grad_output.device)
            matrix = alias.movedim(self.axis, -1).reshape(len(self.counted), -1)
            if not len(rows):  # zeros, which a derivative of higher order can go through
                return torch.autograd.grad(matrix[:0].square().sum(), alias, create_graph=create_graph)[0]
            value = self.reduction(matrix if self.counted.all() else matrix.index_select(0, rows), rows)[0]
            grad = grad_output.index_select(0, rows).to(value.dtype)
            return torch.autograd.grad(value, alias, grad, create_graph=create_graph)[0]


def _accumulate(request: tile_loop.RowRequest, by_source: GradBuffersBySource) -> GradBuffersBySource:
    tile_loop.run(
        [request], {source: grad_buffers.open(source) for source, grad_buffers in by_source.items()}
    )
    return by_source


def _scale(grad_buffers: GradBuffers, scale: Tensor | int, into: GradBuffers) -> None:
    """Scales the gradients in place, and adds them to `into` if that is another set of buffers."""
    parts = [None if total is None else total.mul_(scale) for total in grad_buffers.totals]
    if into is grad_buffers or not into.totals:
        into.totals = parts
        return
    for total, part in zip(into.totals, parts, strict=True):
        if total is not None and part is not None:
            total.add_(part)


class Reduce(torch.autograd.Function):
    """Gives a reduction's first result its history. Its inputs are the logits, then the trained operands."""

    @staticmethod
    def of(state: ReductionState, result: Tensor) -> Tensor:
        pairs = zip(state.trained, state.originals, strict=True)
        operands = [own[0] for source, own in pairs if isinstance(source, RowOperand)]
        with_history: Tensor = Reduce.apply(state, [result], state.logits, *operands)
        return with_history

    @staticmethod
    def forward(ctx: Any, state: ReductionState, result: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.state = state
        ctx.save_for_backward(*state.to_save())
        ctx.set_materialize_grads(False)
        return result.pop()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        state: ReductionState = ctx.state
        if not internals.backward_keeps_graph():
            del ctx.state  # a loss that is kept for a log must not keep the hidden states
        nothing = (None,) * (len(ctx.needs_input_grad) - 3)
        if grad_output is None:
            return None, None, None, *nothing
        if grad_output.dim() == state.logits.dim():
            grad_output = grad_output.movedim(state.axis, -1)
        grad_output = grad_output.reshape(state.results.buffers[0].shape)
        if torch.is_grad_enabled() or state.needs_whole_gradient():
            state.prepared = None
            return None, None, state.gradient_of_logits(grad_output), *nothing
        with state.context.internal_ops():
            factors = [[next(saved) for _ in own] for own in state.originals]
            return None, None, None, *state.backward(grad_output, factors)
