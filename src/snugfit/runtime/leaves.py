"""Protects the bytes that replays start from: inputs, weights and whatever cannot be replayed."""

from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from snugfit.runtime import internals
from snugfit.runtime.ledger import Entry, Kind
from snugfit.runtime.pool import Pool, Worth
from snugfit.runtime.tape import Anchor, Value
from snugfit.runtime.tensors import fingerprint, fingerprint_workspace, unobserved
from snugfit.runtime.weak import WeakList

# Shares of the limit: an input up to this size is copied when it may be written unseen, and
# saved tensors up to this total are simply kept when a block ends.
_SMALL_INPUT = 1 / 16
_SMALL_GRAPH = 1 / 64


class Reader(Protocol):
    """Something that will want today's contents of some storages later."""

    def before_write(self, storage: UntypedStorage, headroom: int) -> None: ...

    def before_block_ends(self) -> None: ...


class _OldBytes:
    """A copy made on write. It lives as long as the anchor that it serves."""

    def __init__(self, pool: Pool, value: Value) -> None:
        self._pool = pool
        self._value = value

    def give_up(self, needed_soon: Collection[Value]) -> None:
        if self._value not in needed_soon:
            self._pool.tape.sever(self._value)


class Leaves:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._tape = pool.tape
        self._ledger = pool.ledger
        self.readers: WeakList[Reader] = WeakList()

    def copy(self, storage: UntypedStorage, headroom: int = 0) -> UntypedStorage | None:
        """A private copy, if one fits with `headroom` bytes to spare."""
        size = self._ledger.size_of(storage)
        if not self._pool.try_to_make_room(size + headroom):
            return None
        self._ledger.note_peak(Kind.ACTIVATIONS, size)
        with unobserved():
            copy: UntypedStorage = storage.clone()
        self._ledger.enter(copy, Kind.ACTIVATIONS)
        return copy

    def fingerprint(self, storage: UntypedStorage, needed_soon: Collection[Value] = ()) -> Tensor:
        workspace = fingerprint_workspace(storage)
        self._pool.make_room(workspace, "a checksum", needed_soon)
        self._ledger.note_peak(workspace=workspace)
        checksum = fingerprint(storage)
        self._ledger.enter(checksum.untyped_storage(), Kind.WORKSPACE)
        return checksum

    def matches(self, storage: UntypedStorage, expected: Tensor, needed_soon: Collection[Value] = ()) -> bool:
        found = self.fingerprint(storage, needed_soon)
        with unobserved():
            return torch.equal(found, expected)

    def before_writes(self, storages: list[UntypedStorage], headroom: int) -> None:
        """Copy on write, but only where a dropped value depends on the old bytes."""
        for reader in self.readers:
            for storage in storages:
                reader.before_write(storage, headroom)
        entries = [self._ledger.enter(storage, Kind.INPUTS) for storage in storages]
        # Severing one leaf can make a leaf of another storage that the same call writes.
        while anchored := [entry for entry in entries if entry.value and entry.value.anchor()]:
            for entry in anchored:
                self._let_go(entry, headroom)

    def _let_go(self, entry: Entry, headroom: int) -> None:
        value, storage = entry.value, entry()
        assert value is not None and storage is not None
        if self._tape.dependants(value) is not None or not self._move_to_copy(value, headroom):
            self._tape.sever(value)
            self._tape.overwrite(entry, storage, None)

    def _move_to_copy(self, value: Value, headroom: int) -> bool:
        anchor = value.anchor()
        if anchor is None or (copy := self.copy(anchor.storage, headroom)) is None:
            return False
        self._tape.move(anchor, copy)
        anchor.spare = _OldBytes(self._pool, value)
        self._pool.spares[Worth.LATE_BACKWARD].append(anchor.spare)
        return True

    def expose(self, anchor: Anchor) -> None:
        """Prepare for writes that no mode will see: copy a small input, and fingerprint anything else."""
        if anchor.fingerprint is not None or not internals.tensors_on(anchor.storage):
            return
        entry = self._ledger.enter(anchor.storage, Kind.INPUTS)
        is_small = not entry.is_parameter and entry.size <= self._pool.limit * _SMALL_INPUT
        if not (is_small and self._move_to_copy(anchor.value, 0)):
            anchor.fingerprint = self.fingerprint(anchor.storage)

    def is_intact(self, anchor: Anchor, needed_soon: Collection[Value] = ()) -> bool:
        return anchor.fingerprint is None or self.matches(anchor.storage, anchor.fingerprint, needed_soon)

    def before_release(self, entry: Entry, storage: UntypedStorage) -> None:
        """The bytes are about to be freed, and may come back as they were: FSDP gathers them for backward.

        What autograd alone holds is needed only then, so it may still be dropped. A replay checks the bytes.
        """
        for reader in self.readers:
            reader.before_write(storage, 0)
        if (value := entry.value) is not None and value.node is not None:
            self._tape.distrust(value)
        elif value is not None:
            self._tape.keep_visible_dependants(value)
            if (anchor := value.anchor()) is not None:
                anchor.verified_in = -1
                if anchor.fingerprint is None:
                    anchor.fingerprint = self.fingerprint(storage)
        entry.value = None

    def watch_again(self, anchor: Anchor) -> bool:
        """For an intact leaf: whether the next write to its storage will be noticed."""
        entry = self._ledger.enter(anchor.storage, Kind.INPUTS)
        entry.value = entry.value or anchor.value
        return entry.value is anchor.value

    def _anchors(self) -> list[Anchor]:
        return [*self._tape.weight_anchors, *self._tape.other_anchors]

    def after_block_begins(self) -> None:
        for anchor in self._anchors():
            if self._ledger.enter(anchor.storage, Kind.INPUTS).value is not anchor.value:
                continue  # released, and yet to come back
            if not self.is_intact(anchor):
                self._tape.sever(anchor.value)
                self._tape.overwrite(self._ledger.enter(anchor.storage, Kind.INPUTS), anchor.storage, None)
            elif anchor.storage.resizable():
                anchor.fingerprint = None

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
                self._tape.distrust(value)  # the user can write it, and between blocks nothing watches
        del claims
        for entry in list(self._ledger.entries.values()):
            if entry.value is not None and not (entry.value.anchor() or entry.value.claim()):
                self._tape.distrust(entry.value)
                entry.value = None

    def before_block_ends(self) -> None:
        for reader in self.readers:
            reader.before_block_ends()
        self.cut_tape()
        for anchor in self._anchors():
            self.expose(anchor)

    def forget_inputs(self) -> None:
        """Tensors from outside count from their first read in a block, not for ever."""
        for entry in list(self._ledger.entries.values()):
            value = entry.value
            if entry.kind is Kind.INPUTS and not (value and (value.anchor() or value.claim())):
                self._ledger.forget(entry)
