"""Protects the bytes that replays start from: inputs, weights and whatever cannot be replayed."""

import functools
from collections.abc import Callable, Collection
from typing import Protocol

from torch import Tensor, UntypedStorage

from snugfit.runtime import internals
from snugfit.runtime.pool import Pool
from snugfit.runtime.protocols import Worth
from snugfit.runtime.records import Anchor, Entry, Kind, Value
from snugfit.runtime.refusal import Lost, calling_line
from snugfit.runtime.tensors import unobserved
from snugfit.runtime.weak import WeakList
from snugfit.runtime.witness import Witness
from snugfit.sizes import format_size

# Shares of the limit: an input up to this size is copied when a block ends and a graph still needs it, and
# saved tensors up to this total are simply kept then.
_SMALL_INPUT = 1 / 16
_SMALL_GRAPH = 1 / 64
# A checksum reads at most this many bytes for each that the operator makes, and may always read this many.
_CHECKED_PER_BYTE_MADE, _ALWAYS_CHECKED = 16, 2**20


class Reader(Protocol):
    """Something that will want today's contents of some storages later."""

    def before_write(self, storage: UntypedStorage, headroom: int) -> None: ...

    def before_sharing(self, storage: UntypedStorage) -> None: ...

    def before_release(self, storage: UntypedStorage) -> None: ...

    def before_block_ends(self) -> None: ...


class _OldBytes:
    """A copy that a leaf lives on in, since its storage has changed. It lives as long as its anchor."""

    def __init__(self, leaves: "Leaves", value: Value) -> None:
        self._leaves = leaves
        self._value = value

    def give_up(self, needed_soon: Collection[Value]) -> None:
        if self._value not in needed_soon:
            self._leaves.sever_for_lack_of_room(self._value)


class _Backup:
    """A copy of a shared leaf, which takes the leaf's place if a checksum shows that it has changed."""

    def __init__(self, leaves: "Leaves", entry: Entry, copy: UntypedStorage) -> None:
        self._leaves = leaves
        self._entry = entry
        self.copy = copy

    def give_up(self, needed_soon: Collection[Value]) -> None:
        self._leaves.discard_backup(self._entry)


class Leaves:
    """Keeps every anchored leaf as it was recorded, or else makes the values that need it raise."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._tape = pool.tape
        self._ledger = pool.ledger
        self.readers: WeakList[Reader] = WeakList()
        self.has_written_weights = False  # until someone resets it

    def copy(self, storage: UntypedStorage, headroom: int = 0) -> UntypedStorage | None:
        """A private copy, if one fits with `headroom` bytes to spare."""
        size = self._ledger.size_of(storage)
        if not self._pool.try_to_make_room(size + headroom):
            return None
        self._ledger.note_peak(Kind.ACTIVATIONS, size)
        with unobserved():
            copy: UntypedStorage = storage.clone()
        self._ledger.enter(copy, Kind.ACTIVATIONS).pin = "copies of tensors that may be overwritten"
        return copy

    def take_evidence(self, witness: Witness, entry: Entry, tensor: Tensor, bytes_made: int) -> None:
        """Start a witness for bytes that a call is about to read, and that may have aliases out of sight."""
        storage = tensor.untyped_storage()
        witness.follow(tensor, None)
        if entry.is_shared or self._tape.verifies:
            witness.take_checksum(storage)
        elif entry.kind is not Kind.ACTIVATIONS or entry.block != self._ledger.block:
            # Checksums of all weights would slow every step, so a weight has one only if it has an alias.
            is_likely = entry.has_aliases or entry.kind is not Kind.WEIGHTS
            if is_likely and storage.nbytes() <= max(_ALWAYS_CHECKED, _CHECKED_PER_BYTE_MADE * bytes_made):
                witness.take_checksum(storage)
            else:
                witness.take_samples(storage)

    def before_writes(self, storages: list[UntypedStorage], headroom: int) -> None:
        """Copy on write, where a dropped value needs the old bytes or a copy keeps larger ones droppable."""
        for reader in self.readers:
            for storage in storages:
                reader.before_write(storage, headroom)
        entries = [self._ledger.enter(storage, Kind.INPUTS) for storage in storages]
        self.has_written_weights |= any(entry.is_parameter for entry in entries)
        # Severing one leaf can make a leaf of another storage that the same call writes.
        while anchored := [entry for entry in entries if entry.value and entry.value.anchor()]:
            for entry in anchored:
                self._let_go(entry, headroom)

    def _let_go(self, entry: Entry, headroom: int) -> None:
        value, storage = entry.value, entry()
        assert value is not None and storage is not None
        pinned = self._tape.dependants(value)
        if pinned is None or (pinned > value.size and any(self._tape.claims)):
            self.check(entry, storage, reads_bytes=True)
            if entry.value is not value or self._move_to_copy(value, headroom):
                return
        self.sever_for_lack_of_room(value)
        self._tape.overwrite(entry, storage, None)

    def _move_to_copy(self, value: Value, headroom: int) -> bool:
        if (anchor := value.anchor()) is None:
            return False
        copy = anchor.spare.copy if isinstance(anchor.spare, _Backup) else self.copy(anchor.storage, headroom)
        if copy is None:
            return False
        self._tape.move(anchor, copy)
        anchor.spare = _OldBytes(self, value)
        self._pool.spares[Worth.LATE_BACKWARD].append(anchor.spare)
        return True

    def sever_for_lack_of_room(self, leaf: Value) -> None:
        line = calling_line() if any(self._tape.claims) else None
        problem = (
            f"The limit of {format_size(self._pool.limit)} cannot be met: a tensor of "
            f"{format_size(leaf.size)} was overwritten before backward, and there was no room for the copy "
            "that recomputing needs."
        )
        error = functools.partial(self._pool.explained, problem, self._pool.limit + 1)
        self._tape.sever(leaf, error, pin=line and f"computed from a tensor that was overwritten by {line}")

    def share(self, entry: Entry, storage: UntypedStorage) -> None:
        """Prepare for writes that no mode will see: take a checksum, and a copy of a leaf if it fits."""
        for reader in self.readers:
            reader.before_sharing(storage)
        self.check(entry, storage, reads_bytes=True)
        entry.is_shared = True
        if (value := entry.value) is None:
            return
        if value.node is not None or value.anchor() is not None:
            value.witness.take_checksum(storage)
        # A kernel seldom writes a weight, and a copy of each one that it reads would cost too much.
        is_wanted = (anchor := value.anchor()) is not None and anchor.spare is None and not entry.is_parameter
        if is_wanted and anchor is not None and (copy := self.copy(storage)) is not None:
            anchor.spare = _Backup(self, entry, copy)
            self._pool.spares[Worth.LATE_READ].append(anchor.spare)

    def before_rebinding(self, entry: Entry, storage: UntypedStorage) -> None:
        """A tensor is about to leave this storage, and its version counter will count writes to another."""
        for reader in self.readers:
            reader.before_sharing(storage)
        self.check(entry, storage, reads_bytes=False)
        if entry.value is not None:
            entry.value.witness.stop_following()

    def unshare(self, entry: Entry) -> None:
        """The code that was given the bytes has returned."""
        self.discard_backup(entry)
        entry.is_shared = False
        if (value := entry.value) is not None and value.node is not None and not self._tape.verifies:
            value.witness.checksum = None

    def discard_backup(self, entry: Entry) -> None:
        """Compare the bytes, and drop their backup unless that shows it to be needed."""
        if (storage := entry()) is not None:
            self.check(entry, storage, reads_bytes=True)
        if entry.value and (anchor := entry.value.anchor()) and isinstance(anchor.spare, _Backup):
            anchor.spare = None

    def check(self, entry: Entry, storage: UntypedStorage, reads_bytes: bool) -> None:
        """Give the storage a new value if its bytes have changed unseen."""
        if (value := entry.value) is None:
            return
        if value.node is not None:
            self._tape.trusted_storage(value)
        elif (anchor := value.anchor()) is None:
            value.witness = Witness()  # nothing was recorded from the bytes, so any change is harmless
        elif not (value.witness.is_intact(storage, reads_bytes) or self._falls_back_on_backup(anchor)):
            self._tape.sever(value, self._changed(anchor), pin="computed from a tensor that then changed")
            self._tape.overwrite(entry, storage, None)

    def _falls_back_on_backup(self, anchor: Anchor) -> bool:
        return isinstance(anchor.spare, _Backup) and self._move_to_copy(anchor.value, 0)

    def require_intact(self, anchor: Anchor, backward_id: int) -> None:
        """Raise unless a replay can read the leaf. Unshared bytes are read once in each call of backward."""
        entry, witness = self._ledger.enter(anchor.storage, Kind.INPUTS), anchor.value.witness
        is_verified = 0 <= anchor.verified_in == backward_id and anchor.storage.nbytes() > 0
        if witness.is_intact(anchor.storage, not is_verified or entry.is_shared or self._tape.verifies):
            entry.value = entry.value or anchor.value  # a released leaf has come back
            anchor.verified_in = backward_id if entry.value is anchor.value else -1
        elif not self._falls_back_on_backup(anchor):
            raise self._changed(anchor)()

    def _changed(self, anchor: Anchor) -> Callable[[], Lost]:
        is_weight = self._ledger.enter(anchor.storage, Kind.INPUTS).kind is Kind.WEIGHTS
        reader = next((node.operator.name for node in anchor.value.users), "forward")
        cause = (
            f"{'a weight or buffer' if is_weight else 'an input'} of {format_size(anchor.value.size)} that "
            f"{reader} read has been freed or overwritten out of snugfit's sight: between blocks, by another "
            "thread, or through NumPy, DLPack or a pointer. Call backward before the change, make the change "
            "with an operator inside the block, or give the model a clone"
        )
        return functools.partial(Lost, cause)

    def before_release(self, entry: Entry, storage: UntypedStorage) -> None:
        """The bytes are about to be freed, and may come back as they were: FSDP gathers them for backward.

        A value that only autograd holds is not needed before then, so it may still be dropped.
        """
        for reader in self.readers:
            reader.before_release(storage)
        if (value := entry.value) is not None and value.node is not None:
            self._tape.distrust(value)
        elif value is not None:
            self._tape.keep_visible_dependants(value)
            if (anchor := value.anchor()) is not None:
                anchor.verified_in = -1
                value.witness.take_checksum(storage)
        entry.value = None

    def _anchors(self) -> list[Anchor]:
        return [*self._tape.weight_anchors, *self._tape.other_anchors]

    def after_block_begins(self) -> None:
        for entry in list(self._ledger.entries.values()):
            if entry.kind is Kind.WEIGHTS and (storage := entry()) is not None:
                entry.has_aliases = internals.tensors_on(storage) > 1
        for anchor in self._anchors():
            # Otherwise the leaf was released, and is yet to come back.
            if (entry := self._ledger.enter(anchor.storage, Kind.INPUTS)).value is anchor.value:
                self.check(entry, anchor.storage, reads_bytes=True)

    def cut_tape(self) -> None:
        """Keep only the part of the tape that autograd still needs."""
        self._ledger.collect()
        claims = list(self._tape.claims)
        if sum(claim.value.size for claim in claims) <= self._pool.limit * _SMALL_GRAPH:
            for claim in claims:
                if self._tape.trusted_storage(claim.value) is not None:
                    self._tape.make_leaf(claim.value)
        for entry in list(self._ledger.entries.values()):
            value, storage = entry.value, entry()
            if value is not None and storage is not None and internals.tensors_on(storage):
                # The user can write it, and between blocks nothing watches.
                self._tape.distrust(value, "held by your code when an earlier block ended")
        del claims
        for entry in list(self._ledger.entries.values()):
            if entry.value is not None and not (entry.value.anchor() or entry.value.claim()):
                self._tape.distrust(entry.value)
                entry.value = None

    def before_block_ends(self) -> None:
        """No write is seen between blocks, so copy the small inputs of a graph, and checksum the rest."""
        for reader in self.readers:
            reader.before_block_ends()
        self.cut_tape()
        for anchor in self._anchors():
            entry = self._ledger.enter(anchor.storage, Kind.INPUTS)
            if entry.value is not anchor.value or not internals.tensors_on(anchor.storage):
                continue
            self.check(entry, anchor.storage, reads_bytes=True)
            is_small = not entry.is_parameter and entry.size <= self._pool.limit * _SMALL_INPUT
            if entry.value is anchor.value and not (is_small and self._move_to_copy(anchor.value, 0)):
                anchor.value.witness.take_checksum(anchor.storage)

    def forget_inputs(self) -> None:
        """Tensors from outside count from their first read in a block, not for ever."""
        for entry in list(self._ledger.entries.values()):
            value = entry.value
            if entry.kind is Kind.INPUTS and not (value and (value.anchor() or value.claim())):
                self._ledger.forget(entry)
