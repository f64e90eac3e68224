"""Restores a dropped value by running part of the tape again."""

import functools
import time
import weakref
from collections import Counter
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from snugfit.runtime.errors import RecomputeError
from snugfit.runtime.memory import rng
from snugfit.runtime.memory.kernels import KernelRunner
from snugfit.runtime.memory.overwrites import OverwriteGuard
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.memory.protocols import Staging
from snugfit.runtime.memory.replay_limit import ReplayLimiter
from snugfit.runtime.pytorch import checksums, internals
from snugfit.runtime.pytorch.operators import Operator
from snugfit.runtime.pytorch.tensors import tensors_in
from snugfit.runtime.pytorch.weak import nothing
from snugfit.runtime.tape.records import Entry, Kind, Node, Value
from snugfit.runtime.tape.witness import Witness


class Replayer:
    """Recomputes dropped values from the nearest resident ones, to the same bits as their first run.

    It walks back from the wanted values to collect the nodes to run, checks the leaves that they read, and
    runs them in tape order. An intermediate is freed after its last use, unless autograd saved it too. Making
    room for one node may drop the input of a later one. The walk is then repeated, as often as
    `ReplayLimiter` allows.
    """

    def __init__(self, pool: Pool, overwrites: OverwriteGuard, kernels: KernelRunner) -> None:
        self._pool = pool
        self._tape = pool.tape
        self._ledger = pool.ledger
        self._overwrites = overwrites
        self._kernels = kernels
        self._backward_id = -1
        self._limiter = ReplayLimiter(pool)

    def restore(self, values: list[Value]) -> list[UntypedStorage]:
        """The storages of these values, which are results of one node. Absent ones are replayed."""
        if (current := internals.backward_id()) != self._backward_id or current < 0:
            self._backward_id, self._limiter = current, ReplayLimiter(self._pool)
        started, work = time.perf_counter(), self._pool.work
        # Replay on the block's stream: backward may be on another, with which nothing synchronizes.
        stream = self._pool.block.stream or nullcontext()
        self._ledger.timeline.is_replaying = True
        try:
            # Most nodes were recorded with gradients enabled, so few need that switch changed again.
            with stream, self._pool.backend.unobserved(), torch.enable_grad():
                storages = self._restore(values)
            self._pool.verification.after_replays()
            return storages
        finally:
            self._ledger.timeline.is_replaying = False
            # An accelerator's kernels run after the host has queued them, so their cost is by formula.
            is_host = self._ledger.device.type == "cpu"
            self._pool.block.replay_seconds += (
                time.perf_counter() - started if is_host else self._pool.work - work
            )

    def _restore(self, targets: list[Value]) -> list[UntypedStorage]:
        schedule: list[Node] = []
        uses: Counter[Value] = Counter()
        intermediates: dict[Value, UntypedStorage] = {}
        self._limiter.note_restore()
        while True:
            found = [kept for value in targets if (kept := value.storage()) is not None]
            if len(found) == len(targets):
                return found
            # Making room may have dropped something that the schedule counted on.
            if not schedule or any(value.storage() is None for value in schedule[-1].inputs):
                schedule, uses = self._plan(targets)
                intermediates = {value: kept for value, kept in intermediates.items() if value in uses}
                self._limiter.note_plan(schedule)
                self._verify(schedule if self._pool.block.staging is None else [])
                continue
            node = schedule.pop()
            self._limiter.note_replay(node)
            self._pool.observer.on_replay(node)
            if (staging := self._pool.block.staging) is None:
                self._run(node, uses, intermediates)
            else:
                self._run_staged(staging, node, uses, intermediates)
            for value in node.inputs:
                uses[value] -= 1
                if not uses[value]:
                    del uses[value]
                    intermediates.pop(value, None)

    def _plan(self, targets: list[Value]) -> tuple[list[Node], Counter[Value]]:
        """The nodes to run, last first, and how often each value is read."""
        nodes: set[Node] = set()
        uses = Counter(targets)
        missing = [value for value in targets if value.storage() is None]
        while missing:
            value = missing.pop()
            if (node := value.node) is None:
                raise (value.error or RecomputeError)()
            if node not in nodes:
                nodes.add(node)
                uses.update(node.inputs)
                missing += [value for value in node.inputs if self._tape.trusted_storage(value) is None]
        return sorted(nodes, key=lambda node: -node.position), uses

    def _verify(self, schedule: list[Node]) -> None:
        for node in schedule:
            for leaf_pin in node.leaf_pins:
                self._overwrites.require_intact(leaf_pin, self._backward_id)

    def _run_staged(
        self, staging: Staging, node: Node, uses: Counter[Value], intermediates: dict[Value, UntypedStorage]
    ) -> None:
        """With offload, leaves are checked only once they are fetched, since the check reads them."""
        inputs = [storage for value in node.inputs if (storage := value.storage()) is not None]
        written = [storage for value in node.overwritten if (storage := value.storage()) is not None]
        with staging.staged(inputs, f"replaying {node.operator.name}", written, node.footprint.total, uses):
            self._verify([node])
            staging.note_results(self._run(node, uses, intermediates))

    def _run(
        self, node: Node, uses: Counter[Value], intermediates: dict[Value, UntypedStorage]
    ) -> list[Tensor]:
        storages: list[Any] = [value.storage() for value in node.inputs]
        # A tensor on each storage keeps the pool from dropping it.
        args, kwargs = node.arguments(storages)
        # An in-place call gets a copy of its input, unless nothing else needs the old bytes.
        to_copy = [
            value
            for value in node.overwritten
            if uses[value] > node.inputs.count(value) or value.node is None or value.saved_value()
        ]
        room = self._kernels.make_room_to_replay(node, sum(value.size for value in to_copy), uses)
        written = {value: storages[node.inputs.index(value)] for value in node.overwritten}
        for value, storage in written.items():
            if value in to_copy:
                written[value] = storage.clone()
            else:
                value.storage = nothing
                self._ledger.enter(storage, Kind.ACTIVATIONS).value = None
        if to_copy:
            args, kwargs = node.arguments(list(map(written.get, node.inputs, storages)))
        call = functools.partial(_as_recorded, node, args, kwargs)
        returned, measurement = self._kernels.run_kernel(
            call, node.operator, node.footprint, room, not node.overwritten, uses
        )
        results = [returned] if type(returned) is Tensor else tensors_in(returned)
        made = [*map(Tensor.untyped_storage, results), *written.values()]
        for index, (result, storage) in enumerate(zip(node.results, made, strict=True)):
            wanted = result()
            if wanted is not None and wanted.node is node and wanted.storage() is None:
                entry = self._adopt(wanted, storage, uses, intermediates)
                self._pool.observer.on_restored(node, index, entry)
        if measurement is not None:
            self._kernels.learn(node.operator, node.footprint, node.footprint.outputs, room, measurement)
        return results

    def _adopt(
        self,
        value: Value,
        storage: UntypedStorage,
        uses: Counter[Value],
        intermediates: dict[Value, UntypedStorage],
    ) -> Entry:
        """Check a replay's result, and make it the value's storage."""
        entry = self._ledger.enter(storage, Kind.ACTIVATIONS)
        if entry.size != value.size:
            raise RuntimeError(f"A replay gave {entry.size} bytes where the first run gave {value.size}.")
        if value.checksum is not None and value.node is not None:
            error = functools.partial(_differs, value.node.operator)
            if not self._pool.verification.later(error)(value.checksum, checksums.of_all(storage)):
                raise error()
        entry.value, value.storage = value, weakref.ref(storage)
        value.witness = Witness()
        if (saved_value := value.saved_value()) is not None:
            saved_value.storage = storage
            self._pool.online.note_resident(saved_value)
        elif value in uses:
            intermediates[value] = storage
        return entry


def _differs(operator: Operator) -> RecomputeError:
    name = operator.name
    if operator.is_custom:
        return RecomputeError(
            f"the operator {name} gave other bytes when it was run again. If it keeps state or is not "
            "deterministic, give it the tag torch.Tag.nondeterministic_bitwise, and it is never replayed"
        )
    return RecomputeError(
        f"verification found that {name} gave other bytes when it was run again. Either it is not "
        "deterministic, or something that it was computed from was written out of snugfit's sight, as by a "
        "C++ extension, or by a registered operator that does not declare what it writes. verify=True looks "
        "for the write, and SNUGFIT_VERIFY=0 turns this check off"
    )


def _as_recorded(node: Node, args: Any, kwargs: Any) -> Any:
    """Call the node's operator with the kernel switches and the random state of its first run."""
    switches = node.operator.read_switches()
    if switches == node.switches and node.random_state is None and not node.footprint.has_lazy_signs:
        return node.operator.kernel(*args, **kwargs)
    changed = [
        (write, present, recorded)
        for (_, write), present, recorded in zip(
            internals.KERNEL_SWITCHES, switches, node.switches, strict=False
        )
        if present != recorded
    ]
    try:
        for write, _, recorded in changed:
            write(recorded)
        if node.random_state is not None:
            return rng.redraw(node.operator, tuple(args), kwargs, node.random_state)
        with internals.honouring_lazy_signs():
            return node.operator.func(*args, **kwargs)
    finally:
        for write, present, _ in changed:
            write(present)
