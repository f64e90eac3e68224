"""Puts a call on the tape, if running it again would give the same result."""

import weakref
from collections.abc import Container, Iterator

import torch
from torch import Tensor, UntypedStorage

from snugfit.runtime.capture.custom_functions import FunctionCall
from snugfit.runtime.memory import rng
from snugfit.runtime.memory.overwrites import OverwriteGuard
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.pytorch import checksums, internals
from snugfit.runtime.pytorch.checksums import Comparison
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import Geometry, is_dense, map_items, sparse_parts, unobserved
from snugfit.runtime.pytorch.weak import nothing
from snugfit.runtime.sizing.footprint import Footprint
from snugfit.runtime.tape.records import Entry, Kind, Node, Operand, SparseOperand, Value

# The tape copies an input that NumPy or a compiled region may write, up to this size. A call that reads a
# larger one is not replayed.
LARGEST_SNAPSHOT = 64 * 1024
_INPUTS = Kind.INPUTS


def dense_parts(inputs: list[Tensor]) -> list[Tensor] | None:
    """The inputs with each sparse one taken apart, or None if one is neither dense nor sparse."""
    with unobserved():
        parts = [[tensor] if is_dense(tensor) else sparse_parts(tensor.detach()) for tensor in inputs]
    return [part for own in parts for part in own] if all(map(len, parts)) else None


def _with_sparse_operands(args: Args, kwargs: Kwargs, operands: Iterator[Operand]) -> tuple[Args, Kwargs]:
    def operand_for(tensor: Tensor) -> Operand | SparseOperand:
        if is_dense(tensor):
            return next(operands)
        is_coo = tensor.layout is torch.sparse_coo
        parts = [next(operands) for _ in range(2 if is_coo else 3)]
        return SparseOperand(parts, tensor.layout, tensor.shape, is_coo and tensor.is_coalesced())

    return map_items(args, Tensor, operand_for), map_items(kwargs, Tensor, operand_for)


class Recorder:
    """Builds the tape's nodes, so that each operand names exactly the bytes that its call read.

    Before the call, `sources` checks the inputs and `draft` builds a node. After it, `commit` appends the
    node and gives each new storage a value. A draft that is never committed leaves no node on the tape.
    """

    def __init__(self, pool: Pool, overwrites: OverwriteGuard) -> None:
        self._pool = pool
        self._ledger = pool.ledger
        self._tape = pool.tape
        self._overwrites = overwrites

    def sources(
        self,
        operator: Operator,
        inputs: list[Tensor],
        entries: list[Entry],
        footprint: Footprint,
        filled: list[Tensor],
        compare: Comparison = checksums.are_equal,
    ) -> list[UntypedStorage] | None:
        """The storage that a replay would read for each dense input, or None if there can be no replay."""
        sources = []
        for tensor, entry in zip(inputs, entries, strict=True):
            storage = tensor.untyped_storage()
            # Weights loaded from a mapped file are unresizable too, but are not NumPy's.
            if entry.is_parameter or storage.resizable():
                self._refresh_value(tensor, entry, storage, footprint, filled, compare)
            else:
                if entry.value is not None:
                    self._tape.trusted_storage(entry.value)
                if operator.writes or storage.nbytes() > LARGEST_SNAPSHOT:
                    return None
                if (copy := self._overwrites.copy(storage, footprint.total)) is None:
                    return None
                storage = copy
            sources.append(storage)
        return sources

    def _refresh_value(
        self,
        tensor: Tensor,
        entry: Entry,
        storage: UntypedStorage,
        footprint: Footprint,
        filled: list[Tensor],
        compare: Comparison,
    ) -> None:
        """Make sure that the entry's value is what the call is about to read, and that it has a witness."""
        if (value := entry.value) is not None and value.node is not None:
            witness = value.witness
            if witness.unwritten > 0 and any(tensor is each for each in filled):
                return
            if not witness.is_following:
                witness.follow(tensor, witness.version)
            if self._tape.trusted_storage(value, compare) is not None:
                return
        self._overwrites.check(entry, storage, entry.is_shared or self._tape.verifies, compare)
        witness = (entry.value or Value(None, entry, storage)).witness
        if not witness.is_following:
            self._overwrites.take_evidence(witness, entry, tensor, footprint.outputs)

    def draft(
        self,
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        inputs: list[Tensor],
        sources: list[UntypedStorage],
        footprint: Footprint,
    ) -> Node | None:
        """The node for a call that is about to run, or None if it could not be run again.

        `inputs` are dense: a sparse argument is given as its `dense_parts`.
        """
        if not footprint.repeats_itself or (
            operator.is_random and rng.generator_for(operator, args, kwargs, footprint.device) is None
        ):
            return None
        operands = []
        geometries = footprint.geometries if footprint.is_dense else map(Geometry.of, inputs)
        for tensor, storage, geometry in zip(inputs, sources, geometries, strict=True):
            entry = self._ledger.enter(storage, _INPUTS)
            if geometry.offset != tensor.storage_offset():
                geometry = Geometry.of(tensor)
            operands.append(Operand(entry.value or Value(None, entry, storage), geometry))
        overwritten: list[Value] = []
        if not footprint.is_dense:
            args, kwargs = _with_sparse_operands(args, kwargs, iter(operands))
        elif footprint.places is not None and not operator.changes_arguments:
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

    def commit(self, node: Node, outputs: list[Tensor], kind: Kind, made: Container[int] = ()) -> None:
        """Append the node of a call that has run, and give a value to each storage that it made.

        Those are the storages with no entry yet, and the ones whose keys are in `made`.
        """
        ledger, tape, operator = self._ledger, self._tape, node.operator
        tape.append(node)
        self._pool.online.move_to(tape.length, tape.cost)
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if (entry := ledger.find(storage)) is not None and (entry.key not in made or entry.value):
                node.results.append(nothing)
                continue
            value = Value(node, ledger.enter(storage, kind), storage, internals.version(tensor))
            if operator.is_uninitialized:
                value.witness.unwritten = storage.nbytes()
            elif not node.results:  # later results may be uninitialized scratch
                if operator.is_custom:
                    value.checksum = checksums.of_all(storage)
                value.is_fully_written = operator.is_built_in and tensor.nbytes == storage.nbytes()
            node.results.append(weakref.ref(value))

    def note_writes(self, targets: list[UntypedStorage], kind: Kind) -> None:
        """Give a leaf value to each storage that a call wrote, if the tape knows it."""
        for storage in dict.fromkeys(targets):
            if (entry := self._ledger.enter(storage, kind)).value is not None:
                self._tape.overwrite(entry, storage, None)

    def note_recorded_writes(self, written: list[Tensor], node: Node, kind: Kind) -> None:
        """Give each written storage a new value: a result of the node if it is replayed, and else a leaf.

        Running statistics are such leaves, since a replay must not update them again.
        """
        successors: dict[Value, Value] = {}
        for tensor in written:
            storage = tensor.untyped_storage()
            entry = self._ledger.enter(storage, kind)
            if (old := entry.value) is None or old in successors.values():
                continue
            new = successors[old] = self._tape.overwrite(
                entry, storage, node if old in node.overwritten else None
            )
            # PyTorch increments the version counter only after the mode has returned.
            new.witness.version = max(old.witness.version or 0, internals.version(tensor)) + 1
            new.is_fully_written = old.is_fully_written and node.operator.is_built_in
            new.witness.unwritten = old.witness.unwritten - tensor.numel() * tensor.element_size()
        node.results += [weakref.ref(successors[old]) for old in node.overwritten]

    def take_checksums(self, node: Node, call: FunctionCall | None) -> None:
        """Checksum each result that may be written unseen from now on. Inside `call`, that is all of them."""
        for value in node.live_results():
            if (storage := value.storage()) is None or value.witness.unwritten > 0:
                continue
            entry = self._ledger.enter(storage, Kind.ACTIVATIONS)
            if call is not None and not entry.is_shared:
                entry.is_shared, call.shared[entry.key] = True, entry
            if entry.is_shared or self._tape.verifies:
                value.witness.checksum = value.checksum
                value.witness.take_checksum(storage)
