"""Losses over deferred logits, computed with their gradients a tile of rows at a time."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.runtime import internals
from snugfit.runtime.head.expression import Watch
from snugfit.runtime.head.tiles import RowLoss, Tiles
from snugfit.runtime.ledger import Kind
from snugfit.runtime.pool import Worth
from snugfit.runtime.tensors import PLAIN_TYPES

if TYPE_CHECKING:
    from snugfit.runtime.head.deferred import Deferred
    from snugfit.runtime.head.mode import HeadMode


def _cross_entropy(
    logits: "Deferred", target: Any, label_smoothing: float = 0.0, **options: Any
) -> Tensor | None:
    if not 0 <= label_smoothing <= 1:
        return None
    return _tiled(logits, target, functional.cross_entropy, {"label_smoothing": label_smoothing}, **options)


def _nll_loss(logits: "Deferred", target: Any, **options: Any) -> Tensor | None:
    return _tiled(logits, target, functional.nll_loss, {}, **options)


# Each returns None for a call that it cannot tile, which PyTorch then computes, or rejects, as usual.
TILED_LOSSES: dict[Any, Callable[..., Tensor | None]] = {
    functional.cross_entropy: _cross_entropy,
    functional.nll_loss: _nll_loss,
}


def _tiled(
    logits: "Deferred",
    target: Any,
    function: Callable[..., Tensor],
    options: dict[str, Any],
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    size_average: bool | None = None,
    reduce: bool | None = None,
) -> Tensor | None:
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    selection, expression = logits.selection(), logits.expression
    if selection is None or selection.axis != 1 or reduction not in ("mean", "sum", "none"):
        return None
    recipe, head = selection.recipe, expression.head
    factors = recipe.projection.unchanged_factors()
    with_operands = [step for step in recipe.steps if step.original is not None]
    originals = [step.original for step in with_operands if step.original is not None]
    has_gradient = logits.requires_grad and torch.is_grad_enabled()
    if (
        factors is None
        or not head.owns_saved_tensors()
        or (has_gradient and (expression.watch.is_set or not logits.is_faithful))
        or [internals.version(tensor) for tensor in originals] != [step.version for step in with_operands]
        or type(target) not in PLAIN_TYPES
        or (target.dtype, target.shape, target.device) != (torch.int64, recipe.rows.shape, logits.device)
        or (weight is not None and (weight.requires_grad or weight.shape != (selection.width,)))
    ):
        return None
    dtype = torch.promote_types(logits.dtype, torch.float32)
    if not torch.is_autocast_enabled(logits.device.type):  # autocast computes losses in single precision
        dtype = logits.dtype
    with internals.no_torch_function(), internals.no_autocast(), torch.set_grad_enabled(has_gradient):
        row_loss = RowLoss(function, options, None if weight is None else weight.clone())
        with head.unrecorded():
            tiles = Tiles(head, recipe, target, ignore_index, row_loss, has_bias=len(factors) == 3)
        job = _Job(head, tiles, expression.watch, reduction, ignore_index, dtype, has_gradient)
        loss: Tensor = _TiledLoss.apply(job, logits, target, *factors, *originals)
        return loss


@dataclass(eq=False)
class _Job:
    head: "HeadMode"
    tiles: Tiles
    watch: Watch
    reduction: str
    ignore_index: int
    dtype: torch.dtype
    has_gradient: bool
    # A mean or sum lets the gradients be formed with the loss, which saves a third of the matrix products.
    prepared: list[Tensor | None] | None = None

    def give_up(self, needed_soon: Collection[Any]) -> None:
        self.prepared = None  # backward forms the same bits again

    def row_scale(self) -> Tensor:
        total = self.tiles.total_weight
        return total.reciprocal() if self.reduction == "mean" else torch.ones_like(total)

    def scales_afterwards(self, hidden: Tensor) -> bool:
        # Half-precision gradients underflow unless backward's loss scale is applied first.
        return self.reduction != "none" and hidden.dtype is not torch.float16

    def may_prepare(self, inputs: tuple[Tensor, ...], wanted: tuple[bool, ...]) -> bool:
        pool = self.head.pool
        # One set at a time: a loss per time step would otherwise hold a weight gradient for each.
        if any(getattr(other, "prepared", None) for other in pool.spares[Worth.TIME]):
            return False
        is_useful = self.has_gradient and self.scales_afterwards(inputs[0])
        return is_useful and pool.try_to_make_room(self.tiles.working_size(inputs, wanted))


class _TiledLoss(torch.autograd.Function):
    """Sends gradients straight to the projection's factors, and through the logits only if watched."""

    @staticmethod
    def forward(ctx: Any, job: _Job, logits: Tensor, target: Tensor, *inputs: Tensor) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(logits, target, *inputs)
        wanted = ctx.needs_input_grad[3:]
        if job.may_prepare(inputs, wanted):
            losses, job.prepared = job.tiles.run(inputs, wanted, job.row_scale())
            job.head.pool.spares[Worth.TIME].append(job)
            job.head.pool.ledger.count((g for g in job.prepared if g is not None), Kind.GRADIENTS)
        else:
            losses, _ = job.tiles.run(inputs, (False,) * len(inputs), None)
        if job.reduction == "none":
            loss = losses.new_zeros(target.shape)
            loss.view(-1).index_copy_(0, job.tiles.places, losses)
            return loss.to(job.dtype)
        return (losses.sum() / job.tiles.total_weight if job.reduction == "mean" else losses.sum()).to(
            job.dtype
        )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        job: _Job = ctx.job
        gradients, job.prepared = job.prepared, None
        logits, target, *inputs = ctx.saved_tensors
        with internals.no_torch_function(), internals.no_autocast():
            if job.watch.is_set or torch.is_grad_enabled():
                del gradients
                return None, _gradient_of_logits(job, logits, target, upstream), None, *[None] * len(inputs)
            scale = job.row_scale()
            scales_afterwards = job.scales_afterwards(inputs[0])
            if not scales_afterwards:
                is_per_row = job.reduction == "none"
                scale = scale * (
                    upstream.reshape(-1).index_select(0, job.tiles.places) if is_per_row else upstream
                )
            if gradients is None:
                with job.head.unrecorded():
                    _, gradients = job.tiles.run(inputs, ctx.needs_input_grad[3:], scale)
            for gradient in gradients if scales_afterwards else ():
                if gradient is not None:
                    gradient.mul_(upstream)
            return None, None, None, *gradients


def _gradient_of_logits(job: _Job, logits: Tensor, target: Tensor, upstream: Tensor) -> Tensor:
    """The untiled gradient, for a hook on the logits or a derivative of higher order."""
    create_graph = torch.is_grad_enabled()
    row_loss = job.tiles.row_loss
    with torch.enable_grad():
        alias = logits.view_as(logits)  # so that hooks on the logits do not fire twice
        weight = None if row_loss.weight is None else row_loss.weight.to(job.dtype)
        options = {"ignore_index": job.ignore_index, "reduction": job.reduction, **row_loss.options}
        loss = row_loss.function(alias.to(job.dtype), target, weight, **options)
        return torch.autograd.grad(loss, alias, upstream, create_graph=create_graph)[0]
