"""Puts calls on the tape, where they could be run again with the same result."""

import weakref

from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction

from snugfit.runtime import internals, randomness
from snugfit.runtime.leaves import Leaves
from snugfit.runtime.ledger import Entry, Kind
from snugfit.runtime.operators import Args, Kwargs, Operator
from snugfit.runtime.pool import Pool
from snugfit.runtime.sizing.footprint import Footprint
from snugfit.runtime.tape import Node, Operand, Value
from snugfit.runtime.tensors import Geometry, map_items
from snugfit.runtime.weak import nothing

# A tensor that NumPy can write is copied for the tape up to this size. Above it, no reader is replayed.
LARGEST_SNAPSHOT = 64 * 1024
_INPUTS = Kind.INPUTS


class Recorder:
    def __init__(self, pool: Pool, leaves: Leaves) -> None:
        self._pool = pool
        self._ledger = pool.ledger
        self._tape = pool.tape
        self._leaves = leaves

    def check_origin(self, tensor: Tensor, value: Value | None) -> None:
        """Distrust an input that a custom Function handed back: its kernel may have changed it unseen."""
        if value is None or value.node is None or not tensor.requires_grad:
            return
        # Asking a stale view for its grad_fn would build a node, and change the order of backward.
        may_ask = value.passed_custom_function or not internals.is_view(tensor)
        if not (may_ask and isinstance(tensor.grad_fn, BackwardCFunction)):
            return
        if not (value.node.operator.is_region and internals.is_compiled_node(tensor.grad_fn)):
            self._tape.distrust(value)

    def sources(
        self, operator: Operator, inputs: list[Tensor], entries: list[Entry], footprint: Footprint
    ) -> list[UntypedStorage] | None:
        """For each dense input, the bytes that a replay would read, or None if it could not be replayed."""
        sources = []
        for tensor, entry in zip(inputs, entries, strict=True):
            self.check_origin(tensor, entry.value)
            storage = tensor.untyped_storage()
            # Weights loaded from a mapped file are unresizable too, but are not NumPy's.
            if not entry.is_parameter and not storage.resizable():
                if entry.value is not None:
                    self._tape.distrust(entry.value)
                if operator.writes or storage.nbytes() > LARGEST_SNAPSHOT:
                    return None
                if (copy := self._leaves.copy(storage, footprint.total)) is None:
                    return None
                storage = copy
            sources.append(storage)
        return sources

    def draft(
        self,
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        inputs: list[Tensor],
        sources: list[UntypedStorage],
        footprint: Footprint,
    ) -> Node | None:
        """The node for a call that is about to run, or None if it could not be run again."""
        if not footprint.repeats_itself or (
            operator.is_random and randomness.generator_for(operator, args, kwargs, footprint.device) is None
        ):
            return None
        operands = []
        for tensor, storage, geometry in zip(inputs, sources, footprint.geometries, strict=True):
            entry = self._ledger.enter(storage, _INPUTS)
            if geometry.offset != tensor.storage_offset():
                geometry = Geometry.of(tensor)
            operands.append(Operand(entry.value or Value(None, entry, storage), geometry))
        overwritten: list[Value] = []
        if footprint.places is not None and not operator.changes_arguments:
            listed = list(args)
            for place, operand in zip(footprint.places, operands, strict=True):
                listed[place] = operand
            args = tuple(listed)
        else:
            by_tensor = dict(zip(map(id, inputs), operands, strict=True))
            args, kwargs = operator.for_replay(args, kwargs)
            overwritten = list({by_tensor[id(t)].value: None for t in operator.written(args, kwargs)})
            if any(value.node is None for value in overwritten):
                return None  # it would need the old bytes of a leaf
            operands = []

            def operand_for(tensor: Tensor) -> Operand:
                operands.append(by_tensor[id(tensor)])
                return operands[-1]

            args, kwargs = map_items((args, kwargs), Tensor, operand_for)
        values = list({operand.value: None for operand in operands})
        switches, position = internals.read_kernel_switches(), self._tape.length
        return Node(operator, args, kwargs, values, overwritten, [], [], footprint, position, switches, None)

    def commit(self, node: Node, outputs: list[Tensor], kind: Kind) -> None:
        ledger, tape = self._ledger, self._tape
        tape.append(node)
        self._pool.policy.move_to(tape.length, tape.cost)
        for tensor in outputs:
            storage = tensor.untyped_storage()
            is_new = ledger.find(storage) is None
            node.results.append(
                weakref.ref(Value(node, ledger.enter(storage, kind), storage)) if is_new else nothing
            )

    def note_writes(self, targets: list[UntypedStorage], node: Node | None, kind: Kind) -> None:
        successors = {}
        for storage in dict.fromkeys(targets):
            entry = self._ledger.enter(storage, kind)
            if (old := entry.value) is not None:
                is_replayed = node is not None and old in node.overwritten
                successors[old] = self._tape.overwrite(entry, storage, node if is_replayed else None)
        if node is not None:
            node.results += [weakref.ref(successors[old]) for old in node.overwritten]
