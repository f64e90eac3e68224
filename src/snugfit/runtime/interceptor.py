"""The dispatch mode: makes room before each operator runs, then counts and records what it made."""

import time
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction

from snugfit.runtime import autograd_quirks, devices, internals, randomness
from snugfit.runtime.internals import OpOverload, TorchDispatchMode
from snugfit.runtime.leaves import Leaves
from snugfit.runtime.ledger import Entry, Kind
from snugfit.runtime.operators import Args, Kwargs, Operator, describe
from snugfit.runtime.pool import Pool
from snugfit.runtime.sizing.footprint import Footprint, Footprints
from snugfit.runtime.tape import Node, Operand, Value
from snugfit.runtime.tensors import (
    Geometry,
    has_own_dispatch,
    is_dense,
    map_items,
    size_in_bytes,
    storages_of,
    tensors_in,
)
from snugfit.runtime.weak import nothing

# A tensor that NumPy can write is copied for the tape up to this size. Above it, no reader is replayed.
_LARGEST_SNAPSHOT = 64 * 1024


class Interceptor(TorchDispatchMode):
    def __init__(self, pool: Pool, leaves: Leaves, footprints: Footprints) -> None:
        super().__init__()
        self._pool = pool
        self._ledger = pool.ledger
        self._tape = pool.tape
        self._leaves = leaves
        self._sensitive_input_size: int | None = None
        self.footprints = footprints
        self.making: Kind | None = None  # what new tensors count as, where the phase does not tell
        self.is_recording = True

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented  # the subclass unwraps itself, and its operators come back here
        is_backward = internals.backward_id() >= 0
        if is_backward and func in autograd_quirks.IN_PLACE_TWINS and not torch.is_grad_enabled():
            # Counted here, as the probe does, before any other name refers to the tensor.
            ownership = (
                internals.ownership(args[0]) if isinstance(args[0], Tensor) and is_dense(args[0]) else ()
            )
            if autograd_quirks.may_run_in_place(func, args, ownership, self._pool):
                func = autograd_quirks.IN_PLACE_TWINS[func]
        operator = describe(func)
        kwargs = kwargs or {}
        if operator.is_composite:  # these arrive whole under inference mode
            with self:
                return internals.call_composite(func, args, kwargs)
        with self._pool.lock, internals.no_torch_function():
            if not internals.outside_custom_forward():
                self._pool.guide.note_custom_forward()
            if operator.is_view:
                if not is_backward or torch.is_grad_enabled():
                    self._notice_view(operator, args[0])
                return func(*args, **kwargs)
            kind = self.making or (Kind.GRADIENTS if is_backward else Kind.ACTIVATIONS)
            return self._run(operator, args, kwargs, kind)

    def _run(self, operator: Operator, args: Args, kwargs: Kwargs, kind: Kind) -> Any:
        pool, ledger = self._pool, self._ledger
        footprint, inputs = self.footprints.of(operator, args, kwargs)
        for tensor in inputs:
            for storage in storages_of(tensor):
                ledger.enter(storage, Kind.INPUTS)
        # With gradients off nothing is recorded, which leaves out backward, updates and custom Functions.
        record = (
            torch.is_grad_enabled()
            and operator.is_replayable
            and self.is_recording
            and internals.outside_custom_forward()
        )
        snapshots = self._prepare_inputs(operator, inputs, footprint) if record else None
        pool.make_room(footprint.total, operator.name)
        written = operator.written(args, kwargs) if operator.writes or operator.updates_statistics else ()
        targets = [storage for tensor in written for storage in storages_of(tensor)]
        if targets:
            self._leaves.before_writes(targets, footprint.total)
        ledger.note_peak(kind, footprint.outputs, footprint.workspace)
        node = (
            None if snapshots is None else self._draft(operator, args, kwargs, inputs, footprint, snapshots)
        )

        counters = None if footprint.is_measured else devices.allocator_counters(ledger.device)
        counted = ledger.total
        pool.work += footprint.cost
        started = time.perf_counter()
        result = self._call(operator, args, kwargs, inputs, footprint, node)
        seconds = time.perf_counter() - started
        if self._enter_results(result, written, targets, node, kind) and node is not None:
            if pool.guide.survey is not None:
                pool.guide.survey.note_node(node, [tensor.untyped_storage() for tensor in inputs], seconds)
            pool.guide.note_node(node)
        if not footprint.is_measured:
            self._learn(footprint, ledger.total - counted, counters)
        if ledger.total - counted > footprint.total:
            ledger.note_peak()
            pool.make_room(0, f"{operator.name}, whose size could not be foreseen,")
        if operator.family in autograd_quirks.MODE_SENSITIVE_OPERATORS:
            self._sensitive_input_size = size_in_bytes(inputs[0])
        return result

    def _call(
        self,
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        inputs: list[Tensor],
        footprint: Footprint,
        node: Node | None,
    ) -> Any:
        if node is not None and operator.is_random:
            generator = randomness.generator_for(operator, args, kwargs, _device_of(inputs, kwargs))
            assert generator is not None
            result, node.random_state = randomness.draw(operator, args, kwargs, generator)
            return result
        if footprint.has_lazy_signs:
            with internals.honouring_lazy_signs():
                return operator.func(*args, **kwargs)
        return operator.func(*args, **kwargs)

    def _prepare_inputs(
        self, operator: Operator, inputs: list[Tensor], footprint: Footprint
    ) -> dict[int, UntypedStorage] | None:
        """Copies of the inputs that NumPy can write, by storage, or None if the call cannot be replayed."""
        snapshots = {}
        for tensor in inputs:
            if not is_dense(tensor):
                return None
            storage = tensor.untyped_storage()
            entry = self._ledger.enter(storage, Kind.INPUTS)
            self._check_origin(tensor, entry)
            # Weights loaded from a mapped file are unresizable too, but are not NumPy's.
            if not storage.resizable() and not entry.is_parameter:
                if entry.value is not None:
                    self._tape.distrust(entry.value)
                if operator.writes or storage.nbytes() > _LARGEST_SNAPSHOT:
                    return None
                if (copy := self._leaves.copy(storage, footprint.total)) is None:
                    return None
                snapshots[id(storage)] = copy
        return snapshots

    def _draft(
        self,
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        inputs: list[Tensor],
        footprint: Footprint,
        snapshots: dict[int, UntypedStorage],
    ) -> Node | None:
        """The node for a call that is about to run, or None if it could not be run again."""
        device = _device_of(inputs, kwargs)
        if not operator.repeats_itself(args, device) or device.type == "meta":
            return None
        if operator.is_random and randomness.generator_for(operator, args, kwargs, device) is None:
            return None
        values: dict[Value, None] = {}

        def value_of(tensor: Tensor) -> Value:
            storage = tensor.untyped_storage()
            storage = snapshots.get(id(storage), storage)
            return self._tape.value_of(self._ledger.enter(storage, Kind.INPUTS), storage)

        def operand(tensor: Tensor) -> Operand:
            value = value_of(tensor)
            values[value] = None
            return Operand(value, Geometry.of(tensor))

        args, kwargs = operator.for_replay(args, kwargs)
        overwritten = list(dict.fromkeys(map(value_of, operator.written(args, kwargs))))
        if any(value.node is None for value in overwritten):
            return None  # it would need the old bytes of a leaf
        args, kwargs = map_items((args, kwargs), Tensor, operand)
        switches = [read() for read, _ in internals.KERNEL_SWITCHES]
        position = self._tape.length
        return Node(
            operator, args, kwargs, list(values), overwritten, [], [], footprint, position, switches, None
        )

    def _enter_results(
        self, result: Any, written: Any, targets: list[UntypedStorage], node: Node | None, kind: Kind
    ) -> bool:
        """Count what a call made, and say whether its node went on the tape."""
        ledger, tape = self._ledger, self._tape
        outputs = [result] if isinstance(result, Tensor) else tensors_in(result)
        for storage in targets:
            entry = ledger.enter(storage, kind)
            size = entry.size
            ledger.measure(entry, storage)
            if entry.size != size:
                node = None
        if node is not None and not all(map(is_dense, outputs)):
            node = None
        for tensor in (*outputs, *written) if node is None else ():
            for storage in storages_of(tensor):
                ledger.enter(storage, kind)
        if node is not None:
            tape.append(node)
            self._pool.policy.move_to(tape.length, tape.cost)
            for tensor in outputs:
                storage = tensor.untyped_storage()
                is_new = ledger.find(storage) is None
                node.results.append(
                    weakref.ref(Value(node, ledger.enter(storage, kind), storage)) if is_new else nothing
                )
        successors = {}
        for storage in dict.fromkeys(targets):
            entry = ledger.enter(storage, kind)
            if (old := entry.value) is not None:
                is_replayed = node is not None and old in node.overwritten
                successors[old] = tape.overwrite(entry, storage, node if is_replayed else None)
        if node is not None:
            node.results += [weakref.ref(successors[old]) for old in node.overwritten]
        return node is not None

    def _learn(self, footprint: Footprint, made: int, counters: tuple[int, int] | None) -> None:
        """Correct a prediction from its first real run."""
        footprint.is_measured = True
        footprint.outputs = max(footprint.outputs, made)
        if counters is not None and (after := devices.allocator_counters(self._ledger.device)) is not None:
            now, ever = after[0] - counters[0], after[1] - counters[1]
            footprint.workspace = max(0, ever - now)
            self._ledger.add(Kind.WORKSPACE, max(0, now - made))  # such as cuBLAS keeps for good

    def _notice_view(self, operator: Operator, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided:
            return
        storage = tensor.untyped_storage()
        if operator.name == "lift_fresh":  # torch.tensor() allocates before any mode hears of it
            self._ledger.enter(storage, self.making or Kind.ACTIVATIONS)
            self._pool.make_room(0, "a tensor made from Python data")
            self._ledger.note_peak()
            return
        entry = self._ledger.find(storage)
        if entry is None or (value := entry.value) is None:
            return
        if value.node is None:
            # `numpy()` starts with a detach.
            if operator.name == "detach" and tensor.is_cpu and (anchor := value.anchor()) is not None:
                self._leaves.expose(anchor)
        elif internals.outside_custom_forward():
            self._check_origin(tensor, entry)
        else:
            value.passed_custom_function = True

    def _check_origin(self, tensor: Tensor, entry: Entry) -> None:
        """Distrust an input that a custom Function handed back: its kernel may have changed it unseen."""
        value = entry.value
        if value is None or value.node is None or not tensor.requires_grad:
            return
        # Asking a stale view for its grad_fn would build a node, and change the order of backward.
        may_ask = value.passed_custom_function or not internals.is_view(tensor)
        if may_ask and isinstance(tensor.grad_fn, BackwardCFunction):
            self._tape.distrust(value)

    def notice_saved(self, tensor: Tensor) -> None:
        """Called for each dense tensor that autograd saves. Outputs have their grad_fn by then."""
        if (entry := self._ledger.find(tensor.untyped_storage())) is not None:
            self._check_origin(tensor, entry)
        size, self._sensitive_input_size = self._sensitive_input_size, None
        if size is not None and tensor.grad_fn is not None:
            autograd_quirks.run_without_mode(tensor.grad_fn, size, self, self._pool)


def _device_of(inputs: list[Tensor], kwargs: Kwargs) -> torch.device:
    """Where a call runs: CPU scalars may be mixed with tensors on an accelerator."""
    device: torch.device | None = kwargs.get("device")
    return device or next((tensor.device for tensor in inputs if not tensor.is_cpu), torch.device("cpu"))
