"""The lazy tensor for logits, and for what is computed from them row by row."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.operators import Operator
from snugfit.runtime.pytorch.tensors import Geometry
from snugfit.runtime.rowwise.lazy_tensor import LazyTensor
from snugfit.runtime.rowwise.loss.expression import Expression, Selection
from snugfit.runtime.tape.records import Handle


def is_tracked() -> bool:
    """Whether autograd records the operators that run now."""
    return torch.is_grad_enabled() and internals.outside_custom_forward()


class LazyMatrix(LazyTensor):
    """A view of an `Expression`."""

    expression: Expression
    # Whether autograd's path from here to the sources is exactly the expression's steps. A custom Function
    # on that path would be skipped by a tiled gradient, which goes straight to the sources.
    has_direct_grad_path: bool

    @classmethod
    def on(cls, expression: Expression, like: Tensor, has_direct_grad_path: bool) -> Self:
        matrix: Self = internals.make_wrapper(cls, like, expression.device)
        matrix.expression, matrix.has_direct_grad_path = expression, has_direct_grad_path
        return matrix

    @property
    def has_gradient(self) -> bool:
        return self.requires_grad and is_tracked()

    def selection(self, along: int | None = None) -> Selection | None:
        """The view's rows, or None if it has no class axis. `along` asks for rows along that dimension."""
        selection = self.expression.select(Geometry.of(self))
        if selection is None or selection.axis is None:
            return None
        axis = selection.axis
        if not self.has_gradient:
            selection = selection._replace(rows=replace(selection.rows, is_constant=True))
        if along is None or along in (axis, axis - self.dim()):
            return selection
        if self.dim() != 2 or not -2 <= along < 2 or self.shape[along] == 1:
            return None
        rows = selection.rows.flipped(self.shape[along], selection.width)
        return None if rows is None else Selection(rows, along % 2, self.shape[along])

    def _read(self) -> Tensor:
        if self.has_gradient and self.expression.rows is not None:
            self.expression.context.note_forced()  # even a slice's gradient is as large as the logits
        return self.expression.read(Geometry.of(self), self.is_contiguous())

    def _force(self) -> Tensor:
        return self.expression.force(Geometry.of(self))

    def _alias(self, like: Tensor, operator: Operator) -> Self:
        return self.on(
            self.expression, like, self.has_direct_grad_path and is_tracked() and operator.name != "detach"
        )


def note_saved(tensor: Tensor, handle: Handle) -> None:
    """Has the handle of saved logits follow their storage, so that the pool can drop it once evaluated."""
    if isinstance(tensor, LazyMatrix):
        handle.version_counter = tensor.detach()
        del handle.version_counter.expression  # type: ignore[attr-defined]
        if tensor.expression.rows is None:
            tensor.expression.make_real(handle)
        else:
            tensor.expression.handles.append(handle)
