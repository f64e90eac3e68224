"""Writes down an ordinary step's forward, until something happens that a script cannot follow."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from snugfit.runtime.fast_lane.script import (
    Arguments,
    Call,
    Input,
    Nesting,
    Outside,
    Result,
    Save,
    View,
    Viewed,
    Write,
)
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.pytorch import devices, internals
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import PLAIN_TYPES, Geometry, is_dense, tensors_in
from snugfit.runtime.pytorch.weak import nothing
from snugfit.runtime.sizing.footprint import Footprint
from snugfit.runtime.tape.records import Entry, Handle, Kind, Node, Value

_NOTICED_VIEWS = ("lift_fresh", "detach")
_READ_LIBRARY_SWITCHES = ("conv", "rnn", "attention")  # as products do


def _has_no_dropout(operator: Operator, args: Args, kwargs: Kwargs) -> bool:
    return "dropout_p" in operator.positions and not operator.argument("dropout_p", args, kwargs)


class ForwardRecording:
    """The calls and saves of one forward. After `stop` it takes no more, and `stopped_by` says why."""

    def __init__(self, pool: Pool, own_pack_hook: Callable[..., Any]) -> None:
        self._pool, self._ledger, self._tape = pool, pool.ledger, pool.tape
        self._own_pack_hook = own_pack_hook
        self.first_node = internals.next_node_number()
        self.start, self.start_cost = pool.tape.length, pool.tape.cost
        self.lines: list[View | Call] = []
        self.calls: list[Call] = []
        self.saves: list[Save] = []
        self.handles: list[weakref.ref[Handle]] = []  # for each save
        self.entries: list[Entry] = []  # by slot
        self.made_slots: dict[int, int] = {}  # the size of each
        self.current: list[int] = []  # each slot's latest value
        self.slot_of_value: list[int] = []
        self.replayable: dict[int, Callable[[], Value | None]] = {}  # the tape's value for each that is
        self.unwritten_values: set[int] = set()
        self.first_reads: dict[int, Input] = {}  # of each value that a replayable call reads
        self.trained: dict[int, Tensor] = {}
        self.stopped_by: str | None = None
        self._slots: dict[int, int] = {}  # by the identity of an entry
        self._equal: dict[Any, Any] = {}
        self._nodes_at_save: list[int] = []
        self._running: tuple[Call, list[tuple[Entry, int]], list[int]] | None = None

    def _shared(self, item: Any) -> Any:
        """The first equal item. Layers repeat, so checks then read what is in the processor's cache."""
        return self._equal.setdefault((type(item), *item), item)

    def slot_of(self, storage: UntypedStorage) -> int | None:
        return self._slots.get(id(self._ledger.find(storage)))

    def stop(self, reason: str) -> None:
        """End the script after its last whole call, with the tensors that this call's node saves."""
        if self.stopped_by is not None:
            return
        self.stopped_by, self._running = reason, None
        while self.lines and type(self.lines[-1]) is View:
            self.lines.pop()
        last = self.calls[-1].nodes_before if self.calls else -1
        while self.saves and self._nodes_at_save[len(self.saves) - 1] > last:
            del self.saves[-1], self.handles[-1]

    def note_view(self, operator: Operator, args: Args) -> None:
        if self.stopped_by is not None:
            return
        if isinstance(args[0], Tensor) and not (type(args[0]) in PLAIN_TYPES and is_dense(args[0])):
            self.stop("a tensor is sparse, nested or of a subclass")
            return
        noticed_by = operator if operator.name in _NOTICED_VIEWS else None
        line, tensor = View(operator.func, operator.kernel, type(args[0]), noticed_by), args[0]
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            line.viewed = Viewed(tensor.shape, tensor.stride(), tensor.is_leaf)
            line.accepted = self._equal.setdefault(line.viewed, {line.viewed})
        self.lines.append(line)

    def note_save(self, tensor: Tensor, handle: Handle) -> None:
        nodes = internals.next_node_number() - self.first_node
        if self.stopped_by is not None:
            return
        if not (type(tensor) in PLAIN_TYPES and is_dense(tensor)):
            self.stop("a tensor is sparse, nested or of a subclass")
            return
        slot, saved_value = self.slot_of(tensor.untyped_storage()), handle.saved_value
        save = Save(
            type(tensor),
            slot if slot in self.made_slots else None,
            is_input=handle.tensor is tensor or handle.input is not nothing,
            position=handle.position - self.start,
            cost_so_far=handle.cost_so_far - self.start_cost,
            module=None if saved_value is None else saved_value.module,
        )
        self.saves.append(save)
        self.handles.append(weakref.ref(handle))
        self._nodes_at_save.append(nodes)

    def _obstacle(self, operator: Operator, inputs: list[Tensor], footprint: Footprint) -> str | None:
        stream = self._pool.block.stream
        if "::" in operator.name or (operator.writes and not operator.is_replayable):
            return f"forward calls {operator.name}"
        if not footprint.is_dense or any(type(tensor) not in PLAIN_TYPES for tensor in inputs):
            return "a tensor is sparse, nested or of a subclass"
        if footprint.has_lazy_signs:
            return "a tensor is complex"
        if torch.is_inference_mode_enabled() or any(tensor.is_inference() for tensor in inputs):
            return "forward uses inference mode"
        if internals.top_pack_hook() != self._own_pack_hook:
            return "other code packs saved tensors, as a checkpoint does"
        if stream is not None and devices.current_stream(self._ledger.device) != stream:
            return "forward uses another stream"
        for tensor in inputs:
            slot = self.slot_of(tensor.untyped_storage())
            if slot not in self.made_slots and not internals.base_of(tensor).is_leaf:
                return "forward continues an earlier graph"
            if self._ledger.enter_read(tensor).is_shared:
                return "a tensor was handed to NumPy or a custom kernel"
        return None

    def before_call(
        self,
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        inputs: list[Tensor],
        footprint: Footprint,
        node: Node | None,
        sources: list[UntypedStorage] | None,
    ) -> None:
        if operator.name.startswith("profiler::"):
            self.note_view(operator, args)
            return
        if self.stopped_by is not None:
            return
        sources = sources if node is not None else None
        written = operator.written(args, kwargs) if operator.changes_arguments else []
        replayed = tensors_in(operator.for_replay(args, kwargs)) if node is not None else []
        obstacle = self._obstacle(operator, inputs, footprint) or self._write_obstacle(written, replayed)
        if obstacle is not None:
            self.stop(obstacle)
            return
        nesting = Nesting.of(args, kwargs)
        items = list(args) if nesting is None else nesting.flatten(args, kwargs)
        places = [place for place, item in enumerate(items) if isinstance(item, Tensor)]
        if len(places) != len(inputs):
            self.stop(f"forward calls {operator.name}")
            return
        given = [
            self._input(place, tensor, any(tensor is each for each in replayed), sources and sources[index])
            for index, (place, tensor) in enumerate(zip(places, inputs, strict=True))
        ]
        rest = [None if isinstance(item, Tensor) else item for item in items]
        geometries = [each.geometry for each in given]
        reads_all = operator.uses_blas or any(word in operator.name for word in _READ_LIBRARY_SWITCHES)
        read_switches = internals.read_all_switches if reads_all else internals.read_common_switches
        entries = {id(entry): entry for entry in map(self._ledger.enter_read, written)}.values()
        call = Call(
            operator.func,
            operator,
            footprint,
            nesting,
            types=self._shared(list(map(type, items))),
            arguments=self._equal.setdefault(
                (footprint, repr(rest), *geometries), Arguments(rest, geometries, footprint)
            ),
            has_zero=any(type(item) is float and item == 0 for item in rest),
            is_random=operator.is_random and not _has_no_dropout(operator, args, kwargs),
            inputs=given,
            read_switches=read_switches,
            switches=self._shared(read_switches()),
            nodes_before=internals.next_node_number() - self.first_node,
            saves_before=len(self.saves),
            position=self._tape.length - self.start,
            node_switches=None if node is None else self._shared(node.switches),
            copied_bytes=sum(each.outside.copied_bytes for each in given if each.outside),
            writes_outside=any(self._slots[id(entry)] not in self.made_slots for entry in entries),
        )
        by_value = {entry.value: self._slots[id(entry)] for entry in entries}
        overwritten = [by_value[value] for value in node.overwritten] if node is not None else []
        self._running = call, [(entry, entry.size) for entry in entries], overwritten

    def _write_obstacle(self, written: list[Tensor], replayed: list[Tensor]) -> str | None:
        """A replay needs every value that it reads to be replayable, or never to be overwritten."""
        for tensor in replayed:
            entry = self._ledger.enter_read(tensor)
            slot = self._slots.get(id(entry))
            made = None if slot is None else self.replayable.get(self.current[slot])
            if made is not None and made() is not entry.value:
                return "a tensor is written out of snugfit's sight"
        for storage in (tensor.untyped_storage() for tensor in written):
            value = None if (slot := self.slot_of(storage)) is None else self.current[slot]
            is_read = value in self.first_reads or any(each.untyped_storage() is storage for each in replayed)
            if is_read and value not in self.replayable:
                return "forward overwrites a buffer or an input that it has read"
        return None

    def _new_value(self, slot: int) -> int:
        self.current[slot] = len(self.slot_of_value)
        self.slot_of_value.append(slot)
        return self.current[slot]

    def _new_slot(self, entry: Entry) -> int:
        slot = self._slots[id(entry)] = len(self.entries)
        self.entries.append(entry)
        self.current.append(-1)
        self._new_value(slot)
        return slot

    def _input(self, place: int, tensor: Tensor, is_replayed: bool, source: Any) -> Input:
        """`source` is the storage that a replay reads for the tensor, if the call can be replayed."""
        entry, storage = self._ledger.enter_read(tensor), tensor.untyped_storage()
        is_first_read = id(entry) not in self._slots
        slot = self._new_slot(entry) if is_first_read else self._slots[id(entry)]
        value, outside = self.current[slot], None
        if slot not in self.made_slots:
            base, copied = internals.base_of(tensor), 0
            if is_replayed and source is not storage:
                copied, value = storage.nbytes(), len(self.slot_of_value)
                self.slot_of_value.append(-1)
            if tensor.requires_grad:
                self.trained[id(base)] = base
            is_shareable = not (entry.is_parameter or storage.resizable())
            trained_numel = base.numel() * tensor.requires_grad
            outside = self._shared(Outside(is_first_read, tensor.device, is_shareable, trained_numel, copied))
        version, geometry = internals.version(tensor), self._shared(Geometry.of(tensor))
        given = Input(
            place, slot, value, geometry, tensor.requires_grad, tensor.is_leaf, version, outside, is_replayed
        )
        if is_replayed:
            self.first_reads.setdefault(value, given)
        return given

    def after_call(self, outputs: list[Tensor], node: Node | None) -> None:
        if self._running is None:
            return
        (call, written, overwritten), self._running = self._running, None
        is_plain = all(type(tensor) in PLAIN_TYPES and is_dense(tensor) for tensor in outputs)
        if not is_plain or any(entry.size != size for entry, size in written):
            self.stop(f"forward calls {call.operator.name}")
            return
        for index, tensor in enumerate(outputs):
            entry = self._ledger.enter(tensor.untyped_storage(), Kind.ACTIVATIONS)
            if id(entry) not in self._slots:
                slot = self._new_slot(entry)
                self.made_slots[slot] = entry.size
                call.results.append(Result(index, self.current[slot], entry.size))
                self._note_value(slot, node is not None)
        others = (slot for entry, _ in written if (slot := self._slots[id(entry)]) not in overwritten)
        for slot in (*overwritten, *others):
            call.writes.append(Write(slot, self.current[slot], self._new_value(slot), slot in overwritten))
            self._note_value(slot, slot in overwritten)
        call.returned = len(outputs)
        self.lines.append(call)
        self.calls.append(call)

    def _note_value(self, slot: int, is_replayable: bool) -> None:
        if is_replayable and (value := self.entries[slot].value) is not None:
            self.replayable[self.current[slot]] = weakref.ref(value)
            if value.witness.unwritten > 0:
                self.unwritten_values.add(self.current[slot])
