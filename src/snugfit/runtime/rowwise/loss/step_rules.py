"""Rules for the operators that leave logits lazy: those that treat every row alike, or that choose rows."""

import operator as python_operator

import numpy as np
import torch
from torch import Tensor

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import PLAIN_TYPES, is_dense, tensors_in, unobserved
from snugfit.runtime.rowwise.chains.lazy_rows import LazyRows
from snugfit.runtime.rowwise.lazy_tensor import (
    LazyTensor,
    as_indices,
    evaluated,
    is_elementwise,
    layout_of,
    out_of_place,
    stays_on,
)
from snugfit.runtime.rowwise.loss.expression import Expression, GradRequested, Selection
from snugfit.runtime.rowwise.loss.lazy_matrix import LazyMatrix, is_tracked
from snugfit.runtime.rowwise.sources import RowOperand
from snugfit.runtime.rowwise.terms import Rows, SourceRef, Step, numbered

_MAX_TERM_SIZE = 256
# These activations are evaluated at once: they follow a wide hidden layer that only looks like a head.
_ACTIVATIONS = {"gelu", "silu", "mish"}
_SAVING_NOTHING = {"add", "sub", "rsub"}
_ALONG_CLASSES = {"_log_softmax": torch.log_softmax, "_softmax": torch.softmax, "cumsum": torch.cumsum}
_ELEMENTWISE_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"}


def deferred_result(operator: Operator, args: Args, kwargs: Kwargs) -> LazyMatrix | None:
    """The lazy result of an operator on lazy matrices, or None if they must be evaluated."""
    matrices = [tensor for tensor in tensors_in(args) if isinstance(tensor, LazyMatrix)]
    # Nothing is postponed in backward, where a lazy result could end up as a `.grad`.
    if not matrices or internals.backward_id() >= 0 or not stays_on(matrices[0].device, kwargs):
        return None
    if operator.writes:
        return _in_place(operator, args, kwargs, matrices)
    if operator.name in ("index", "index_select", "masked_select"):
        found = _indexed(operator, args) if args[0] is matrices[0] and len(matrices) == 1 else None
    else:
        found = _applied(operator, args, kwargs, matrices[0])
    if found is None:
        return None
    selection, like = found
    expression = Expression(
        selection, like, matrices[0].device, _grad_requests(matrices), matrices[0].expression.results
    )
    if operator.name == "masked_select":
        with unobserved():
            like = like.view(-1)
    return matrices[0].on(expression, like, _has_direct_grad_path(matrices))


def _grad_requests(matrices: list[LazyMatrix]) -> set[GradRequested]:
    return {request for matrix in matrices for request in matrix.expression.grad_requests}


def _has_direct_grad_path(matrices: list[LazyMatrix]) -> bool:
    return is_tracked() and all(
        matrix.has_direct_grad_path or not matrix.requires_grad for matrix in matrices
    )


def _applied(
    operator: Operator, args: Args, kwargs: Kwargs, first: LazyMatrix
) -> tuple[Selection, Tensor] | None:
    """The rows and layout that result from a copy, an elementwise operator or one along the classes."""
    name = operator.name
    is_copy, is_along = name in ("clone", "_to_copy"), name in _ALONG_CLASSES
    is_known = is_copy or is_along or is_elementwise(operator) or name in _ELEMENTWISE_LOSSES
    if not is_known or name in _ACTIVATIONS:
        return None
    selection = first.selection(args[1] if is_along else None)
    if selection is None or selection.axis is None or selection.rows.size >= _MAX_TERM_SIZE:
        return None
    if (like := layout_of(operator, args, kwargs)) is None:
        return None
    rows = selection.rows
    if is_along:
        rows = rows.then(_ALONG_CLASSES[name], 1, dtype=like.dtype)
    elif not is_copy:
        return _elementwise(operator, args, kwargs, selection.axis - first.dim(), first, like)
    elif like.dtype != first.dtype:
        rows = rows.then(Tensor.to, like.dtype, is_elementwise=True)
    return selection._replace(rows=rows), like


def _elementwise(
    operator: Operator, args: Args, kwargs: Kwargs, axis_from_end: int, first: LazyMatrix, like: Tensor
) -> tuple[Selection, Tensor] | None:
    if like.dim() < first.dim():  # a loss that reduces
        return None
    axis, width = like.dim() + axis_from_end, like.shape[axis_from_end]
    shape = (*like.shape[:axis], *like.shape[axis + 1 :])
    inputs = []
    for arg in args:
        if isinstance(arg, LazyMatrix):
            selection = arg.selection(axis_from_end) if arg.dim() >= -axis_from_end else None
            if selection is None or selection.width != width or selection.rows.size >= _MAX_TERM_SIZE:
                return None
            arg = selection.rows
        elif isinstance(arg, Tensor) and (arg := _operand(operator, arg, first, like, axis)) is None:
            return None
        inputs.append(arg.at(np.broadcast_to(arg.index, shape).ravel()) if isinstance(arg, Rows) else arg)
    step = Step(operator.func, tuple(inputs), kwargs, is_elementwise=True)
    return Selection(numbered(step, shape), axis, width), like


def _operand(operator: Operator, tensor: Tensor, logits: LazyMatrix, like: Tensor, axis: int) -> Rows | None:
    """Makes a source of an ordinary tensor that meets logits. A small or lazy one is copied at once."""
    is_usable = isinstance(tensor, LazyTensor) or (type(tensor) in PLAIN_TYPES and is_dense(tensor))
    if not is_usable or (tensor.device != logits.device and (tensor.dim() or not tensor.is_cpu)):
        return None
    is_small = tensor.numel() <= max(like.shape[axis], like.numel() // like.shape[axis])
    copy = None
    if isinstance(tensor, LazyRows) and not (is_small or tensor.requires_grad):
        copy = tensor.clone()  # a mask stays lazy until a tile reads it, so that a chain can still take over
    elif is_small or isinstance(tensor, LazyTensor):
        copy = evaluated(tensor).detach().clone()
    is_saved = operator.name not in _SAVING_NOTHING and not isinstance(tensor, LazyTensor)
    operand = RowOperand(logits.expression.context, tensor, copy, like.dim(), axis, is_saved)
    return numbered(SourceRef(operand), operand.row_shape)


def _indexed(operator: Operator, args: Args) -> tuple[Selection, Tensor] | None:
    """The rows and layout that result from indexing rows by a mask or an index, or classes by an index."""
    matrix, selection = args[0], args[0].selection()
    if selection is None or selection.axis != matrix.dim() - 1:
        return None
    if operator.name == "masked_select":
        mask = args[1]
        if (
            mask.dim() != matrix.dim()
            or mask.dtype is not torch.bool
            or (mask.shape[-1] > 1 and mask.stride(-1))
        ):
            return None
        indices = [mask[..., 0]]
    elif operator.name == "index_select":
        if args[2].dim() != 1 or not -matrix.dim() <= args[1] < matrix.dim():
            return None
        indices = [*[None] * (args[1] % matrix.dim()), args[2]]
    else:
        indices = args[1]
    if (arrays := as_indices(indices)) is None or (
        operator.name == "index_select" and (arrays[-1] < 0).any()
    ):
        return None
    rows, width, classes = selection.rows, selection.width, arrays[-1]
    if len(tensors_in(indices)) == 1 and len(arrays) == matrix.dim() and classes.ndim == 1:
        if classes.dtype == bool or len(classes) < 2 or not ((-width <= classes) & (classes < width)).all():
            return None
        columns = slice(None), evaluated(indices[-1]).to(matrix.device, copy=True)
        rows, width = rows.then(python_operator.getitem, columns), len(classes)
    else:
        try:
            rows = rows.take(arrays)
        except IndexError:  # the index reaches into the classes, or PyTorch will raise its own error
            return None
    if not rows.index.size:
        return None
    with unobserved():
        like = torch.empty(*rows.index.shape, width, dtype=matrix.dtype, device="meta")
    return Selection(rows, like.dim() - 1, width), like


def _in_place(
    operator: Operator, args: Args, kwargs: Kwargs, matrices: list[LazyMatrix]
) -> LazyMatrix | None:
    """Adds an in-place operator on all of the logits as a step, which every view of them then sees."""
    target, functional = matrices[0], out_of_place(operator)
    expression = target.expression
    is_whole = target.numel() == expression.numel and target.is_contiguous()
    if args[0] is not target or not is_whole or expression.rows is None or functional is None:
        return None
    has_history = expression.rows.trained or any(tensor.requires_grad for tensor in tensors_in(args))
    if has_history and not (target.has_direct_grad_path and _has_direct_grad_path(matrices)):
        return None
    found = _applied(functional, args, kwargs, target) if is_elementwise(functional) else None
    if found is None or (found[1].shape, found[1].dtype) != (target.shape, target.dtype):
        return None
    expression.set_rows(found[0], target)
    expression.grad_requests |= _grad_requests(matrices)
    return matrices[0]
