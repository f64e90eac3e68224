"""Restores a dropped value by running part of the tape again."""

import functools
import time
import weakref
from contextlib import nullcontext
from operator import attrgetter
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
from snugfit.runtime.pytorch.tensors import Geometry, tensors_in
from snugfit.runtime.pytorch.weak import nothing
from snugfit.runtime.tape.records import Entry, Kind, Node, Value
from snugfit.runtime.tape.witness import Witness

_ACTIVATIONS, _ANY_STREAM, _position = Kind.ACTIVATIONS, nullcontext(), attrgetter("position")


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
        self._is_host = pool.ledger.device.type == "cpu"
        self._backward_id = -1
        self._limiter = ReplayLimiter(pool)

    def restore(self, values: list[Value]) -> list[UntypedStorage]:
        """The storages of these values, which are results of one node. Absent ones are replayed."""
        pool, timeline = self._pool, self._ledger.timeline
        if (current := internals.backward_id()) != self._backward_id or current < 0:
            self._backward_id, self._limiter = current, ReplayLimiter(pool)
        started, work, had_grad = time.perf_counter(), pool.work, torch.is_grad_enabled()
        try:
            timeline.is_replaying = True
            # Most nodes were recorded with gradients enabled, so few need that switch changed again.
            internals.set_grad_enabled(True)
            # Replay on the block's stream: backward may be on another, with which nothing synchronizes.
            with pool.block.stream or _ANY_STREAM, pool.backend.unobserved():
                storages = self._restore(values)
        finally:
            internals.set_grad_enabled(had_grad)
            timeline.is_replaying = False
            # An accelerator's kernels run after the host has queued them, so their cost is by formula.
            pool.block.replay_seconds += time.perf_counter() - started if self._is_host else pool.work - work
        pool.verification.after_replays()
        return storages

    def _restore(self, targets: list[Value]) -> list[UntypedStorage]:
        staging, intermediates = self._pool.block.staging, dict[Value, UntypedStorage]()
        self._limiter.note_restore()
        while None in (found := [value.storage() for value in targets]):
            schedule, uses = self._plan(targets)
            if intermediates:
                intermediates = {value: kept for value, kept in intermediates.items() if value in uses}
            self._limiter.note_plan(schedule)
            for node in schedule if staging is None else ():
                for leaf_pin in node.leaf_pins:
                    self._overwrites.require_intact(leaf_pin, self._backward_id)
            del found
            for node in schedule:
                if not self._run_if_ready(node, staging, uses, intermediates):
                    break
                for value in node.inputs:
                    if uses[value] > 1:
                        uses[value] -= 1
                    else:
                        del uses[value]
                        intermediates.pop(value, None)
        return found  # type: ignore[return-value]

    def _plan(self, targets: list[Value]) -> tuple[list[Node], dict[Value, int]]:
        """The nodes to run, in order, and how often each value is read."""
        nodes: set[Node] = set()
        uses = dict.fromkeys(targets, 1)
        missing = [value for value in targets if value.storage() is None]
        for value in missing:
            if (node := value.node) is None:
                raise (value.error or RecomputeError)()
            if node not in nodes:
                nodes.add(node)
                for source in node.inputs:
                    uses[source] = uses.get(source, 0) + 1
                    if source.storage() is None or (
                        source.node and self._tape.trusted_storage(source) is None
                    ):
                        missing.append(source)
        return sorted(nodes, key=_position), uses

    def _run_if_ready(
        self,
        node: Node,
        staging: Staging | None,
        uses: dict[Value, int],
        intermediates: dict[Value, UntypedStorage],
    ) -> bool:
        """False if making room has dropped an input that the schedule counted on."""
        storages: list[Any] = [value.storage() for value in node.inputs]
        if None in storages:
            return False
        self._limiter.note_replay(node)
        self._pool.observer.on_replay(node)
        if staging is None:
            self._run(node, storages, uses, intermediates)
            return True
        # With offload, leaves are checked only once they are fetched, since the check reads them.
        written = [storages[node.inputs.index(value)] for value in node.overwritten]
        with staging.staged(storages, f"replaying {node.operator.name}", written, node.footprint.total, uses):
            for leaf_pin in node.leaf_pins:
                self._overwrites.require_intact(leaf_pin, self._backward_id)
            storages = [
                value.storage() for value in node.inputs
            ]  # a changed leaf may have moved to its backup
            staging.note_results(self._run(node, storages, uses, intermediates))
        return True

    def _run(
        self,
        node: Node,
        storages: list[UntypedStorage],
        uses: dict[Value, int],
        intermediates: dict[Value, UntypedStorage],
    ) -> list[Tensor]:
        operator, footprint, kernels = node.operator, node.footprint, self._kernels
        # A tensor on each storage keeps the pool from dropping it.
        args, kwargs = node.arguments(map(Geometry.on, node.geometries, storages))
        # An in-place call gets a copy of its input, unless nothing else needs the old bytes.
        to_copy = node.overwritten and [
            value
            for value in node.overwritten
            if uses[value] > node.inputs.count(value) or value.node is None or value.saved_value()
        ]
        copied = sum(value.size for value in to_copy) if to_copy else 0
        room = kernels.make_room(operator, footprint, copied, uses)
        self._ledger.note_peak(_ACTIVATIONS, footprint.outputs + copied, room - footprint.outputs)
        written = {}
        for value in node.overwritten:
            storage = storages[node.inputs.index(value)]
            written[value] = storage.clone() if value in to_copy else storage
            if value not in to_copy:
                value.storage = nothing
                self._ledger.enter(storage, _ACTIVATIONS).value = None
        if to_copy:
            args, kwargs = node.arguments(
                map(Geometry.on, node.geometries, map(written.get, node.inputs, storages))
            )
        kernel = operator.kernel
        if operator.read_switches() != node.switches or node.random_state or footprint.has_lazy_signs:
            kernel = functools.partial(_as_recorded, node)
        returned, measurement = kernels.run_kernel(
            kernel, args, kwargs, operator, footprint, room, not written, uses
        )
        results = [returned] if type(returned) is Tensor else tensors_in(returned)
        made = *map(Tensor.untyped_storage, results), *written.values()
        for index, result in enumerate(node.results):
            wanted = result()
            if wanted is not None and wanted.node is node and wanted.storage() is None:
                entry = self._adopt(wanted, made[index], uses, intermediates)
                self._pool.observer.on_restored(node, index, entry)
        if measurement is not None:
            kernels.learn(operator, footprint, footprint.outputs, room, measurement)
        return results

    def _adopt(
        self,
        value: Value,
        storage: UntypedStorage,
        uses: dict[Value, int],
        intermediates: dict[Value, UntypedStorage],
    ) -> Entry:
        """Check a replay's result, and make it the value's storage."""
        entry = self._ledger.enter(storage, _ACTIVATIONS)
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


def _as_recorded(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """Call the node's operator with the kernel switches and the random state of its first run."""
    switches = node.operator.read_switches()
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
            return rng.redraw(node.operator, args, kwargs, node.random_state)
        with internals.honouring_lazy_signs():
            return node.operator.func(*args, **kwargs)
    finally:
        for write, present, _ in changed:
            write(present)
