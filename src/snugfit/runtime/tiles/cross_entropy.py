"""Computes the gradient of a cross-entropy in one tile of memory.

PyTorch's backward puts each label's gradient among zeros, and hands that to `log_softmax`. Here the two are
one term, which overwrites the tile of log-probabilities.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from snugfit.runtime.pytorch.operators import as_operator
from snugfit.runtime.pytorch.tensors import unobserved
from snugfit.runtime.tiles import rules
from snugfit.runtime.tiles.calls import RuledCall
from snugfit.runtime.tiles.labels import Rule, labels_for
from snugfit.runtime.tiles.lazy_tensor import origin_of
from snugfit.runtime.tiles.terms import Term, storage_order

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
    if (origin := origin_of(gradient)) is None or origin[0].operator.name not in ("scatter", "scatter_add"):
        return None
    term, dim = origin[0], dim % gradient.dim()
    (zeros, *given), [output] = term.operands, term.outputs
    is_plain = len(term.args) == 4 and not term.kwargs and [each.output for each in given] == [None, None]
    if not (
        is_plain and output and isinstance(zeros.origin, Term) and zeros.origin.operator.name in rules.ZEROS
    ):
        return None
    sizes, own_dim = output.layout.size, term.args[1] % len(output.layout.size)
    # Any view will do that keeps the dimension, and the order of the elements.
    is_all = gradient.is_contiguous() and gradient.numel() == output.numel
    is_in_order = storage_order(output.layout) == sorted(storage_order(output.layout))
    keeps_dim = (math.prod(gradient.shape[:dim]), gradient.shape[dim]) == (
        math.prod(sizes[:own_dim]),
        sizes[own_dim],
    )
    adds = term.operator.name == "scatter_add" or given[0].view.size[own_dim] == 1
    if not (is_all and is_in_order and keeps_dim and adds and given[0].view.size == given[1].view.size):
        return None
    index, values = (
        gradient.lazy_storage.read(each).reshape(*gradient.shape[:dim], -1, *gradient.shape[dim + 1 :])
        for each in given
    )
    return index, values
