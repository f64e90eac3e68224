"""Makes cross-entropy as cheap in tiles as it is whole: one tile of memory, and three products.

PyTorch's backward puts each label's gradient among zeros, and hands that to `log_softmax`. Here the two are
one term, which overwrites the tile. And a loss that is read before backward forms its gradients then, for a
scale of 1, since backward would have to repeat the product.
"""

import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.runtime.memory.protocols import DiscardCost
from snugfit.runtime.pytorch.operators import as_operator, describe
from snugfit.runtime.pytorch.tensors import Geometry, map_items, meta_twin, unobserved
from snugfit.runtime.tape.records import Kind
from snugfit.runtime.tiles import moves, rules
from snugfit.runtime.tiles.build import TermBuilder
from snugfit.runtime.tiles.calls import RuledCall
from snugfit.runtime.tiles.context import TileContext
from snugfit.runtime.tiles.evaluate import Evaluator, Inputs
from snugfit.runtime.tiles.labels import Rule, labels_for
from snugfit.runtime.tiles.lazy_tensor import LazyStorage, LazyTensor, as_array, origin_of
from snugfit.runtime.tiles.partial import Reduced
from snugfit.runtime.tiles.passes import Target, view_of
from snugfit.runtime.tiles.terms import Index, Mask, Operand, RowSpace, Slot, Term, positions, storage_order

_PARTS = 8
_COPIES = {"clone", "_to_copy", moves.MOVE.name}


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
    layout, own_dim, inputs = zeros.view, term.args[1] % len(zeros.view.size), gradient.lazy_storage.inputs
    if given[0].view.size != given[1].view.size or (
        term.operator.name == "scatter" and given[0].view.size[own_dim] > 1
    ):
        return None
    index, values = (view_of(inputs[each.origin].read(), each.view) for each in given)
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


def _source_of(term: Term, space: RowSpace) -> tuple[Term, RowSpace, Index] | None:
    """The term whose whole rows this one only copies or moves, and which one each row is, or -1."""
    rows = np.arange(space.count)
    while term.operator.name in _COPIES:
        operand, link, *others = *term.operands, *space.links
        if (
            others
            or link.origin is None
            or not (output := operand.output)
            or len(storage_order(link.view)) != 1
        ):
            return None
        if link.view.extent * link.origin.count != output.numel or max(link.view.size) != link.view.extent:
            return None
        own = positions(link.rows).ravel() if space.moves is None else np.full(space.count, -1)
        for to, theirs in space.moves or ():
            own[to] = theirs
            if len(np.unique(to)) < len(to):
                return None
        if not output.layout.dtype.is_floating_point:
            return None
        term, space, rows = operand.origin, link.origin, np.where(rows < 0, -1, own[rows])
    return term, space, rows


class UnitGradients:
    """The gradients that a summed cross-entropy gives the factors of its logits, for a scale of 1.

    Once the loss has been read they are formed in that way even without room to keep them, so that their bits
    do not depend on what else is in memory.
    """

    def __init__(self, scores: LazyTensor, label_weights: Callable[[], tuple[Tensor, Tensor]]) -> None:
        storage = scores.lazy_storage
        with unobserved():
            self._scores = LazyTensor.on(
                LazyStorage(storage.owner, storage.device, storage.numel).take_contents(storage),
                meta_twin(scores),
            )
        self._label_weights = label_weights
        self.terms: list[Term] = []
        self.inputs: Inputs = {}
        self.totals: dict[Term, Tensor] = {}
        self.rows = np.arange(0)  # which row of the loss each row of the product is, or -1

    def discard(self, needed_soon: Collection[Any]) -> None:
        self.totals = {}

    def build(self, builder: TermBuilder) -> None:
        """Makes the terms that backward will make, if only copies and casts lie between product and loss."""
        softmax, found = self._scores.lazy_storage.term, None
        assert softmax is not None
        if (
            softmax.spaces
            and (link := softmax.spaces[0].links[0]).origin
            and isinstance(origin := softmax.operands[0].origin, Term)
        ):
            found = _source_of(origin, link.origin)
        if found is None or (product := found[0]).product is None or found[1] is not product.spaces[0]:
            return
        self.index, weights = self._label_weights()
        self.values = -weights
        gradient = builder.lazy_result(
            gradient_call(self._scores, self.index, self.values, 1, self.values.dtype)
        )
        own, layout = moves.whole_rows(gradient, 1), product.outputs[0].layout
        if own is None or layout.dtype is torch.float16 or layout.size[-1] != gradient.shape[1]:
            return  # half-precision gradients underflow unless backward's loss scale is applied first
        to, self.rows = own[0].lead_rows[own[1].ravel()], np.full(found[1].count, -1)
        is_lined_up = (
            np.array_equal(found[1].lead_rows, np.arange(found[1].count))
            and own[0].lead.root is found[1].lead.root
        )
        if (
            not is_lined_up
            or to.min() < 0
            or len(np.unique(to)) < len(to)
            or any(isinstance(each.origin, Term) for each in product.operands)
        ):
            return
        self.rows[to] = own[1].ravel()
        unit = builder.lazy_result(*moves.moved([(gradient, own[0], to, own[1].ravel())], layout.size)).to(
            layout.dtype
        )
        inputs = self._scores.lazy_storage.inputs
        *_, left, right = (view_of(inputs[each.origin].read(), each.view) for each in product.operands)
        if left.dtype != right.dtype:
            return
        multiply = describe((torch.ops.aten.mm if left.dim() == 2 else torch.ops.aten.bmm).default)
        is_transposed = left.dim() == 2 and right.stride() == (1, len(right))
        calls = [
            (describe(torch.ops.aten.sum.dim_IntList), (unit, [0], True)),
            (multiply, (unit, right.mT)),
            (multiply, (unit.mT, left) if is_transposed else (left.mT, unit)),
        ]
        for (operator, args), is_trained in zip(calls[::-1], product.product.trained[::-1], strict=False):
            if is_trained:
                term, inputs = builder.term_of(RuledCall.of(operator, args, {}))
                self.terms.append(term)
                self.inputs |= inputs


class EarlyGradients:
    """Forms `UnitGradients` with a loss's value, and hands them to a backward that asks for a multiple."""

    def __init__(self, context: TileContext, evaluator: Evaluator, builder: TermBuilder) -> None:
        self._context, self._evaluator, self._builder = context, evaluator, builder
        self._multiples: weakref.WeakKeyDictionary[Term, tuple[UnitGradients, Tensor]] = (
            weakref.WeakKeyDictionary()
        )

    def form(self, reduced: Reduced, wanted: Mask) -> None:
        """Fills the loss in the same pass, if the gradients fit."""
        unit, reduced.gradients, pool = reduced.gradients, None, self._context.pool
        with torch.no_grad(), self._context.counted_ops():
            unit.build(self._builder)
        size = sum(4 * term.outputs[0].numel for term in unit.terms) + self._context.tile_bytes(is_large=True)
        # A loss for each time step must not hold a weight's gradient each.
        is_alone = not any(getattr(other, "totals", None) for other in pool.discardables[DiscardCost.TIME])
        # A request that is sure to fail would still drop every saved tensor.
        may_fit = size <= pool.limit - (0 if pool.block.offloader else pool.fixed_bytes)
        if unit.terms and is_alone and may_fit and pool.try_to_make_room(size):
            self._compute(unit, [(reduced, wanted)])
            pool.ledger.count(unit.totals.values(), Kind.GRADIENTS)
            pool.discardables[DiscardCost.TIME].append(unit)

    def _compute(self, unit: UnitGradients, fills: list[tuple[Reduced, Any]]) -> None:
        targets = [Target(term, 0) for term in unit.terms]
        totals = self._evaluator.compute(targets, unit.inputs, fills=fills, are_gradients=True, is_alone=True)
        unit.totals = dict(zip(unit.terms, totals, strict=True))

    def note_gradient(self, term: Term, unit: UnitGradients, index: Tensor, values: Tensor) -> None:
        """Backward has made this gradient of the loss's logits, which may be a multiple of the unit."""
        if not unit.terms or index.numel() != unit.index.numel():
            return
        index, values, own = index.flatten(), values.flatten(), unit.values.flatten()
        place = own.abs().argmax(0, keepdim=True)
        scale = values[place] / own[place]
        is_multiple = (torch.isclose(values, own * scale, 1e-6, 0) & (index == unit.index.flatten())).all()
        if (known := as_array(is_multiple)) is None or known:
            self._multiples[term] = unit, scale[0]

    def total_for(self, term: Term, tensors: list[Tensor]) -> Tensor | None:
        """The result of a total in backward, if it is a multiple of one that has been formed."""
        lazy = [each.origin for each in term.operands if isinstance(each.origin, Term)]
        if not self._multiples or len(lazy) != 1 or not lazy[0].spaces:
            return None
        if (found := _source_of(lazy[0], lazy[0].spaces[0])) is None or found[0] not in self._multiples:
            return None
        unit, scale = self._multiples[found[0]]
        own = next((each for each in unit.terms if _is_same_call(each, unit.inputs, term, tensors)), None)
        if own is None or not np.array_equal(found[2], unit.rows):
            return None
        if own not in unit.totals:
            self._compute(unit, [])
        unit.terms.remove(own)
        return unit.totals.pop(own).mul_(scale)


def _is_same_call(own: Term, inputs: Inputs, term: Term, tensors: list[Tensor]) -> bool:
    forms = [
        map_items((each.operator, each.args, each.kwargs), Operand, lambda o: o.view) for each in (own, term)
    ]
    given = (
        (inputs[o.origin].read(), t)
        for o, t in zip(own.operands, tensors, strict=True)
        if isinstance(o.origin, Slot)
    )
    return bool(forms[0] == forms[1]) and all(
        origin_of(theirs) is None
        and kept.untyped_storage() is theirs.untyped_storage()
        and kept.storage_offset() == theirs.storage_offset()
        for kept, theirs in given
    )
