"""The loop over tiles: project some rows, reduce each to a few numbers, add up their gradients."""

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

# Beside a term's own steps: what the reduction makes, and the gradients in flight.
_SPARE_COPIES = 3


class LabelLogProb(NamedTuple):
    """The fast case: each row's result is its label's log-probability, times `sign`."""

    logits: Rows  # of a projection itself
    sign: int


@dataclass(frozen=True, eq=False)
class Reduction:
    """What turns each row into a few numbers, or into some of its values and their places."""

    rows: Rows
    function: Callable[..., Any]  # of a matrix, and of the same rows of `labels` if there are any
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
        """A row keeps its first result, though a tile of another height may round differently."""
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
    """Some rows of a reduction to compute, with the gradient of all its rows if that is to be followed."""

    reduction: Reduction
    results: Results
    rows: Index
    grad_output: Tensor | None = None


def run(row_requests: Sequence[RowRequest], buffers_by_source: GradBuffersBySource) -> None:
    """Uses of one projection share its tiles, in both directions."""
    groups: dict[SourceRef, list[RowRequest]] = {}
    for row_request in row_requests:
        if len(row_request.rows):
            groups.setdefault(row_request.reduction.rows.lead[0], []).append(row_request)
    for lead, group in groups.items():
        sources = {source for row_request in group for source in row_request.reduction.rows.sources}
        with lead.source.context.reads(list(sources)):
            if _is_fast(group):
                _run_picks(group[0], buffers_by_source)
            else:
                _run_any(group, buffers_by_source)


def _is_fast(row_requests: Sequence[RowRequest]) -> bool:
    return len(row_requests) == 1 and row_requests[0].reduction.pick is not None


def _evened(height: int, count: int) -> int:
    """As many tiles, but none short: each one reads the whole weight."""
    return min(height, 16 * math.ceil(count / math.ceil(count / height) / 16)) if count else height


def _heights(row_requests: Sequence[RowRequest]) -> tuple[int, int, int]:
    """The rows of a tile and of a strip, and roughly the numbers that they hold."""
    lead = row_requests[0].reduction.rows.lead[0]
    projection, context = lead.source, lead.source.context
    assert isinstance(projection, Projection)
    classes = projection.row_count if lead.is_flipped else projection.class_count
    count = sum(len(row_request.rows) for row_request in row_requests)
    if _is_fast(row_requests):
        height = _evened(context.tile_height(classes, 1), count)
        return height, height, 2 * min(height, count) * classes
    terms = [row_request.reduction.rows for row_request in row_requests]
    tables = len({source for rows in terms for source in rows.sources if isinstance(source, Projection)})
    tables += any(row_request.grad_output is not None for row_request in row_requests)
    copies = _SPARE_COPIES + max(rows.size for rows in terms)
    height, sub_tile = context.tile_height(classes, tables), context.tile_height(classes, 2 * copies)
    height = height if lead.is_flipped else projection.whole_tiles(height)
    return height, sub_tile, (min(height, count) * tables + min(sub_tile, count) * copies) * classes


def working_size(row_request: RowRequest, buffers_by_source: GradBuffersBySource) -> int:
    """Roughly the bytes that `run` holds at once, with gradients that do not exist yet."""
    numbers = _heights([row_request])[2]
    for source, grad_buffers in buffers_by_source.items():
        numbers += sum(f.numel() for f, want in zip(grad_buffers.factors, source.wanted, strict=True) if want)
    factors = row_request.reduction.rows.lead[0].source.factors
    size = factors[0].element_size()
    repacked = max(factor.numel() for factor in factors) if size < 4 else 0
    return max(4, size) * (numbers + repacked)


def _run_any(row_requests: Sequence[RowRequest], buffers_by_source: GradBuffersBySource) -> None:
    height, sub_tile_height, _ = _heights(row_requests)
    leads = [row_request.reduction.rows.lead[1][row_request.rows] for row_request in row_requests]
    needed = np.unique(np.concatenate(leads))
    for start in range(0, len(needed), height):
        first, last = needed[start : start + height][[0, -1]]
        shares = [
            (row_request, row_request.rows[(first <= lead) & (lead <= last)])
            for row_request, lead in zip(row_requests, leads, strict=True)
        ]
        tile = Tile(
            (row_request.reduction.rows.take(rows) for row_request, rows in shares if len(rows)),
            buffers_by_source,
        )
        for row_request, rows in shares:
            for begin in range(0, len(rows), sub_tile_height):
                _run_sub_tile(SubTile(tile), row_request, rows[begin : begin + sub_tile_height])
        tile.accumulate_grads()


def _run_sub_tile(sub_tile: SubTile, row_request: RowRequest, rows: Index) -> None:
    results, device = row_request.results, row_request.results.buffers[0].device
    places = to_device(rows, device)
    with torch.set_grad_enabled(row_request.grad_output is not None):
        matrix = sub_tile.value(row_request.reduction.rows.take(rows))
        value, *chosen = row_request.reduction(matrix, places)
        results.store(rows, [value, *chosen])
        if (
            chosen and row_request.grad_output is not None
        ):  # of two near ties, the gradient goes to the one reported
            value = matrix.gather(1, results.buffers[1].index_select(0, places))
    del matrix
    if row_request.grad_output is not None:
        sub_tile.differentiate(value, row_request.grad_output.index_select(0, places))


def _run_picks(row_request: RowRequest, buffers_by_source: GradBuffersBySource) -> None:
    """Each tile turns into its own gradient, in place."""
    pick, all_labels = row_request.reduction.pick, row_request.reduction.labels
    assert pick is not None and all_labels is not None
    leaf = pick.logits.lead[0]
    grad_buffers = None if row_request.grad_output is None else buffers_by_source[leaf.source]
    height, buffer = _heights([row_request])[0], None
    for start in range(0, len(row_request.rows), height):
        rows = row_request.rows[start : start + height]
        out = None if buffer is None else buffer[: len(rows)]
        product = Product(leaf, pick.logits.index[rows], grad_buffers, out, is_compared=False)
        buffer = product.values if buffer is None else buffer
        places = to_device(rows, buffer.device)
        labels = all_labels.index_select(0, places).view(-1, 1)
        logits = product.values.to(widened(buffer.dtype))
        torch.log_softmax(logits, 1, out=logits)
        row_request.results.store(rows, [logits.gather(1, labels) * pick.sign])
        if row_request.grad_output is not None:
            scale = row_request.grad_output.index_select(0, places).to(logits.dtype) * pick.sign
            product.grad = logits.exp_().mul_(-scale).scatter_add_(1, labels, scale)
        del logits
        product.accumulate_grads()
