"""Computes the gradient of a cross-entropy in one tile of memory.

PyTorch's backward puts each label's gradient among zeros, and hands that to `log_softmax`. Here the two are
one term, which overwrites the tile of log-probabilities.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from snugfit.runtime.pytorch.operators import as_operator
from snugfit.runtime.pytorch.tensors import Geometry, unobserved
from snugfit.runtime.tiles import rules
from snugfit.runtime.tiles.calls import RuledCall
from snugfit.runtime.tiles.labels import Rule, labels_for
from snugfit.runtime.tiles.lazy_tensor import origin_of
from snugfit.runtime.tiles.terms import Slot, Term, storage_order

_PARTS = 8


def _gradient(
    is_in_place: bool, log_probabilities: Tensor, index: Tensor, values: Tensor, dim: int
) -> Tensor:
    result = log_probabilities if is_in_place else log_probabilities.clone()
    if result.itemsize >= 4:
        return result.exp_().mul_(-values.sum(dim, keepdim=True)).scatter_add_(dim, index, values)
    # Half precision is widened a part at a time, since a probability near 1 would lose all its digits.
    along = max(range(result.dim()), key=lambda each: result.shape[each] * (each != dim % result.dim()))
    for part, own, given in zip(
        *(each.chunk(_PARTS, along) for each in (result, index, values)), strict=True
    ):
        part.copy_(_gradient(True, part.float(), own, given.float(), dim))
    return result


_GRADIENT = as_operator(functools.partial(_gradient, False), "the gradient of cross-entropy")


def gradient_call(
    log_probabilities: Tensor, index: Tensor, values: Tensor, dim: int, dtype: Any
) -> RuledCall:
    """The backward of `log_softmax`, for a gradient that has `values` at `index` and is zero elsewhere."""
    labels = labels_for(index.dim(), dim)
    rule = Rule([labels] * 3, [labels], in_place=functools.partial(_gradient, True), factors=(2,))
    with unobserved():
        like = torch.empty(log_probabilities.shape, dtype=dtype, device="meta")
    return RuledCall(_GRADIENT, (log_probabilities, index, values, dim), {}, [like], rule)


def scattered(gradient: Any, dim: int) -> tuple[Tensor, Tensor] | None:
    """The index and the values, if the gradient is lazy zeros with ordinary values scattered along `dim`."""
    if (origin := origin_of(gradient)) is None or (term := origin[0]).operator.name not in (
        "scatter",
        "scatter_add",
    ):
        return None
    zeros, *given = term.operands
    is_plain = (
        len(term.args) == 4 and not term.kwargs and [type(each.origin) for each in given] == [Slot, Slot]
    )
    if not (is_plain and isinstance(zeros.origin, Term) and zeros.origin.operator.name in rules.ZEROS):
        return None
    own_dim = term.args[1] % len(zeros.view.size)
    if given[0].view.size != given[1].view.size or (
        term.operator.name == "scatter" and given[0].view.size[own_dim] > 1
    ):
        return None
    index, values = map(gradient.lazy_storage.read, given)
    assert term.outputs[0] is not None
    if Geometry.of(gradient) == (layout := term.outputs[0].layout) and dim % gradient.dim() == own_dim:
        return index, values
    is_last = (dim % gradient.dim(), own_dim) == (gradient.dim() - 1, len(layout.size) - 1) and layout.stride[
        -1
    ] == 1
    is_all = gradient.is_contiguous() and gradient.numel() == gradient.lazy_storage.numel
    if not (
        is_last
        and is_all
        and gradient.shape[-1] == layout.size[-1]
        and storage_order(layout) == sorted(storage_order(layout))
    ):
        return None
    return index.reshape(*gradient.shape[:-1], -1), values.reshape(*gradient.shape[:-1], -1)
