"""Turns a function of each row of lazy logits into tensors, lazy or computed, with autograd history."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.tensors import Geometry, unobserved
from snugfit.runtime.rowwise import tile_loop
from snugfit.runtime.rowwise.lazy_tensor import as_array, evaluated
from snugfit.runtime.rowwise.loss.expression import Selection
from snugfit.runtime.rowwise.loss.gradients import Reduce, ReductionState
from snugfit.runtime.rowwise.loss.lazy_buffers import Mask, ReducedBuffer
from snugfit.runtime.rowwise.loss.lazy_matrix import LazyMatrix
from snugfit.runtime.rowwise.loss.lazy_result import MOST_ELEMENTS, LazyResult
from snugfit.runtime.rowwise.loss.pending import PendingResults, SharedResult
from snugfit.runtime.rowwise.sources import Projection
from snugfit.runtime.rowwise.terms import Rows, SourceRef


def pick_from(logits: Rows | None, sign: int) -> tile_loop.LabelLogProb | None:
    """The fast case of a label's log-probability, or None unless `logits` are a projection's own rows."""
    rows = None if logits is None else logits.flat().uncast()
    if rows is None or not isinstance(rows.term, SourceRef):
        return None
    is_double = any(factor.dtype is torch.float64 for factor in rows.term.source.factors)
    return (
        None
        if is_double and logits is not None and rows.term != logits.term
        else tile_loop.LabelLogProb(rows, sign)
    )


def reduced(
    logits: LazyMatrix,
    selection: Selection,
    function: Callable[..., Any],
    labels: Tensor | None = None,
    *,
    pick: tile_loop.LabelLogProb | None = None,
    counted: Mask | None = None,
    known_labels: NDArray[Any] | None = None,
    is_summed: bool = False,
    gives_classes: bool = False,
) -> Any:
    """Applies `function`, which takes a matrix, to all rows. Returns None if that cannot be tiled.

    `labels` has classes for each row, and `known_labels` is the same in NumPy if the caller has read them.
    Rows that are not `counted` give zero. With `is_summed`, the caller only adds the results up. With
    `gives_classes`, the results are class indices.
    """
    assert selection.axis is not None
    context, rows = logits.expression.context, selection.rows.flat()
    counted = np.ones(rows.index.size, dtype=bool) if counted is None else counted
    if internals.inside_transform():
        return None
    sample, function = _sample_result(function, logits, selection.width, labels)
    parts = list(sample) if isinstance(sample, tuple) else [sample]
    has_gradient = logits.has_gradient and parts[0].is_floating_point()
    if has_gradient and not _may_tile_gradient(logits, rows):
        return None
    with context.internal_ops():
        labels = None if labels is None else evaluated(labels).clone()
        if labels is not None and known_labels is None:
            known_labels = as_array(labels)
        is_valid = known_labels is None or _are_classes(known_labels, counted, selection.width)
        buffers = [part.new_zeros(len(counted), part.numel()) for part in parts]
    reduction = tile_loop.Reduction(rows, function, labels, pick if is_valid else None)
    results = tile_loop.Results(buffers, ~counted)
    # Half-precision gradients underflow unless backward's loss scale is applied first.
    scales_later = is_summed and all(f.dtype is not torch.float16 for s in rows.trained for f in s.factors)
    state = (
        ReductionState(logits, selection.axis, reduction, results, counted, scales_later)
        if has_gradient
        else None
    )
    is_intact = all(source.unchanged_originals() for source in rows.sources if isinstance(source, Projection))
    waits = (
        context.may_wait()
        and is_intact
        and is_valid
        and not is_summed
        and buffers[0].numel() <= MOST_ELEMENTS
    )
    if not waits:
        with context.internal_ops():
            if state is not None and state.is_summed:
                state.prepare()
            tile_loop.run([tile_loop.RowRequest(reduction, results, np.flatnonzero(~results.done))], {})
    elif has_gradient:
        context.shared_shapes.add(rows.lead_shape)
    first = min(source.number for source in rows.sources if isinstance(source, Projection))
    lazy_buffers = [ReducedBuffer(reduction, results, buffer, first) for buffer in buffers]
    lazy_buffers[-1].holds_classes = gives_classes or len(lazy_buffers) == 2
    tensors = [
        _result(logits.expression.results, lazy_buffer, selection, part, waits)
        for lazy_buffer, part in zip(lazy_buffers, parts, strict=True)
    ]
    if state is not None:
        tensors[0] = Reduce.of(state, tensors[0])
    tensors = [tensor.contiguous() for tensor in tensors]
    return type(sample)(tensors) if isinstance(sample, tuple) else tensors[0]


def _sample_result(
    function: Callable[..., Any], logits: LazyMatrix, width: int, labels: Tensor | None
) -> tuple[Any, Callable[..., Any]]:
    """Runs `function` on one row under the caller's autocast.

    Returns the result, and a function that computes in that precision with autocast off.
    """
    with internals.no_torch_function(), torch.no_grad():
        row = torch.zeros(1, width, dtype=logits.dtype, device=logits.device)
        zeros = () if labels is None else (labels.new_zeros(1, *labels.shape[1:]),)
        sample = function(row, *zeros)
    dtype = (sample[0] if isinstance(sample, tuple) else sample).dtype
    if dtype.is_floating_point and logits.is_floating_point() and dtype != logits.dtype:
        wider = torch.promote_types(dtype, logits.dtype)
        return sample, lambda matrix, *rest: function(matrix.to(wider), *rest)
    return sample, function


def _may_tile_gradient(logits: LazyMatrix, rows: Rows) -> bool:
    expression = logits.expression
    return (
        logits.has_direct_grad_path
        and expression.context.owns_saved_tensors()
        and not any(request.is_set for request in expression.grad_requests)
        and bool(rows.trained)
        and all(
            source.unchanged_originals() and source.context is expression.context for source in rows.trained
        )
    )


def _are_classes(labels: NDArray[Any], counted: Mask, width: int) -> bool:
    """Whether all counted labels are in range. If not, the caller computes at once, and PyTorch raises."""
    return not (((labels < 0) | (labels >= width)).reshape(len(labels), -1).any(1) & counted).any()


def _result(
    results: PendingResults, lazy_buffer: ReducedBuffer, selection: Selection, sample: Tensor, waits: bool
) -> Tensor:
    assert selection.axis is not None
    with unobserved():
        like = torch.empty(selection.rows.index.shape + sample.shape[1:], dtype=sample.dtype, device="meta")
        like = like.movedim(-1, selection.axis) if sample.dim() > 1 else like
    if waits:
        return LazyResult.on(SharedResult(results, lazy_buffer), like)
    with internals.no_torch_function():
        # The caller gets a copy, since it may write to it and backward may read the buffer.
        return lazy_buffer.at(Geometry.of(like)).clone()
