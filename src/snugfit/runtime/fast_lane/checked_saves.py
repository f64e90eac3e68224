"""Packs the tensors that autograd saves in a checked forward, keeping none that backward replays."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from snugfit.runtime.fast_lane.script import Save
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.tensors import Geometry, unobserved, version_counter_of
from snugfit.runtime.pytorch.weak import nothing
from snugfit.runtime.tape.records import Entry, Handle

with torch.inference_mode(False):
    _NO_COUNTER = torch.empty(0, device="cpu")


def let_go(handle: Handle) -> Tensor:
    """Take a handle's tensor from it, and leave it like the handle of a dropped save."""
    tensor = handle.tensor
    assert tensor is not None
    handle.tensor, handle.version_counter, handle.geometry = None, _NO_COUNTER, Geometry.of(tensor)
    handle.version = internals.counter_of(_NO_COUNTER)
    return tensor


class CheckedSaves:
    """One step's handles. `entries` are its slots, as the checked forward fills them."""

    def __init__(
        self, saves: list[Save], pool: Pool, entries: list[Entry], leave: Callable[[str], object]
    ) -> None:
        self._saves, self._lock, self._entries, self._leave = saves, pool.lock, entries, leave
        self._start, self._start_cost = pool.tape.length, pool.tape.cost
        self.handles: list[weakref.ref[Handle]] = []
        self._on_last: Callable[[], None] = nothing
        self._detached = 0  # how many of the handles `detach` has been through
        self._bases: dict[int, weakref.ref[Tensor]] = {}  # of dropped saves, by their place
        self._aliases: dict[int, Tensor] = {}  # version counters of what was detached, by an entry's identity

    def clear(self) -> None:
        """From here on, `pack` takes nothing."""
        self.handles.clear()
        self._saves, self._bases, self._aliases = [], {}, {}
        self._leave, self._on_last = lambda _: None, nothing  # these referred back to the step's owner

    def once_complete(self, act: Callable[[], None]) -> None:
        """Make the call when the script's last tensor has been saved, which may be now."""
        self._on_last = act
        if len(self.handles) == len(self._saves):
            act()

    def live(self) -> Iterator[tuple[Save, Handle]]:
        pairs = zip(self._saves, self.handles, strict=False)
        return ((save, handle) for save, ref in pairs if (handle := ref()) is not None)

    def holding(self, only_read: bool) -> Counter[int | None]:
        """For each slot, how many live handles have a tensor on it. Each is one that no other code has."""
        self.detach()
        kept = (save for save, _ in self.live() if not save.is_dropped)
        return Counter([save.slot for save in kept if save.is_read or not only_read])

    def pack(self, tensor: Tensor) -> Handle | None:
        """The handle for a tensor that autograd saves, or None if the step has left the script."""
        handles = self.handles
        with self._lock:
            place = len(handles)
            if place == len(self._saves) or type(tensor) is not (save := self._saves[place]).kind:
                self._leave("autograd saves other tensors than in the recorded step")
                return None
            position, cost = self._start + save.position, self._start_cost + save.cost_so_far
            handle = Handle(tensor, position, cost, internals.counter_of(tensor))
            handle.save = save
            if save.is_dropped:
                if not self._is_in_slot(tensor, save.slot):
                    self._leave("autograd saves other tensors than in the recorded step")
                    return None
                handle.tensor, handle.version_counter, handle.geometry = (
                    None,
                    _NO_COUNTER,
                    Geometry.of(tensor),
                )
                handle.input = weakref.ref(tensor) if save.is_input else nothing
                self._bases[place] = weakref.ref(internals.base_of(tensor))
            handles.append(weakref.ref(handle))
            if place + 1 == len(self._saves):
                self._on_last()
            return handle

    def _is_in_slot(self, tensor: Tensor, slot: int | None) -> bool:
        if slot is None or slot >= len(self._entries) or not internals.has_storage(tensor):
            return False
        return self._entries[slot]() is tensor.untyped_storage()

    def note_alias(self, entry: Entry | None, tensor: Tensor) -> None:
        """The tensor is being detached. The alias shares its version counter, and may outlive it."""
        self._aliases[id(entry)] = version_counter_of(tensor)

    def detach(self) -> None:
        """Have each handle hold an alias with no history, so that its tensor can be told from the user's.

        That also breaks the cycle of a saved output. In `pack` it would take four times as long.
        """
        start, self._detached = self._detached, len(self.handles)
        with unobserved(), internals.tracking_versions():
            for save, ref in zip(self._saves[start:], self.handles[start:], strict=False):
                if (save.slot is None and save.is_input) or (handle := ref()) is None:
                    continue
                if (tensor := handle.tensor) is not None:
                    handle.tensor = handle.version_counter = tensor.detach()
                    if save.is_input:
                        handle.input = weakref.ref(tensor)

    def restore_version_counters(self) -> None:
        """Give each dropped save's handle its counter, or a dummy if no tensor is left that shares that."""
        for place, base in self._bases.items():
            if (handle := self.handles[place]()) is None:
                continue
            alias = base()
            if alias is None and (slot := self._saves[place].slot) is not None:
                alias = self._aliases.get(id(self._entries[slot]))
            handle.version_counter = version_counter_of(_NO_COUNTER if alias is None else alias)
            if alias is None:
                handle.version = internals.version(_NO_COUNTER)
