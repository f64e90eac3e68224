"""The loop over tiles: project some rows, take their losses, add up their gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.runtime.head.expression import Recipe
from snugfit.runtime.head.projection import project

if TYPE_CHECKING:
    from snugfit.runtime.head.mode import HeadMode


@dataclass(frozen=True)
class RowLoss:
    function: Callable[..., Tensor]
    options: dict[str, Any]
    weight: Tensor | None

    def __call__(self, tile: Tensor, target: Tensor) -> Tensor:
        weight = None if self.weight is None else self.weight.to(tile.dtype)
        # Ignored rows never get here, and no class has this number.
        return self.function(tile, target, weight, reduction="none", ignore_index=-(2**62), **self.options)


class Tiles:
    """One loss over the rows whose labels count. Inputs are hidden state, weight, any bias, then operands."""

    def __init__(
        self,
        head: "HeadMode",
        recipe: Recipe,
        target: Tensor,
        ignore_index: int,
        row_loss: RowLoss,
        has_bias: bool,
    ) -> None:
        self.row_loss = row_loss
        self._factor_count = 2 + has_bias
        self._steps = [replace(step, original=None) for step in recipe.steps]
        labels = target.reshape(-1)
        self.places = torch.nonzero(labels != ignore_index).view(-1)
        self._labels = labels.index_select(0, self.places)
        self._rows = torch.tensor(recipe.rows.ravel(), device=target.device).index_select(0, self.places)
        self._classes = recipe.projection.class_count
        self._is_plain = self._is_plain_cross_entropy()
        self._copies = 1 if self._is_plain else 5 + len(self._steps)
        self._height = head.tile_height(self._classes, self._copies)
        weight = row_loss.weight
        self.total_weight = (
            torch.full(
                (),
                len(self.places),
                dtype=torch.float64 if target.is_cpu else torch.float32,
                device=target.device,
            )
            if weight is None
            else weight.to(torch.promote_types(weight.dtype, torch.float32))
            .index_select(0, self._labels)
            .sum()
        )

    def _is_plain_cross_entropy(self) -> bool:
        """Whether the steps and the loss are cross-entropy and no more, apart from lossless casts."""
        row_loss = self.row_loss
        funcs = [s.func for s in self._steps if not (s.func is Tensor.to and s.args[1] is torch.float32)]
        expected = [torch.log_softmax] if row_loss.function is functional.nll_loss else []
        return funcs == expected and row_loss.weight is None and not row_loss.options.get("label_smoothing")

    def working_size(self, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> int:
        """Roughly what `run` holds at once."""
        size = max(4, inputs[0].element_size())
        gradients = sum(tensor.numel() for tensor, want in zip(inputs, wanted, strict=True) if want)
        repacked = inputs[1].numel() if inputs[0].element_size() < 4 else 0
        return size * (
            gradients + repacked + (1 + self._copies) * min(self._height, len(self._rows)) * self._classes
        )

    def run(
        self, inputs: Sequence[Tensor], wanted: Sequence[bool], scale: Tensor | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Each row's loss, and the wanted gradients of their sum weighted by `scale` (one, or per row)."""
        hidden, weight, *bias = (factor.detach() for factor in inputs[: self._factor_count])
        wide = torch.promote_types(hidden.dtype, torch.float32)
        count = len(self._rows)
        losses = hidden.new_empty(count, dtype=wide)
        gradients = [
            torch.zeros_like(tensor, dtype=wide) if want else None
            for tensor, want in zip(inputs, wanted, strict=True)
        ]
        buffer = hidden.new_empty(min(self._height, count), self._classes)
        for start in range(0, count, self._height):
            part = slice(start, start + self._height)
            rows, labels = self._rows[part], self._labels[part]
            row_scale = None if scale is None else scale.to(wide).expand(count)[part]
            tile_hidden = hidden.index_select(0, rows)
            logits = project(tile_hidden, weight, *bias, out=buffer[: len(rows)])  # type: ignore[misc]
            if self._is_plain:
                losses[part], slope = self._cross_entropy(logits.to(wide), labels, row_scale)
            else:
                losses[part], slope = self._any_loss(
                    logits, labels, row_scale, gradients[self._factor_count :]
                )
            if slope is not None:
                _add_gradients(gradients[: self._factor_count], slope, rows, tile_hidden, weight)
            del slope
        return losses, gradients

    def _cross_entropy(
        self, logits: Tensor, labels: Tensor, scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The fast case, which turns the tile into its own gradient."""
        torch.log_softmax(logits, 1, out=logits)
        losses = functional.nll_loss(logits, labels, reduction="none", ignore_index=-(2**62))
        if scale is None:
            return losses, None
        scale = scale.unsqueeze(1)
        return losses, logits.exp_().mul_(scale).scatter_add_(1, labels.unsqueeze(1), -scale)

    def _any_loss(
        self, logits: Tensor, labels: Tensor, scale: Tensor | None, operand_gradients: list[Tensor | None]
    ) -> tuple[Tensor, Tensor | None]:
        with torch.set_grad_enabled(scale is not None):
            tile = logits = logits.detach().requires_grad_()
            totals = iter(operand_gradients)
            learned = []
            for step in self._steps:
                operand = step.operand
                if operand is not None and (total := next(totals)) is not None:
                    operand = operand.detach().requires_grad_()
                    learned.append((operand, total))
                tile = step(tile, operand)
            losses = self.row_loss(tile.to(torch.promote_types(tile.dtype, torch.float32)), labels)
            del tile
        if scale is None:
            return losses, None
        slope, *slopes = torch.autograd.grad(losses, [logits, *(operand for operand, _ in learned)], scale)
        for (_, total), operand_slope in zip(learned, slopes, strict=True):
            total.add_(operand_slope.view_as(total))
        return losses.detach(), slope


def _add_gradients(
    totals: list[Tensor | None], slope: Tensor, rows: Tensor, hidden: Tensor, weight: Tensor
) -> None:
    """Add one tile's share. Totals are at least single precision, since they sum many tiles."""
    of_hidden, of_weight, *of_bias = totals
    if of_hidden is not None:
        of_hidden.index_add_(0, rows, torch.mm(slope.to(weight.dtype), weight).to(of_hidden.dtype))
    if of_weight is not None:
        if slope.is_cpu or weight.dtype == of_weight.dtype:
            of_weight.addmm_(slope.t().to(of_weight.dtype), hidden.to(of_weight.dtype))
        else:  # an accelerator multiplies much faster in half precision
            of_weight.add_(torch.mm(slope.t().to(weight.dtype), hidden))
    if of_bias and of_bias[0] is not None:
        of_bias[0].add_(slope.sum(0))
