"""Keeps the ledger under the limit by letting go of what can be had again."""

import enum
import threading
from collections import Counter
from collections.abc import Callable, Collection
from typing import Protocol

import torch

from snugfit.runtime import checksums, holders, internals
from snugfit.runtime.heap import Heap
from snugfit.runtime.ledger import Kind, Ledger
from snugfit.runtime.planning.guide import Guide
from snugfit.runtime.policy import OnlinePolicy
from snugfit.runtime.refusal import BudgetError
from snugfit.runtime.tape import Tape, Value
from snugfit.runtime.weak import WeakList
from snugfit.sizes import format_size

# A tensor from outside is counted only once it exists, so a share of the room above the weights stays free.
_MARGIN = 0.01
# What kept the device from giving its memory may pass, so each block tries for a little of it again.
_UNUSABLE_KEPT = 63 / 64
_MADE_FROM_FREED_LEAF = "computed from a tensor that could not be recomputed itself"


class Worth(enum.Enum):
    """What giving up a spare costs, cheapest first."""

    TIME = enum.auto()  # it can be computed again
    LATE_READ = enum.auto()  # reading old logits becomes an error
    LATE_BACKWARD = enum.auto()  # backward through an old graph becomes an error


class Spare(Protocol):
    """Memory that is kept just in case, and given up when the alternative is to refuse."""

    def give_up(self, needed_soon: Collection[Value]) -> None: ...


class Pool:
    def __init__(self, ledger: Ledger, tape: Tape, limit: int) -> None:
        self.ledger = ledger
        self.tape = tape
        self.limit = limit
        self.margin = 0  # kept free by dropping, but never by refusing
        self.unusable = 0  # of the limit, going by the device's last failure
        self.heap: Heap | None = None
        self.policy = OnlinePolicy(tape)
        self.guide = Guide(tape, self.policy)
        self.lock = threading.RLock()  # with an accelerator, backward runs on more than one thread
        self.spares: dict[Worth, WeakList[Spare]] = {worth: WeakList() for worth in Worth}
        self.reserved = 0  # for optimizer state that does not exist yet
        self.set_aside = 0  # for work that is running unseen
        self.checksum_workspace = 0  # always kept free, since checksums are compared while room is being made
        self.in_block = False
        self.stream: torch.Stream | None = None  # of an accelerator: the one that the block began on
        self.work = 0.0  # the costs of all that has run, replays included
        self.dropped_by_module: Counter[str] = Counter()
        self.advice: Callable[[], list[str]] = list
        self.weight_gradient_bytes: Callable[[], int] = int  # the rest of what backward has made is temporary

    @property
    def room(self) -> int:
        self.ledger.collect()
        return self.limit - self.reserved - self.set_aside - self.checksum_workspace - self.ledger.total

    def setting(self) -> tuple[int, int]:
        """What a step starts with, as far as it changes the best plan."""
        self.ledger.collect()
        held = self.ledger.by_kind
        return held[Kind.GRADIENTS], held[Kind.WEIGHTS] + held[Kind.OPTIMIZER_STATE] + self.reserved

    def set_margin(self) -> None:
        self.checksum_workspace = checksums.workspace(self.limit, self.ledger.device)
        self.unusable = int(self.unusable * _UNUSABLE_KEPT)
        self.margin = max(self.unusable, int((self.limit - self.ledger.by_kind[Kind.WEIGHTS]) * _MARGIN))

    def make_room(self, size: int, purpose: str, needed_soon: Collection[Value] = ()) -> None:
        """Free memory until `size` more bytes fit, or raise `BudgetError`."""
        # Outside a block nothing is promised, and a backward there should still finish.
        if self.try_to_make_room(size, needed_soon) or not self.in_block:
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
            if self.heap is not None and self.in_block:
                self.heap.expect(size)
            if self.guide.survey is not None:
                self.guide.survey.note_request(size + self.reserved + self.set_aside)
        return fits

    def _free(self, size: int, needed_soon: Collection[Value]) -> bool:
        wanted = size + self.margin
        self._release_leaves(wanted, needed_soon, at_any_price=False)
        self._drop_claims(wanted, needed_soon)
        if self.room < size:
            self.guide.let_go()
            self._drop_claims(size, needed_soon)
        if self.room < size:
            self._release_leaves(size, needed_soon, at_any_price=True)
        if self.room < size and needed_soon:
            self._drop_claims(size, ())
        return self.room >= size

    def _drop_claims(self, size: int, needed_soon: Collection[Value]) -> None:
        stuck: list[Value] = []
        while self.room < size and (claim := self.guide.choose(needed_soon)) is not None:
            if self.tape.verifies and claim.value.checksum is None and claim.storage is not None:
                claim.value.checksum = checksums.of_all(claim.storage)
            claim.storage = None
            claim.storage = claim.value.storage()
            if claim.storage is None:
                self.dropped_by_module[claim.module] += claim.value.size
                self.policy.note_drop()
            else:  # someone holds the storage itself
                stuck.append(claim.value)
                needed_soon = {*needed_soon, *stuck}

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
        sizes["gradients"] = min(sizes["gradients"], self.weight_gradient_bytes())
        sizes["temporaries of backward"] = self.ledger.by_kind[Kind.GRADIENTS] - sizes["gradients"]
        sizes["optimizer state to come"] = self.reserved
        held = ", ".join(f"{name} {format_size(amount)}" for name, amount in sizes.items() if amount)
        on_top = f"It asks for {format_size(size)} on top of" if size else "That is"
        problem = (
            f"The limit of {format_size(self.limit)} cannot be met: {purpose} needs at least "
            f"{format_size(needed)}.\n{on_top} what cannot be dropped: {held or 'nothing'}."
        )
        named = [f"  - {holder}" for holder in holders.worth_naming(self.ledger, self.limit)]
        return self.explained("\n".join((problem, *(["Among them:", *named] if named else []))), needed)

    def explained(self, problem: str, needed: int) -> BudgetError:
        remedies = (f"  - {remedy}" for remedy in (*self.advice(), "a higher limit"))
        return BudgetError("\n".join((problem, "What would help:", *remedies)), needed)
