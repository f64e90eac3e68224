"""Evaluates a row-wise expression for a few rows, and takes their gradients back to its sources."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.runtime.pytorch.devices import to_device
from snugfit.runtime.rowwise.sources import Projection, RowOperand, Source, project
from snugfit.runtime.rowwise.terms import Index, Rows, SourceRef


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums over many tiles: at least float32."""
    return torch.promote_types(dtype, torch.float32)


def _rows_of(matrix: Tensor, index: Index) -> Tensor:
    if (np.diff(index) == 1).all():
        return matrix[int(index[0]) : int(index[-1]) + 1]
    return matrix.index_select(0, to_device(index, matrix.device))


@dataclass
class GradBuffers:
    """A trained source's factors as autograd saved them, and the sums of their gradients."""

    factors: list[Tensor]
    totals: list[Tensor | None] = field(default_factory=list)

    def open(self, source: Source) -> "GradBuffers":
        """Allocates zeroed `totals` for the factors that need a gradient, unless they exist."""

        def zeros_for(factor: Tensor) -> Tensor:
            if isinstance(source, RowOperand):
                return factor.new_zeros(source.classes_last(factor).shape, dtype=widened(factor.dtype))
            return torch.zeros_like(factor, dtype=widened(factor.dtype))

        pairs = zip(self.factors, source.wanted, strict=True)
        self.totals = self.totals or [zeros_for(factor) if is_wanted else None for factor, is_wanted in pairs]
        return self


GradBuffersBySource = dict[Source, GradBuffers]


class Product:
    """Some rows of a projection, computed, and the gradient that has reached them."""

    def __init__(
        self,
        ref: SourceRef,
        rows: Index,
        grad_buffers: GradBuffers | None,
        out: Tensor | None = None,
        is_compared: bool = True,
    ) -> None:
        """Pass `is_compared=False` if the values need not match other reads of these rows bit for bit."""
        source, factors = ref.source, ref.source.factors
        assert isinstance(source, Projection)
        self._factors, self._totals = (
            ([], []) if grad_buffers is None else (grad_buffers.factors, grad_buffers.totals)
        )
        if ref.is_flipped:
            factors = factors[::-1] if len(factors) > 1 else [factors[0].t()]
            self._factors, self._totals = self._factors[::-1], self._totals[::-1]
        self._rows, self._index = rows, to_device(rows, factors[0].device)
        is_repeatable = is_compared and not ref.is_flipped
        self.values = source.rows(self._index) if is_repeatable else project(factors, self._index, out)
        self.is_trained = grad_buffers is not None
        self.grad: Tensor | None = None

    def take(self, index: Index) -> Tensor:
        return _rows_of(self.values, np.searchsorted(self._rows, index))

    def add(self, index: Index, grad: Tensor) -> None:
        if self.grad is None:
            self.grad = torch.zeros_like(self.values, dtype=widened(grad.dtype))
        places = to_device(np.searchsorted(self._rows, index), grad.device)
        self.grad.index_add_(0, places, grad.to(self.grad.dtype))

    def accumulate_grads(self) -> None:
        """Adds these rows' share to the gradients of hidden states, weight and bias, and frees the rows."""
        grad, self.grad = self.grad, None
        del self.values
        if grad is None:
            return
        (hidden, weight), (of_hidden, of_weight, *of_bias) = self._factors[:2], self._totals
        if of_hidden is not None:
            of_hidden.index_add_(0, self._index, torch.mm(grad.to(weight.dtype), weight).to(of_hidden.dtype))
        if of_weight is not None:
            hidden = hidden.index_select(0, self._index)
            if grad.is_cpu or weight.dtype == of_weight.dtype:
                of_weight.addmm_(grad.t().to(of_weight.dtype), hidden.to(of_weight.dtype))
            else:  # an accelerator multiplies much faster in half precision
                of_weight.add_(torch.mm(grad.t().to(weight.dtype), hidden))
        if of_bias and of_bias[0] is not None:
            of_bias[0].add_(grad.sum(0))


class OperandRows:
    """An operand with the interface of `Product`. Its gradient goes straight into its buffer."""

    def __init__(self, operand: RowOperand, is_flipped: bool, grad_buffers: GradBuffers | None) -> None:
        self._values = operand.classes_last(operand.factors[0])
        self._total = None if grad_buffers is None else grad_buffers.totals[0]
        if is_flipped:
            self._values, self._total = self._values.t(), None if self._total is None else self._total.t()
        self._shape = self._values.shape[:-1]
        self.is_trained = grad_buffers is not None

    def take(self, index: Index) -> Tensor:
        values = self._values
        if math.prod(self._shape) == 1:
            return values.reshape(1, -1) if values.dim() else values
        places = np.unravel_index(index, self._shape)
        return values[tuple(to_device(part, values.device) for part in places)]

    def add(self, index: Index, grad: Tensor) -> None:
        total = self._total
        assert total is not None
        if math.prod(self._shape) == 1:
            total.add_(grad.view(total.shape))
        else:
            places = to_device(index, grad.device)
            total.flatten(0, -2).index_add_(0, places, grad.to(total.dtype))

    def accumulate_grads(self) -> None:
        pass


class Tile:
    """The sources' values for some rows of some expressions. Each row of a projection is computed once."""

    def __init__(self, wanted: Iterable[Rows], buffers_by_source: GradBuffersBySource) -> None:
        needs: dict[SourceRef, list[Index]] = {}
        for ref, rows in (found for each in wanted for found in each.leaves()):
            needs.setdefault(ref, []).append(rows.index)
        self.source_values = {
            ref: OperandRows(ref.source, ref.is_flipped, buffers_by_source.get(ref.source))
            if isinstance(ref.source, RowOperand)
            else Product(ref, np.unique(np.concatenate(indexes)), buffers_by_source.get(ref.source))
            for ref, indexes in needs.items()
        }

    def accumulate_grads(self) -> None:
        while self.source_values:
            self.source_values.popitem()[1].accumulate_grads()


class SubTile:
    """Runs an expression's steps on a few of a tile's rows.

    Each step makes a copy, so steps run on few rows, while the matrix product is fastest on many.
    """

    def __init__(self, tile: Tile) -> None:
        self._source_values = tile.source_values
        self._made: dict[tuple[Any, ...], Tensor] = {}
        self._trained_inputs: list[tuple[Product | OperandRows, Index, Tensor]] = []

    def value(self, rows: Rows) -> Tensor:
        term, key = rows.term, (rows.term, rows.index.tobytes(), rows.is_constant)
        if key in self._made:
            return self._made[key]
        if isinstance(term, SourceRef):
            origin = self._source_values[term]
            value = origin.take(rows.index)
            if origin.is_trained and not rows.is_constant:
                value = value.detach().requires_grad_()
                self._trained_inputs.append((origin, rows.index, value))
        else:
            inputs = map(self.value, rows.inputs())
            value = term.func(*(next(inputs) if isinstance(a, Rows) else a for a in term.args), **term.kwargs)
        self._made[key] = value
        return value

    def differentiate(self, result: Tensor, grad_output: Tensor) -> None:
        """Backpropagates from `result`, and adds the gradients to the tile's sources."""
        self._made.clear()
        leaves = [value for _, _, value in self._trained_inputs]
        with torch.autograd.set_multithreading_enabled(False):  # this thread holds the pool's lock
            grads = torch.autograd.grad(result, leaves, grad_output.to(result.dtype), allow_unused=True)
        for (origin, index, _), grad in zip(self._trained_inputs, grads, strict=True):
            if grad is not None:
                origin.add(index, grad)
