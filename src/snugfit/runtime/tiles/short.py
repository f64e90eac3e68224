"""Leaves an MLP whole after all, if it turns out to have one activation and so to need few wide tensors.

A chain begins before its length is known, so it begins wherever a long one would not fit. A short one is then
run by its own operators, with the bits that it would have had without a chain. So the product can be left
alone in later steps, and no result depends on whether it was.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.weak import WeakList
from snugfit.runtime.tiles.backward import ChainNodes
from snugfit.runtime.tiles.calls import RuledCall
from snugfit.runtime.tiles.detect import WholeUse
from snugfit.runtime.tiles.evaluate import Evaluator
from snugfit.runtime.tiles.lazy_tensor import LazyStorage, LazyTensor, is_lazy
from snugfit.runtime.tiles.terms import Term, with_ancestors

# The backward of each of these is one kernel, which holds two wide tensors and makes a third.
_ACTIVATIONS = {
    "elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "mish", "relu", "sigmoid", "silu", "tanh",
}  # fmt: skip
_NARROWING = {"mm", "addmm", "sum", "mean"}  # their backward makes one wide tensor


@dataclass
class _Beginning:
    """A wide product that would fit whole, if `room` is enough for what follows it."""

    place: Hashable
    room: WholeUse
    first_node: int
    storages: WeakList[LazyStorage] = field(default_factory=WeakList)


def _place_of(call: RuledCall) -> Hashable:
    return id(internals.running_module()), call.operator, call.tensors[-1].shape


class ShortChains:
    """Remembers which of one budget's products have begun a short chain."""

    def __init__(self, evaluator: Evaluator, nodes: ChainNodes) -> None:
        self._evaluator, self._nodes = evaluator, nodes
        self._uses: dict[Hashable, WholeUse] = {}  # by place
        self._beginnings: weakref.WeakKeyDictionary[Term, _Beginning] = weakref.WeakKeyDictionary()

    def is_known(self, call: RuledCall, room: WholeUse) -> bool:
        return (use := self._uses.get(_place_of(call))) is not None and use <= room

    def watch(self, call: RuledCall, result: LazyTensor, room: WholeUse) -> None:
        beginning = _Beginning(_place_of(call), room, internals.next_node_number() - 1)
        assert result.lazy_storage.term is not None
        self._beginnings[result.lazy_storage.term] = beginning
        self.note_step(result)

    def _beginning_of(self, storage: LazyStorage) -> _Beginning | None:
        """None unless the storage is such a product, or one activation of it."""
        if (term := storage.term) is None:
            return None
        if term.operator.name in _ACTIVATIONS and isinstance(origin := term.operands[0].origin, Term):
            term = origin
        return self._beginnings.get(term)

    def note_write(self, storage: LazyStorage) -> None:
        """A chain with a call in place is not short: backward makes copies for a view that was written."""
        for term in with_ancestors([storage.term]) if self._beginnings and storage.term else ():
            self._beginnings.pop(term, None)

    def note_step(self, result: Tensor) -> None:
        if isinstance(result, LazyTensor) and (beginning := self._beginning_of(result.lazy_storage)):
            beginning.storages.append(result.lazy_storage)

    def end_at(self, call: RuledCall) -> bool:
        """If this call narrows a short chain, evaluate that whole, and say so."""
        storages = {each.lazy_storage for each in call.tensors if is_lazy(each)}
        return (
            call.operator.name in _NARROWING
            and len(storages) == 1
            and self.end(storages.pop(), WholeUse.SHORT_CHAIN)
        )

    def end(self, storage: LazyStorage, use: WholeUse) -> bool:
        """Evaluate the storage whole if it is a short chain's with room for this use, and say so."""
        if (beginning := self._beginning_of(storage)) is None or beginning.room < use:
            return False
        self._uses[beginning.place] = use
        self._nodes.forget_from(beginning.first_node)
        self._evaluator.run_untiled(storage, list(beginning.storages))
        return True
