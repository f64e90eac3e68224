"""The loop over tiles: projects some rows, reduces each to a few numbers, and adds up their gradients.

Only one tile of each projection exists at a time. Plain cross-entropy turns the tile into its gradient in
place. Any other reduction runs on sub-tiles, and autograd differentiates it. Gradients are summed in another
order than PyTorch's, so they round differently.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.runtime.pytorch.devices import to_device
from snugfit.runtime.rowwise.sources import Projection
from snugfit.runtime.rowwise.terms import Index, Rows, SourceRef
from snugfit.runtime.rowwise.tile_values import GradBuffersBySource, Product, SubTile, Tile, widened

# Sub-tile-sized tensors beyond those of the expression: the reduction's temporaries and gradients.
_EXTRA_COPIES = 3


class LabelLogProb(NamedTuple):
    """Marks a reduction whose result for each row is its label's log-probability, times `sign`."""

    logits: Rows  # rows of a projection, with no step in between
    sign: int


@dataclass(frozen=True, eq=False)
class Reduction:
    """A function that turns each row into a few numbers, or into some of its values and their indices."""

    rows: Rows
    function: Callable[..., Any]  # takes a matrix, and the same rows of `labels` if there are any
    labels: Tensor | None = None
    pick: LabelLogProb | None = None

    def __call__(self, matrix: Tensor, rows: Tensor) -> list[Tensor]:
        labels = () if self.labels is None else (self.labels.index_select(0, rows),)
        found = self.function(matrix, *labels)
        return [part.reshape(len(matrix), -1) for part in (found if isinstance(found, tuple) else [found])]


class Results:
    """A reduction's results, a row for each of its rows. Those that are not done yet are zero."""

    def __init__(self, buffers: list[Tensor], done: NDArray[np.bool_]) -> None:
        self.buffers, self.done = buffers, done

    def store(self, rows: Index, parts: Sequence[Tensor]) -> None:
        """Stores only rows that are not done yet, since another tile may round a row differently."""
        if not (is_new := ~self.done[rows]).any():
            return
        device = self.buffers[0].device
        places = to_device(rows[is_new], device)
        fresh = None if is_new.all() else to_device(np.flatnonzero(is_new), device)
        for buffer, part in zip(self.buffers, parts, strict=True):
            part = part.detach().to(buffer.dtype)
            buffer.index_copy_(0, places, part if fresh is None else part.index_select(0, fresh))
        self.done[rows] = True


class RowRequest(NamedTuple):
    """Some rows of a reduction to compute. `grad_output`, which covers all rows, asks for gradients."""

    reduction: Reduction
    results: Results
    rows: Index
    grad_output: Tensor | None = None


def run(requests: Sequence[RowRequest], by_source: GradBuffersBySource) -> None:
    """Computes the requested rows and adds up their gradients. Requests with the same lead share tiles."""
    groups: dict[SourceRef, list[RowRequest]] = {}
    for request in requests:
        if len(request.rows):
            groups.setdefault(request.reduction.rows.lead[0], []).append(request)
    for lead, group in groups.items():
        sources = {source for request in group for source in request.reduction.rows.sources}
        with lead.source.context.reads(list(sources)):
            if _is_fast(group):
                _run_label_log_probs(group[0], by_source)
            else:
                _run_with_sub_tiles(group, by_source)


def _is_fast(requests: Sequence[RowRequest]) -> bool:
    return len(requests) == 1 and requests[0].reduction.pick is not None


def _evened(height: int, count: int) -> int:
    """Lowers `height` so that the same number of tiles share `count` rows about equally."""
    return min(height, 16 * math.ceil(count / math.ceil(count / height) / 16)) if count else height


def _heights(requests: Sequence[RowRequest]) -> tuple[int, int, int]:
    """The heights of a tile and of a sub-tile, and roughly how many elements the two hold at once."""
    lead = requests[0].reduction.rows.lead[0]
    projection, context = lead.source, lead.source.context
    assert isinstance(projection, Projection)
    classes = projection.row_count if lead.is_flipped else projection.class_count
    count = sum(len(request.rows) for request in requests)
    if _is_fast(requests):
        height = _evened(context.tile_height(classes, 1), count)
        return height, height, 2 * min(height, count) * classes
    terms = [request.reduction.rows for request in requests]
    tile_count = len({source for rows in terms for source in rows.sources if isinstance(source, Projection)})
    tile_count += any(request.grad_output is not None for request in requests)
    copies = _EXTRA_COPIES + max(rows.size for rows in terms)
    height, sub_tile = context.tile_height(classes, tile_count), context.tile_height(classes, 2 * copies)
    height = height if lead.is_flipped else projection.whole_tiles(height)
    return height, sub_tile, (min(height, count) * tile_count + min(sub_tile, count) * copies) * classes


def working_size(request: RowRequest, by_source: GradBuffersBySource) -> int:
    """Roughly the bytes that `run` holds at once, including the gradient buffers."""
    elements = _heights([request])[2]
    for source, grad_buffers in by_source.items():
        elements += sum(
            f.numel() for f, want in zip(grad_buffers.factors, source.wanted, strict=True) if want
        )
    factors = request.reduction.rows.lead[0].source.factors
    size = factors[0].element_size()
    repacked = max(factor.numel() for factor in factors) if size < 4 else 0
    return max(4, size) * (elements + repacked)


def _run_with_sub_tiles(requests: Sequence[RowRequest], by_source: GradBuffersBySource) -> None:
    height, sub_tile_height, _ = _heights(requests)
    leads = [request.reduction.rows.lead[1][request.rows] for request in requests]
    needed = np.unique(np.concatenate(leads))
    for start in range(0, len(needed), height):
        first, last = needed[start : start + height][[0, -1]]
        shares = [
            (request, request.rows[(first <= lead) & (lead <= last)])
            for request, lead in zip(requests, leads, strict=True)
        ]
        tile = Tile((request.reduction.rows.take(rows) for request, rows in shares if len(rows)), by_source)
        for request, rows in shares:
            for begin in range(0, len(rows), sub_tile_height):
                _run_sub_tile(SubTile(tile), request, rows[begin : begin + sub_tile_height])
        tile.accumulate_grads()


def _run_sub_tile(sub_tile: SubTile, request: RowRequest, rows: Index) -> None:
    results, device = request.results, request.results.buffers[0].device
    places = to_device(rows, device)
    with torch.set_grad_enabled(request.grad_output is not None):
        matrix = sub_tile.value(request.reduction.rows.take(rows))
        value, *indices = request.reduction(matrix, places)
        results.store(rows, [value, *indices])
        if indices and request.grad_output is not None:
            # The gradient goes to the stored index, since this tile may break a near tie differently.
            value = matrix.gather(1, results.buffers[1].index_select(0, places))
    del matrix
    if request.grad_output is not None:
        sub_tile.differentiate(value, request.grad_output.index_select(0, places))


def _run_label_log_probs(request: RowRequest, by_source: GradBuffersBySource) -> None:
    """Runs a `LabelLogProb` reduction without autograd: each tile becomes its own gradient, in place."""
    pick, all_labels = request.reduction.pick, request.reduction.labels
    assert pick is not None and all_labels is not None
    ref = pick.logits.lead[0]
    grad_buffers = None if request.grad_output is None else by_source[ref.source]
    height, buffer = _heights([request])[0], None
    for start in range(0, len(request.rows), height):
        rows = request.rows[start : start + height]
        out = None if buffer is None else buffer[: len(rows)]
        product = Product(ref, pick.logits.index[rows], grad_buffers, out, is_compared=False)
        buffer = product.values if buffer is None else buffer
        places = to_device(rows, buffer.device)
        labels = all_labels.index_select(0, places).view(-1, 1)
        logits = product.values.to(widened(buffer.dtype))
        torch.log_softmax(logits, 1, out=logits)
        request.results.store(rows, [logits.gather(1, labels) * pick.sign])
        if request.grad_output is not None:
            scale = request.grad_output.index_select(0, places).to(logits.dtype) * pick.sign
            product.grad = logits.exp_().mul_(-scale).scatter_add_(1, labels, scale)
        del logits
        product.accumulate_grads()
