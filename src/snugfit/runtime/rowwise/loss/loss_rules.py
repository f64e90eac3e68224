"""Rules that tile PyTorch's losses of lazy logits. Each returns None to leave a call to PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.runtime.pytorch import internals
from snugfit.runtime.rowwise.lazy_tensor import as_array, evaluated
from snugfit.runtime.rowwise.loss.build_reduction import pick_from, reduced
from snugfit.runtime.rowwise.loss.lazy_matrix import LazyMatrix
from snugfit.runtime.rowwise.loss.reduction_rules import is_index
from snugfit.runtime.rowwise.tile_values import widened

_NO_CLASS = -(2**62)  # an `ignore_index` that matches no label: ignored rows are left out earlier
_ELEMENTWISE_LOSSES = (
    functional.kl_div,
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
    functional.binary_cross_entropy_with_logits,
)


def _pop_reduction(options: dict[str, Any]) -> str:
    """Pops the reduction from the options, given as `reduction` or as `size_average` and `reduce`."""
    averages, reduces = options.pop("size_average", None), options.pop("reduce", None)
    reduction: str = options.pop("reduction", "mean")
    if averages is None and reduces is None:
        return reduction
    return "none" if reduces is False else "sum" if averages is False else "mean"


def _dtype_of_loss(logits: Tensor) -> torch.dtype:
    return widened(logits.dtype) if torch.is_autocast_enabled(logits.device.type) else logits.dtype


def _class_loss(function: Any, logits: Any, target: Any, ignore_index: int = -100, **options: Any) -> Any:
    """Tiles `cross_entropy` or `nll_loss`."""
    reduction, weight = _pop_reduction(options), options.pop("weight", None)
    smoothing = options.get("label_smoothing", 0.0)
    if reduction not in ("mean", "sum", "none") or not 0 <= smoothing <= 1 or logits.dim() < 2:
        return None
    if weight is not None and (weight.requires_grad or weight.shape != logits.shape[1:2]):
        return None
    if function is functional.cross_entropy and target.shape == logits.shape and target.is_floating_point():
        return _soft_label_loss(logits, target, weight, smoothing, reduction) if ignore_index < 0 else None
    selection = logits.selection(1) if isinstance(logits, LazyMatrix) else None
    if selection is None or not is_index(target, logits) or target.shape != selection.rows.index.shape:
        return None
    context = logits.expression.context
    with context.internal_ops():
        labels = evaluated(target).reshape(-1)
        is_counted = labels != ignore_index
        known, count = as_array(labels), is_counted.sum()  # the loss's one wait for the device
        counted = None if known is None else known != ignore_index
        if weight is not None:
            weight = weight.to(widened(logits.dtype), copy=True)
            count = (weight[labels.clamp(0, len(weight) - 1)] * is_counted).sum()

    def of_rows(matrix: Tensor, labels: Tensor) -> Any:
        matrix = matrix.to(widened(matrix.dtype))
        return function(matrix, labels, weight, reduction="none", ignore_index=_NO_CLASS, **options)

    rows = (
        selection.rows if function is functional.cross_entropy else selection.rows.beneath(torch.log_softmax)
    )
    pick = pick_from(rows, -1) if weight is None and not smoothing else None
    # The loss stays lazy if a teacher or another reduction has logits of this shape, to share their tiles.
    is_summed = reduction != "none" and selection.rows.lead_shape not in context.shared_shapes
    losses = reduced(
        logits,
        selection,
        of_rows,
        labels,
        pick=pick,
        counted=counted,
        known_labels=known,
        is_summed=is_summed,
    )
    if losses is None:
        return None
    dtype = _dtype_of_loss(logits)
    with internals.no_autocast():
        total = losses if reduction == "none" else losses.sum() / (count if reduction == "mean" else 1)
        return total.to(dtype)


def _soft_label_loss(logits: Tensor, target: Tensor, weight: Any, smoothing: float, reduction: str) -> Tensor:
    dtype, classes = _dtype_of_loss(logits), logits.shape[1]
    log_probabilities = logits.to(dtype).log_softmax(1)
    if weight is not None:
        log_probabilities = log_probabilities * weight.view(-1, *[1] * (logits.dim() - 2))
    losses = -(log_probabilities * target).sum(1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing / classes * log_probabilities.sum(1)
    return losses if reduction == "none" else getattr(losses, reduction)()


def _elementwise_loss(function: Any, logits: Tensor, target: Tensor, **options: Any) -> Any:
    """Rewrites an elementwise loss as its unreduced form and a reduction, both of which can be tiled."""
    reduction = _pop_reduction(options)
    is_divergence = function is functional.kl_div
    if reduction not in ("sum", "mean", "batchmean" if is_divergence else "sum"):
        return None
    if options.get("weight") is not None or not logits.dim():
        return None
    if is_divergence and reduction == "mean":
        function(torch.zeros(1), torch.zeros(1))  # for PyTorch's warning that this is not the divergence
    losses = function(logits, target, reduction="none", **options)
    return losses.sum() / len(logits) if reduction == "batchmean" else getattr(losses, reduction)()


LOSSES: dict[Any, Callable[..., Any]] = {
    **{each: partial(_class_loss, each) for each in (functional.cross_entropy, functional.nll_loss)},
    **{each: partial(_elementwise_loss, each) for each in _ELEMENTWISE_LOSSES},
}
