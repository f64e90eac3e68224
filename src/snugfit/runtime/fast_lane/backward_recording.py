"""Writes down what an ordinary backward reads, replays and allocates once it reaches the script's nodes."""

import threading
import weakref

import torch
from torch import Tensor

from snugfit.runtime.capture import autograd_quirks
from snugfit.runtime.fast_lane.forward_recording import ForwardRecording
from snugfit.runtime.fast_lane.graph import place_of
from snugfit.runtime.fast_lane.script import Memory, NodePlace, Read, Replay, Stretch
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.operators import Args, Operator
from snugfit.runtime.pytorch.tensors import is_dense, size_in_bytes
from snugfit.runtime.sizing.footprint import Footprint
from snugfit.runtime.tape.ledger import Ledger
from snugfit.runtime.tape.records import Entry, Handle, Kind, Node

# A stretch ends at the first read after this many bytes were requested, or after this many reads.
_BYTES_IN_STRETCH, _READS_IN_STRETCH = 2**20, 64
_ACCUMULATE_GRAD = "torch::autograd::AccumulateGrad"  # it adds to a `.grad` in place, with a mode or without
# A sparse embedding's gradient has a row for each index, so shapes decide the sizes of these calls.
_TABLE_NODES = ("EmbeddingBackward0", _ACCUMULATE_GRAD)
_FOR_SPARSE_TABLES = ("_sparse_coo_tensor_with_dims_and_tensors", "clone", "sparse_dim", "dense_dim", "_nnz")


def memory_beside(ledger: Ledger, made: list[Entry]) -> Memory:
    ledger.collect()
    gradients = ledger.by_kind[Kind.GRADIENTS]
    own = sum(entry.size for entry in made if entry() is not None)
    return Memory(gradients, ledger.total - gradients - own)


class BackwardRecording:
    """The pool's `Observer` for that part of backward. `obstacle` says why no script can be made of it."""

    def __init__(self, pool: Pool, forward: ForwardRecording) -> None:
        self._pool, self._ledger, self._forward = pool, pool.ledger, forward
        made = [forward.entries[slot] for slot in forward.made_slots]
        self.memory = memory_beside(pool.ledger, made)
        self._earlier_entries = {id(entry): entry for entry in pool.ledger.entries.values()}
        # A scripted backward frees nothing but gradients and what the script made, so the peak goes on
        # counting any other entry that this one frees.
        others = {key: each for key, each in self._earlier_entries.items() if each.kind is not Kind.GRADIENTS}
        for entry in made:
            others.pop(id(entry), None)
        self._others, self._freed_bytes = others, 0
        handles = (ref() for ref in forward.handles)
        self._saves = {id(handle): place for place, handle in enumerate(handles) if handle is not None}
        self.live_saves = set(self._saves.values())
        self._calls = {call.position: place for place, call in enumerate(forward.calls) if call.node_switches}
        self.peak = list(pool.ledger.by_kind)
        self.first_stretch = self._stretch = Stretch(pool.ledger.total, self.peak)
        self._reads_in_stretch = 0
        self.reads: list[Read] = []
        self._recent_reads: list[tuple[Read, weakref.ref[Handle]]] = []  # of handles that may be alive
        self._replays: list[Replay] = []
        self._thread = threading.get_ident()
        self.operators: dict[Footprint, Operator] = {}  # of backward's calls
        self.nodes_that_sum_in_place: set[NodePlace] = set()  # where there is no room for a third tensor
        self.nodes_that_sum_anew: set[NodePlace] = set()  # where even the general path made a new tensor
        self.work_before = pool.work
        self.obstacle: str | None = None

    def _refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def _is_shared_without_mode(self, total: Tensor, node: str | None) -> bool:
        """Whether autograd's engine would add to this gradient in a new tensor, where the mode adds in place.

        The engine needs the only reference to the storage. A view's base is a second one, and so is the
        Python object that a storage has had since the ledger counted it, before the script's first node.
        """
        if not is_dense(total) or node == _ACCUMULATE_GRAD:
            return False
        entry = self._ledger.find(total.untyped_storage())
        return internals.base_of(total) is not total or id(entry) in self._earlier_entries

    def note_call(self, operator: Operator, args: Args, footprint: Footprint) -> None:
        self.operators[footprint] = operator
        node = internals.running_node_name()
        if operator.func is torch.ops.aten.add.Tensor:
            self.nodes_that_sum_anew.add(place_of(internals.running_node(), self._forward.first_node))
        elif operator.func is torch.ops.aten.add_.Tensor and self._is_shared_without_mode(args[0], node):
            size = footprint.total + size_in_bytes(args[0])
            if self._pool.free_bytes - self._freed_bytes >= size + self._pool.margin // 2:
                self.on_request(size)
            else:
                self.nodes_that_sum_in_place.add(place_of(internals.running_node(), self._forward.first_node))
        if node in autograd_quirks.NODES_LARGER_WITHOUT_MODE:
            self._refuse(f"{node} takes more memory without a dispatch mode")
        elif "::" in operator.name:
            self._refuse(f"backward calls {operator.name}")
        elif not footprint.is_dense or "sparse" in operator.name:
            if operator.name not in _FOR_SPARSE_TABLES or node not in _TABLE_NODES:
                self._refuse(f"backward calls {operator.name} on a sparse tensor")
        elif not footprint.is_cached:
            self._refuse(f"backward calls {operator.name}, whose memory depends on the data")
        elif threading.get_ident() != self._thread:
            self._refuse("backward runs on several devices")

    def on_request(self, size: int) -> None:
        ledger, stretch = self._ledger, self._stretch
        stretch.requested += 0 if ledger.timeline.is_replaying else size
        if ledger.total + self._freed_bytes + size > sum(stretch.highest):
            stretch.highest = list(ledger.by_kind)
            stretch.highest[Kind.ACTIVATIONS] += self._freed_bytes
            stretch.highest[Kind.WORKSPACE] += size
            self.peak = max(self.peak, stretch.highest, key=sum)

    def on_free(self, entry: Entry) -> None:
        if self._others.pop(id(entry), None) is not None:
            self._freed_bytes += entry.size
        # The pool may drop a value that the running node has read, long before autograd lets go of it.
        for read, handle in self._recent_reads:
            slot = read.save.slot
            read.frees |= handle() is not None and slot is not None and self._forward.entries[slot] is entry

    def on_replay(self, node: Node) -> None:
        if (call := self._calls.get(node.position - self._forward.start)) is None:
            self._refuse("backward recomputes a tensor from outside the step")
        else:
            self._replays.append(Replay(call, self._ledger.total, set()))

    def on_restored(self, node: Node, result: int, entry: Entry) -> None:
        if self.obstacle is not None:
            return
        replay = self._replays[-1]
        call, returned = self._forward.calls[replay.call], len(node.results) - len(node.overwritten)
        if result >= returned:
            replay.keeps.add(call.writes[result - returned].new)
        else:
            replay.keeps.update(each.value for each in call.results if each.place == result)

    def before_read(self) -> None:
        if self._replays:
            self._refuse("backward recomputes a tensor that autograd did not ask for")
        self._reads_in_stretch += 1

    def after_read(self, handle: Handle) -> None:
        forward, place = self._forward, self._saves.get(id(handle))
        if place is None or forward.handles[place]() is not handle:
            if handle.saved_value is not None:
                self._refuse("backward reads a tensor from outside the step")
            return
        save, stretch = forward.saves[place], None
        if self._stretch.requested >= _BYTES_IN_STRETCH or self._reads_in_stretch >= _READS_IN_STRETCH:
            stretch = self._stretch = Stretch(self._ledger.total, list(self._ledger.by_kind))
            self._reads_in_stretch = 0
        value = None if save.slot is None else forward.current[save.slot]
        self.reads.append(Read(save, value, self._replays, stretch))
        self._replays = []
        self._recent_reads = [each for each in self._recent_reads if each[1]() is not None]
        self._recent_reads.append((self.reads[-1], forward.handles[place]))
