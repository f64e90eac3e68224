"""The dispatch mode: makes room before each operator runs, then counts and records what it made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from snugfit.runtime import autograd_quirks, devices, internals, randomness, shortage
from snugfit.runtime.internals import DispatchMode, OpOverload
from snugfit.runtime.leaves import Leaves
from snugfit.runtime.ledger import Kind
from snugfit.runtime.operators import Args, Kwargs, Operator, describe
from snugfit.runtime.pool import Pool
from snugfit.runtime.recorder import Recorder
from snugfit.runtime.sizing.footprint import Footprint, Footprints
from snugfit.runtime.tape import Node
from snugfit.runtime.tensors import (
    has_own_dispatch,
    is_dense,
    size_in_bytes,
    storages_of,
    tensors_in,
)

_INPUTS, _GRADIENTS, _ACTIVATIONS = Kind.INPUTS, Kind.GRADIENTS, Kind.ACTIVATIONS  # quicker to look up
_FSDP_GATHER = "fsdp::split_with_sizes_copy"

Tally = Callable[[Operator, Args, Kwargs, Footprint], None]


class Interceptor(DispatchMode):
    def __init__(self, pool: Pool, leaves: Leaves, footprints: Footprints) -> None:
        super().__init__()
        self._pool = pool
        self._ledger = pool.ledger
        self._guide = pool.guide
        self._recorder = Recorder(pool, leaves)
        self._leaves = leaves
        self._sensitive_input_size: int | None = None
        self.footprints = footprints
        self.making: Kind | None = None  # what new tensors count as, where the phase does not tell
        self.is_recording = True
        self.on_reads: Callable[[list[Tensor]], None] | None = None
        self._tally: Tally | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise compiled modules would run eagerly, and for good

    def is_active(self) -> bool:
        """Whether this thread is in the block, and not inside an operator."""
        return self in internals.dispatch_modes()

    def note_reads(self, tensors: list[Tensor]) -> None:
        if self.on_reads is not None:
            self.on_reads(tensors)

    @contextmanager
    def tallying(self, tally: Tally) -> Iterator[None]:
        """Report each call, and count what it makes as workspace."""
        making, self.making, self._tally = self.making, Kind.WORKSPACE, tally
        try:
            yield
        finally:
            self.making, self._tally = making, None

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if internals.fake_mode() is not None:
            return func(*args, **(kwargs or {}))
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented  # the subclass unwraps itself, and its operators come back here
        operator = describe(func)
        is_backward = internals.backward_id() >= 0
        if is_backward and not torch.is_grad_enabled():
            if operator.is_view and internals.outside_custom_forward():
                with internals.no_torch_function():
                    return operator.kernel(*args, **kwargs) if kwargs else operator.kernel(*args)
            if operator.name in autograd_quirks.TWINNED_NAMES and func in autograd_quirks.IN_PLACE_TWINS:
                # Counted here, as the probe does, before any other name refers to the tensor.
                ownership = (
                    internals.ownership(args[0]) if isinstance(args[0], Tensor) and is_dense(args[0]) else ()
                )
                if autograd_quirks.may_run_in_place(func, args, ownership, self._pool):
                    operator = describe(autograd_quirks.IN_PLACE_TWINS[func])
        kwargs = kwargs or {}
        if operator.is_composite:  # these arrive whole under inference mode
            with self:
                return internals.call_composite(func, args, kwargs)
        with self._pool.lock, internals.no_torch_function():
            if not (is_outside_custom := internals.outside_custom_forward()):
                self._guide.note_custom_forward()
            if operator.is_view:
                self._notice_view(operator, args[0], is_outside_custom)
                return operator.kernel(*args, **kwargs)
            kind = self.making or (_GRADIENTS if is_backward else _ACTIVATIONS)
            # With gradients off nothing is recorded, which leaves out backward and updates.
            records = is_outside_custom and torch.is_grad_enabled() and self.is_recording
            return self._run(operator, args, kwargs, kind, records and operator.is_replayable)

    def _run(self, operator: Operator, args: Args, kwargs: Kwargs, kind: Kind, records: bool) -> Any:
        pool, ledger, recorder = self._pool, self._ledger, self._recorder
        footprint, inputs = self.footprints.of(operator, args, kwargs)
        if self.on_reads is not None:
            self.on_reads(inputs)
        if self._tally is not None:
            self._tally(operator, args, kwargs, footprint)
        sources = None
        if footprint.is_dense:
            entries = [ledger.enter(tensor.untyped_storage(), _INPUTS) for tensor in inputs]
            sources = recorder.sources(operator, inputs, entries, footprint) if records else None
        else:
            ledger.enter_all(inputs, _INPUTS)
        size = footprint.outputs + footprint.workspace
        pool.make_room(size, operator.name)
        written: list[Tensor] = []
        targets: list[UntypedStorage] = []
        if operator.changes_arguments and (written := operator.written(args, kwargs)):
            targets = [storage for tensor in written for storage in storages_of(tensor)]
            self._leaves.before_writes(targets, size)
            if operator.name == _FSDP_GATHER:
                ledger.count(written, Kind.WEIGHTS)
        ledger.note_peak(kind, footprint.outputs, footprint.workspace)
        node = None if sources is None else recorder.draft(operator, args, kwargs, inputs, sources, footprint)

        counters = None if footprint.is_measured else devices.allocator_counters(ledger.device)
        counted = ledger.total
        pool.work += footprint.cost
        started = perf_counter()
        while True:
            try:
                if operator.is_random:
                    result = randomness.draw(operator, args, kwargs, footprint.device, node)
                elif footprint.has_lazy_signs:
                    with internals.honouring_lazy_signs():
                        result = operator.kernel(*args, **kwargs)
                else:
                    result = operator.kernel(*args, **kwargs)
                break
            except RuntimeError as error:
                # A call that writes may be half done, and other ranks may have joined a collective.
                if not (operator.may_be_retried and shortage.relieve(pool, error, size)):
                    raise
                counters, counted = None, ledger.total
        seconds = perf_counter() - started

        if (node := self._enter_results(result, written, targets, node, kind)) is not None:
            read = [] if self._guide.survey is None else [tensor.untyped_storage() for tensor in inputs]
            self._guide.note_node(node, read, seconds)
        if not footprint.is_measured:
            self._learn(footprint, ledger.total - counted, counters)
        if ledger.total - counted > size:
            ledger.note_peak()
            pool.make_room(0, f"{operator.name}, whose size could not be foreseen,")
        if operator.family in autograd_quirks.MODE_SENSITIVE_OPERATORS:
            self._sensitive_input_size = size_in_bytes(inputs[0])
        return result

    def _enter_results(
        self, result: Any, written: list[Tensor], targets: list[UntypedStorage], node: Node | None, kind: Kind
    ) -> Node | None:
        """Count what a call made. Gives its node if that went on the tape."""
        ledger = self._ledger
        outputs = [result] if type(result) is Tensor else tensors_in(result)
        for storage in targets:
            entry = ledger.enter(storage, kind)
            size = entry.size
            ledger.measure(entry, storage)
            if entry.size != size:
                node = None
        if node is not None and all(map(is_dense, outputs)):
            self._recorder.commit(node, outputs, kind)
        else:
            node = None
            ledger.enter_all(outputs + written, kind)
        if targets:
            self._recorder.note_writes(targets, node, kind)
        return node

    def _learn(self, footprint: Footprint, made: int, counters: tuple[int, int] | None) -> None:
        """Correct a prediction from its first real run."""
        footprint.is_measured = True
        footprint.outputs = max(footprint.outputs, made)
        if counters is not None and (after := devices.allocator_counters(self._ledger.device)) is not None:
            now, ever = after[0] - counters[0], after[1] - counters[1]
            if not devices.may_be_tuning(footprint.workspace, ever - now):
                footprint.workspace = max(0, ever - now)
            self._ledger.add(Kind.WORKSPACE, max(0, now - made))  # such as cuBLAS keeps for good

    def _notice_view(self, operator: Operator, tensor: Tensor, is_outside_custom: bool) -> None:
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
        elif is_outside_custom:
            self._recorder.check_origin(tensor, value)
        else:
            value.passed_custom_function = True

    def notice_saved(self, tensor: Tensor) -> None:
        """Called for each dense tensor that autograd saves. Outputs have their grad_fn by then."""
        if (entry := self._ledger.find(tensor.untyped_storage())) is not None:
            self._recorder.check_origin(tensor, entry.value)
        size, self._sensitive_input_size = self._sensitive_input_size, None
        if size is not None and tensor.grad_fn is not None:
            autograd_quirks.run_without_mode(tensor.grad_fn, size, self, self._pool)
