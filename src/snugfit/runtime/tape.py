"""The record of how each value was made.

A `Value` is one version of one storage. It is *replayable* if it has a `Node`, and a *leaf* otherwise.
Strong references point only backward (claim -> value -> node -> inputs), so the tape frees itself.

One invariant keeps every replayable value restorable: each input of a node is replayable too, or is a
leaf that the node holds by an `Anchor`. Before a leaf's bytes go, `sever` turns its dependants into leaves.
"""

import weakref
from collections.abc import Callable, Iterator

from torch import UntypedStorage

from snugfit.runtime import internals
from snugfit.runtime.ledger import Ledger
from snugfit.runtime.records import Anchor, Claim, Entry, Kind, Node, Value
from snugfit.runtime.weak import WeakList, nothing
from snugfit.runtime.witness import Witness

_WRITTEN_UNSEEN = "written by a custom kernel or another thread, or shared with NumPy"


def _made_from(stack: list[Value]) -> Iterator[Value]:
    """The results of the nodes that read these values, each once. The caller adds those to go on from."""
    seen: set[Node] = set()
    while stack:
        for node in stack.pop().users:
            if node not in seen:
                seen.add(node)
                yield from list(node.live_results())


class Tape:
    def __init__(self, ledger: Ledger, verifies: bool = False) -> None:
        self.ledger = ledger
        self.length = 0
        self.verifies = verifies  # whether every storage counts as shared, and every replay is checked
        self.cost = 0.0
        self.cost_before_block = 0.0
        self.claims: WeakList[Claim] = WeakList()
        self.weight_anchors: WeakList[Anchor] = WeakList()
        self.other_anchors: WeakList[Anchor] = WeakList()

    def append(self, node: Node) -> None:
        self.length += 1
        self.cost = node.cost_so_far = self.cost + node.footprint.cost
        for value in node.inputs:
            value.users.append(node)
            if value.node is None:
                node.anchors.append(self._anchor(value))

    def _anchor(self, value: Value) -> Anchor:
        anchor = value.anchor()
        if anchor is None:
            storage = value.storage()
            assert storage is not None
            anchor = Anchor(value, storage)
            is_weight = self.ledger.enter(storage, Kind.INPUTS).kind is Kind.WEIGHTS
            (self.weight_anchors if is_weight else self.other_anchors).append(anchor)
        return anchor

    def overwrite(self, entry: Entry, storage: UntypedStorage, node: Node | None) -> Value:
        """Give the storage a new value. Claims follow it, since plain backward would read the new bytes."""
        old = entry.value
        new = Value(node, entry, storage)
        if old is not None:
            old.storage = nothing
            claim = old.claim()
            if claim is not None:
                claim.value, claim.storage = new, storage
                new.claim, old.claim = old.claim, nothing
        return new

    def move(self, anchor: Anchor, copy: UntypedStorage) -> None:
        """Let a leaf live on in a copy, leaving its storage free to change."""
        self.overwrite(self.ledger.enter(anchor.storage, Kind.INPUTS), anchor.storage, None)
        self.ledger.enter(copy, Kind.ACTIVATIONS).value = anchor.value
        anchor.value.witness = Witness()
        anchor.storage, anchor.value.storage = copy, weakref.ref(copy)

    def distrust(self, value: Value, pin: str | None = None) -> None:
        """Stop believing that a replayable value's storage still holds it."""
        storage = value.storage()
        if storage is not None and value.node is not None:
            entry = self.ledger.enter(storage, Kind.ACTIVATIONS)
            entry.pin = pin
            self.overwrite(entry, storage, None)

    def trusted_storage(self, value: Value) -> UntypedStorage | None:
        """The value's bytes. If a replayable value's have changed unseen, it is distrusted and has none."""
        storage = value.storage()
        if storage is None or value.node is None:
            return storage
        # NumPy makes a storage unresizable, and its array may be written at any later time.
        if not (storage.resizable() and value.witness.is_intact(storage)):
            self.distrust(value, _WRITTEN_UNSEEN)
            return None
        if value.witness.checksum is not None and not internals.tensors_on(storage):
            value.witness.checksum = None  # nothing is left to write through
        return storage

    def dependants(self, leaf: Value) -> int | None:
        """Bytes that `sever` would make undroppable, or None if a dropped claim needs the leaf."""
        pinned, stack = 0, [leaf]
        for value in _made_from(stack):
            if self.trusted_storage(value) is not None:
                pinned += value.size
            elif value.claim() is not None:
                return None
            else:
                stack.append(value)
        return pinned

    def sever(
        self, leaf: Value, error: Callable[[], Exception] | None = None, pin: str | None = None
    ) -> None:
        """Replay nothing from this leaf again. Reading a dropped claim that needed it raises `error`."""
        stack = [leaf]
        while stack:
            for node in stack.pop().users:
                for value in list(node.live_results()):
                    if (storage := self.trusted_storage(value)) is None:
                        value.node, value.error = None, error
                        stack.append(value)
                    else:
                        self.ledger.enter(storage, Kind.ACTIVATIONS).pin = pin
                        self.make_leaf(value)
                node.anchors.clear()

    def keep_visible_dependants(self, leaf: Value) -> None:
        """Make leaves of what comes from this one and has a tensor on it: anything may read those."""
        stack = [leaf]
        for value in _made_from(stack):
            storage = self.trusted_storage(value)
            if storage is not None and internals.tensors_on(storage):
                self.make_leaf(value)
            else:
                stack.append(value)

    def make_leaf(self, value: Value) -> None:
        """Forget how a resident value was made."""
        value.node = None
        for user in value.users:
            if any(user.live_results()):
                user.anchors.append(self._anchor(value))
