"""The loop over tiles: project some rows, reduce each to a few numbers, add up their gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.runtime.devices import to_device
from snugfit.runtime.head.sources import Projection
from snugfit.runtime.head.tables import Accounts, Product, Strip, Tile, widened
from snugfit.runtime.head.terms import Index, Leaf, Rows

# Beside a term's own steps: what the reduction makes, and the gradients in flight.
_SPARE_COPIES = 3


class Pick(NamedTuple):
    """The fast case: each row's result is its label's log-probability, times `sign`."""

    logits: Rows  # of a projection itself
    sign: int


@dataclass(frozen=True, eq=False)
class Reduction:
    """What turns each row into a few numbers, or into some of its values and their places."""

    rows: Rows
    function: Callable[..., Any]  # of a matrix, and of the same rows of `labels` if there are any
    labels: Tensor | None = None
    pick: Pick | None = None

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


class Use(NamedTuple):
    """Some rows of a reduction to compute, with the gradient of all its rows if that is to be followed."""

    reduction: Reduction
    results: Results
    rows: Index
    upstream: Tensor | None = None


def run(uses: Sequence[Use], accounts: Accounts) -> None:
    """Uses of one projection share its tiles, in both directions."""
    groups: dict[Leaf, list[Use]] = {}
    for use in uses:
        if len(use.rows):
            groups.setdefault(use.reduction.rows.lead[0], []).append(use)
    for lead, group in groups.items():
        sources = {source for use in group for source in use.reduction.rows.sources}
        with lead.source.head.reads(list(sources)):
            if _is_fast(group):
                _run_picks(group[0], accounts)
            else:
                _run_any(group, accounts)


def _is_fast(uses: Sequence[Use]) -> bool:
    return len(uses) == 1 and uses[0].reduction.pick is not None


def _evened(height: int, count: int) -> int:
    """As many tiles, but none short: each one reads the whole weight."""
    return min(height, 16 * math.ceil(count / math.ceil(count / height) / 16)) if count else height


def _heights(uses: Sequence[Use]) -> tuple[int, int, int]:
    """The rows of a tile and of a strip, and roughly the numbers that they hold."""
    lead = uses[0].reduction.rows.lead[0]
    projection, head = lead.source, lead.source.head
    assert isinstance(projection, Projection)
    classes = projection.row_count if lead.is_flipped else projection.class_count
    count = sum(len(use.rows) for use in uses)
    if _is_fast(uses):
        height = _evened(head.tile_height(classes, 1), count)
        return height, height, 2 * min(height, count) * classes
    terms = [use.reduction.rows for use in uses]
    tables = len({source for rows in terms for source in rows.sources if isinstance(source, Projection)})
    tables += any(use.upstream is not None for use in uses)
    copies = _SPARE_COPIES + max(rows.size for rows in terms)
    height, strip = head.tile_height(classes, tables), head.tile_height(classes, 2 * copies)
    height = height if lead.is_flipped else projection.whole_tiles(height)
    return height, strip, (min(height, count) * tables + min(strip, count) * copies) * classes


def working_size(use: Use, accounts: Accounts) -> int:
    """Roughly the bytes that `run` holds at once, with gradients that do not exist yet."""
    numbers = _heights([use])[2]
    for source, account in accounts.items():
        numbers += sum(f.numel() for f, want in zip(account.factors, source.wanted, strict=True) if want)
    factors = use.reduction.rows.lead[0].source.factors
    size = factors[0].element_size()
    repacked = max(factor.numel() for factor in factors) if size < 4 else 0
    return max(4, size) * (numbers + repacked)


def _run_any(uses: Sequence[Use], accounts: Accounts) -> None:
    height, strip_height, _ = _heights(uses)
    leads = [use.reduction.rows.lead[1][use.rows] for use in uses]
    needed = np.unique(np.concatenate(leads))
    for start in range(0, len(needed), height):
        first, last = needed[start : start + height][[0, -1]]
        shares = [
            (use, use.rows[(first <= lead) & (lead <= last)]) for use, lead in zip(uses, leads, strict=True)
        ]
        tile = Tile((use.reduction.rows.take(rows) for use, rows in shares if len(rows)), accounts)
        for use, rows in shares:
            for begin in range(0, len(rows), strip_height):
                _run_strip(Strip(tile), use, rows[begin : begin + strip_height])
        tile.settle()


def _run_strip(strip: Strip, use: Use, rows: Index) -> None:
    results, device = use.results, use.results.buffers[0].device
    places = to_device(rows, device)
    with torch.set_grad_enabled(use.upstream is not None):
        matrix = strip.value(use.reduction.rows.take(rows))
        value, *chosen = use.reduction(matrix, places)
        results.store(rows, [value, *chosen])
        if chosen and use.upstream is not None:  # of two near ties, the gradient goes to the one reported
            value = matrix.gather(1, results.buffers[1].index_select(0, places))
    del matrix
    if use.upstream is not None:
        strip.differentiate(value, use.upstream.index_select(0, places))


def _run_picks(use: Use, accounts: Accounts) -> None:
    """Each tile turns into its own gradient, in place."""
    pick, all_labels = use.reduction.pick, use.reduction.labels
    assert pick is not None and all_labels is not None
    leaf = pick.logits.lead[0]
    account = None if use.upstream is None else accounts[leaf.source]
    height, buffer = _heights([use])[0], None
    for start in range(0, len(use.rows), height):
        rows = use.rows[start : start + height]
        out = None if buffer is None else buffer[: len(rows)]
        product = Product(leaf, pick.logits.index[rows], account, out, is_compared=False)
        buffer = product.values if buffer is None else buffer
        places = to_device(rows, buffer.device)
        labels = all_labels.index_select(0, places).view(-1, 1)
        logits = product.values.to(widened(buffer.dtype))
        torch.log_softmax(logits, 1, out=logits)
        use.results.store(rows, [logits.gather(1, labels) * pick.sign])
        if use.upstream is not None:
            scale = use.upstream.index_select(0, places).to(logits.dtype) * pick.sign
            product.slope = logits.exp_().mul_(-scale).scatter_add_(1, labels, scale)
        del logits
        product.settle()
