"""Rules that tile PyTorch's reductions of lazy logits. Each returns None to leave a call to PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.runtime.pytorch.tensors import PLAIN_TYPES
from snugfit.runtime.rowwise.loss.build_reduction import pick_from, reduced
from snugfit.runtime.rowwise.loss.lazy_matrix import LazyMatrix
from snugfit.runtime.rowwise.loss.lazy_result import LazyResult

_DIM_SECOND = (
    *("sum", "mean", "logsumexp", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all"),
    *("var", "std", "median", "count_nonzero"),
)
_DIM_THIRD = ("topk", "kthvalue", "norm")
_LAST_BY_DEFAULT = {"topk", "kthvalue"}
# These reductions can be applied to each row, and then again to the rows' results.
_COMPOSABLE = {"sum", "mean", "logsumexp", "any", "all"}
_EXTREMES = {"amax": torch.amax, "max": torch.amax, "amin": torch.amin, "min": torch.amin}


def is_index(item: Any, logits: Tensor) -> bool:
    is_ordinary = type(item) in PLAIN_TYPES or isinstance(item, LazyResult)
    return is_ordinary and (item.dtype, item.device) == (torch.int64, logits.device) and item.numel() > 0


def _along(func: Any, name: str, place: int, logits: LazyMatrix, *args: Any, **kwargs: Any) -> Any:
    """Tiles a reduction that takes a `dim`. `place` is the position of `dim` in `args`."""
    kwargs = {{"axis": "dim", "keepdims": "keepdim"}.get(key, key): value for key, value in kwargs.items()}
    dim = args[place] if len(args) > place else kwargs.get("dim", -1 if name in _LAST_BY_DEFAULT else None)
    if isinstance(dim, list | tuple) and len(dim) == 1:
        [dim] = dim
    if kwargs.get("out") is not None or "other" in kwargs:
        return None
    if dim is None or isinstance(dim, list | tuple):
        return _over_several(func, name, logits, dim, args, kwargs)
    if type(dim) is not int or (selection := logits.selection(dim)) is None:
        return None
    if len(args) > place:
        args = (*args[:place], 1, *args[place + 1 :])
    else:
        kwargs["dim"] = 1
    gives_classes = name.startswith("arg")
    return reduced(logits, selection, lambda rows: func(rows, *args, **kwargs), gives_classes=gives_classes)


def _over_several(func: Any, name: str, logits: LazyMatrix, dims: Any, args: Any, kwargs: Any) -> Any:
    """Tiles a reduction over several dimensions: first over the classes, then over the results."""
    if (selection := logits.selection()) is None or (axis := selection.axis) is None:
        return None
    if dims and axis not in dims and axis - logits.dim() not in dims:
        return None
    if name in _COMPOSABLE:
        options = {"dtype": kwargs["dtype"]} if "dtype" in kwargs else {}
        per_row = reduced(logits, selection, partial(getattr(torch, name), dim=1, keepdim=True, **options))
        return None if per_row is None else func(per_row, *args, **kwargs)
    if name not in _EXTREMES:
        return None
    with torch.no_grad():
        per_row = _EXTREMES[name](logits, axis, keepdim=True)
    if not logits.has_gradient:
        return func(per_row, *args, **kwargs)
    is_tied = logits == _EXTREMES[name](per_row, dims or (), keepdim=True)  # ties share the gradient equally
    total: Any = partial(
        torch.sum, dim=dims, keepdim=args[1] if len(args) > 1 else kwargs.get("keepdim", False)
    )
    return total(torch.where(is_tied, logits, 0)) / total(is_tied)


def _gather(logits: LazyMatrix, dim: Any, index: Any, *, sparse_grad: bool = False, out: Any = None) -> Any:
    if sparse_grad or out is not None or type(dim) is not int or not is_index(index, logits):
        return None
    if index.dim() != logits.dim() or not -index.dim() <= dim < index.dim():
        return None
    for other, size in enumerate(index.shape):
        if other != dim % index.dim() and size != logits.shape[other]:
            if size > logits.shape[other]:
                return None
            logits = logits.narrow(other, 0, size)  # type: ignore[assignment]
    if (selection := logits.selection(dim)) is None:
        return None
    pick = pick_from(selection.rows.beneath(torch.log_softmax), 1) if index.shape[dim] == 1 else None
    labels = index.movedim(dim, -1).reshape(-1, index.shape[dim])
    return reduced(logits, selection, lambda matrix, labels: matrix.gather(1, labels), labels, pick=pick)


def _non_negative(index: Tensor, width: int) -> Tensor:
    return torch.where(index < 0, index + width, index)


def _take_along(logits: LazyMatrix, indices: Any, dim: Any = None, *, out: Any = None) -> Any:
    if type(dim) is not int or not is_index(indices, logits) or indices.dim() != logits.dim():
        return None
    expected = list(logits.shape)
    expected[dim] = indices.shape[dim]
    if list(indices.shape) != expected:  # it would broadcast
        return None
    return _gather(logits, dim, _non_negative(indices, logits.shape[dim]), out=out)


def _item_of_each(logits: LazyMatrix, key: Any) -> Any:
    """Tiles indexing that takes one class from each row, as `log_probabilities[arange(n), labels]` does."""
    if type(key) is not tuple or len(key) != logits.dim():
        return None
    if not all(is_index(index, logits) and index.dim() for index in key):
        return None
    *rows, classes = torch.broadcast_tensors(*key)
    if classes.numel() > logits.numel() // logits.shape[-1] or logits.selection(-1) is None:
        return None
    return logits[tuple(rows)].gather(-1, _non_negative(classes, logits.shape[-1]).unsqueeze(-1)).squeeze(-1)


def _diagonal(logits: LazyMatrix, diagonal: int = 0, *, out: Any = None) -> Any:
    if logits.dim() != 2 or diagonal or out is not None:
        return None
    if (selection := logits.selection()) is None or (axis := selection.axis) is None:
        return None
    index = torch.arange(min(logits.shape), device=logits.device)
    found = _gather(logits, axis, index.unsqueeze(axis))
    return None if found is None else found.squeeze(axis)


def _spellings(name: str) -> list[Any]:
    return [getattr(torch, name), getattr(Tensor, name)]


REDUCTIONS: dict[Any, Callable[..., Any]] = {
    **{func: partial(_along, func, name, 0) for name in _DIM_SECOND for func in _spellings(name)},
    **{func: partial(_along, func, name, 1) for name in _DIM_THIRD for func in _spellings(name)},
    torch.special.logsumexp: partial(_along, torch.logsumexp, "logsumexp", 0),
    torch.linalg.vector_norm: partial(_along, torch.linalg.vector_norm, "norm", 1),
    **dict.fromkeys(_spellings("gather"), _gather),
    **dict.fromkeys(_spellings("take_along_dim"), _take_along),
    **dict.fromkeys(_spellings("diag"), _diagonal),
    Tensor.__getitem__: _item_of_each,
}
