"""Keeps the ledger under the limit by letting go of what can be had again."""

import threading
from collections.abc import Collection

from snugfit.runtime import checksums, holders, internals
from snugfit.runtime.backend import Backend
from snugfit.runtime.block import BlockState
from snugfit.runtime.heap import Heap
from snugfit.runtime.policy import OnlinePolicy
from snugfit.runtime.protocols import EvictionPolicy, Observer, Spare, Worth
from snugfit.runtime.records import Kind, Value
from snugfit.runtime.refusal import BudgetError
from snugfit.runtime.tape import Tape
from snugfit.runtime.weak import WeakList
from snugfit.sizes import format_size

# A tensor from outside is counted only once it exists, so a share of the room above the weights stays free.
_MARGIN = 0.01
# What kept the device from giving its memory may pass, so each block tries for a little of it again.
_UNUSABLE_KEPT = 63 / 64
_MOST_NAMED, _SMALLEST_NAMED = 3, 1 / 20  # of the groups of tensors in a refusal; a share of the limit
_MADE_FROM_FREED_LEAF = "computed from a tensor that could not be recomputed itself"


def _checksum_of(value: Value) -> checksums.Checksum | None:
    storage = value.storage()
    return None if storage is None else checksums.of_all(storage)


class Pool:
    def __init__(
        self, tape: Tape, online: OnlinePolicy, policy: EvictionPolicy, observer: Observer, backend: Backend
    ) -> None:
        self.ledger = tape.ledger
        self.tape = tape
        self.online = online  # it follows the tape, and `policy` falls back on it
        self._policy = policy
        self.observer = observer
        self.backend = backend
        self.limit = 0
        self.margin = 0  # kept free by dropping, but never by refusing
        self.unusable = 0  # of the limit, going by the device's last failure
        self.reserved = 0  # for optimizer state that does not exist yet
        self.work = 0.0  # the costs of all that has run, replays included
        self.heap: Heap | None = None
        self.block = BlockState()
        self.lock = threading.RLock()  # with an accelerator, backward runs on more than one thread
        self.spares: dict[Worth, WeakList[Spare]] = {worth: WeakList() for worth in Worth}
        self._checksum_workspace = (
            0  # always kept free, since checksums are compared while room is being made
        )

    @property
    def room(self) -> int:
        self.ledger.collect()
        return (
            self.limit - self.reserved - self.block.set_aside - self._checksum_workspace - self.ledger.total
        )

    @property
    def fixed_bytes(self) -> int:
        """Weights, and the optimizers' state that exists or has room kept for it."""
        return self.ledger.by_kind[Kind.WEIGHTS] + self.ledger.by_kind[Kind.OPTIMIZER_STATE] + self.reserved

    def begin_block(self, state: BlockState) -> None:
        self.block = state
        self.ledger.begin_block()

    def end_block(self) -> None:
        self.block = BlockState()
        if self.heap is not None:
            self.heap.end_block()

    def keep_headroom(self, size: int) -> None:
        """Keep at least this much of the limit free from now on, since the device could not supply it."""
        self.unusable = max(self.unusable, size)
        self.margin = max(self.margin, self.unusable)

    def set_margin(self) -> None:
        self._checksum_workspace = checksums.workspace(self.limit, self.ledger.device)
        self.unusable = int(self.unusable * _UNUSABLE_KEPT)
        self.margin = max(self.unusable, int((self.limit - self.ledger.by_kind[Kind.WEIGHTS]) * _MARGIN))

    def make_room(self, size: int, purpose: str, needed_soon: Collection[Value] = ()) -> None:
        """Free memory until `size` more bytes fit, or raise `BudgetError`."""
        # Outside a block nothing is promised, and a backward there should still finish.
        if self.try_to_make_room(size, needed_soon) or not self.block.is_open:
            return
        if not self._give_up_spares(size, needed_soon):
            raise self.refusal(size, purpose)

    def free_at_any_price(self, size: int, needed_soon: Collection[Value]) -> None:
        """Come as near to `size` bytes of room as can be, giving up spares only if nothing else would go."""
        room = self.room
        self._free(size, needed_soon)
        if self.room <= room:
            self._give_up_spares(room + 1, needed_soon)

    def _give_up_spares(self, size: int, needed_soon: Collection[Value]) -> bool:
        for spares in self.spares.values():
            for spare in list(spares):
                spare.give_up(needed_soon)
                if self.try_to_make_room(size, needed_soon):
                    return True
        return False

    def try_to_make_room(self, size: int, needed_soon: Collection[Value] = ()) -> bool:
        """Free only what can be restored, and say whether `size` more bytes now fit."""
        fits = self.room >= size + self.margin or self._free(size, needed_soon)
        if fits:
            if self.heap is not None and self.block.is_open:
                self.heap.expect(size)
            self.observer.on_request(size + self.reserved + self.block.set_aside)
        return fits

    def _free(self, size: int, needed_soon: Collection[Value]) -> bool:
        wanted = size + self.margin
        self._release_leaves(wanted, needed_soon, at_any_price=False)
        self._drop_claims(wanted, needed_soon)
        if self.room < size:
            self._policy.release_holds()
            self._drop_claims(size, needed_soon)
        if self.room < size:
            self._release_leaves(size, needed_soon, at_any_price=True)
        if self.room < size and needed_soon:
            self._drop_claims(size, ())
        return self.room >= size

    def _drop_claims(self, size: int, needed_soon: Collection[Value]) -> None:
        while self.room < size and (victim := self._policy.choose(needed_soon)) is not None:
            value = victim.value
            if self.tape.verifies and value.checksum is None:
                value.checksum = _checksum_of(value)
            if victim.evict():
                self.block.dropped_by_module[victim.module] += value.size
                self.online.note_drop()
            else:
                needed_soon = {*needed_soon, value}

    def _release_leaves(self, size: int, needed_soon: Collection[Value], at_any_price: bool) -> None:
        """Let go of leaves that only the tape holds, at the price of keeping what was made from them."""
        for anchor in self.tape.other_anchors:
            value = anchor.value
            if anchor.is_weighed and not at_any_price:
                continue
            if (
                internals.tensors_on(anchor.storage)
                or value.claim()
                or value in needed_soon
                or not value.size
            ):
                continue
            anchor.is_weighed = True
            pinned = self.tape.dependants(value)
            if pinned is not None and (at_any_price or pinned <= value.size):
                self.tape.sever(value, pin=_MADE_FROM_FREED_LEAF)
                del anchor
                if self.room >= size:
                    return

    def refusal(self, size: int, purpose: str) -> BudgetError:
        needed = max(self.limit - self.room + size, self.limit + 1)
        sizes = {kind.label.replace("_", " "): self.ledger.by_kind[kind] for kind in Kind}
        sizes["gradients"] = min(sizes["gradients"], self.block.weight_gradient_bytes())
        sizes["temporaries of backward"] = self.ledger.by_kind[Kind.GRADIENTS] - sizes["gradients"]
        sizes["optimizer state to come"] = self.reserved
        held = ", ".join(f"{name} {format_size(amount)}" for name, amount in sizes.items() if amount)
        on_top = f"It asks for {format_size(size)} on top of" if size else "That is"
        problem = (
            f"The limit of {format_size(self.limit)} cannot be met: {purpose} needs at least "
            f"{format_size(needed)}.\n{on_top} what cannot be dropped: {held or 'nothing'}."
        )
        largest = holders.holders(list(self.ledger.entries.values()))[:_MOST_NAMED]
        named = [f"  - {holder}" for holder in largest if holder.size >= self.limit * _SMALLEST_NAMED]
        return self.explained("\n".join((problem, *(["Among them:", *named] if named else []))), needed)

    def explained(self, problem: str, needed: int) -> BudgetError:
        remedies = (f"  - {remedy}" for remedy in (*self.block.advice(), "a higher limit"))
        return BudgetError("\n".join((problem, "What would help:", *remedies)), needed)
