"""Runs a forward that is expected to repeat a script, and checks each call before it runs.

A call must have the script's operator, and read the same slots at the same versions. Its numbers and sizes
are this step's own, so a replay never depends on the recorded step's. Memory is counted as on the general
path. At the first difference the step leaves the script, and the general path takes that same call.
"""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor, UntypedStorage

from snugfit.runtime.capture.dispatch_mode import UNCHECKED, Interceptor
from snugfit.runtime.capture.recorder import Recorder
from snugfit.runtime.fast_lane.checked_saves import CheckedSaves
from snugfit.runtime.fast_lane.script import Arguments, Call, Input, Outside, Script, View, Viewed
from snugfit.runtime.fast_lane.smaller import has_same_formula, needs_no_more, takes_view_of
from snugfit.runtime.memory import rng
from snugfit.runtime.memory.overwrites import OverwriteGuard
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.pytorch import devices, internals
from snugfit.runtime.pytorch.internals import OpOverload, counter_of, next_node_number
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import PLAIN_TYPES, Geometry, is_dense, tensors_in, unobserved
from snugfit.runtime.pytorch.weak import nothing
from snugfit.runtime.tape.records import Entry, Kind
from snugfit.runtime.tape.witness import Witness

_MOST_VERDICTS = 50_000
# Memory is counted again after calls have taken this share of the recorded peak, or the most below.
_UNCHECKED_SHARE, _MOST_UNCHECKED = 1 / 64, 2**20
_ACTIVATIONS, _NO_KWARGS = Kind.ACTIVATIONS, dict[str, Any]()
_OTHER_CALLS = "forward's calls differ from the recorded step's"
_OTHER_TENSORS = "a call reads other tensors than in the recorded step"
_LARGER = "a tensor is larger or laid out otherwise, or a number chooses another formula than when recorded"
_step_numbers = itertools.count(1)


def is_first_call_of(script: Script, func: OpOverload, args: Args, kwargs: Kwargs, pool: Pool) -> float:
    """The call's elements as a share of those of the script's first, or 0 if it cannot be that call."""
    call = script.calls[0]
    if func is not call.func:
        return 0
    footprint, _ = pool.backend.footprints.of(call.operator, args, kwargs)
    items = list(args) if call.nesting is None else call.nesting.flatten(args, kwargs)
    rest = [None if isinstance(item, Tensor) else item for item in items]
    if footprint is not call.footprint and not (
        script.takes_smaller and needs_no_more(call, rest, footprint)
    ):
        return 0
    return max(1, footprint.outputs) / max(1, call.footprint.outputs)


class CheckedForward:
    """One step's tensors in a script's slots. `leave` is called with the reason for a difference."""

    def __init__(
        self,
        script: Script,
        pool: Pool,
        overwrites: OverwriteGuard,
        interceptor: Interceptor,
        leave: Callable[[str], object],
        on_end: Callable[[], None],
    ) -> None:
        self.script, self._lines = script, script.lines
        self._pool, self._ledger = pool, pool.ledger
        self._overwrites, self._interceptor = overwrites, interceptor
        self._leave, self._on_end = leave, on_end
        self._stream = pool.block.stream
        self._room = script.most_bytes
        self._next_line, self._last_line = 0, len(script.lines) - 1
        self._unchecked = 0  # bytes that calls may take before memory is counted again
        self._most_unchecked = min(_MOST_UNCHECKED, int(sum(script.backward.peak) * _UNCHECKED_SHARE))
        self._read_by_others = overwrites.keys_of_readers()
        self._is_writing = False
        self.number = next(_step_numbers)
        self.first_node = next_node_number()
        self.start, self.start_cost = pool.tape.length, pool.tape.cost
        self.has_left = False
        self.entries: list[Entry] = []  # by slot
        self.arguments: list[Arguments] = []  # for each call that has run
        self.saves = CheckedSaves(script.saves, pool, self.entries, leave)
        self._handles = self.saves.handles
        self.kept: dict[int, UntypedStorage] = {}  # by value
        self.outside_tensors: dict[int, Tensor] = {}  # on some of those, which saves a replay making one
        self.witnesses: dict[int, Witness] = {}  # for the kept values that are not copies
        self.trained: dict[int, Tensor] = {}  # the leaves that get gradients, by identity

    def clear(self) -> None:
        for records in (self.saves, self.entries, self.arguments, self.kept, self.witnesses, self.trained):
            records.clear()
        self.outside_tensors.clear()
        self._leave, self._on_end = lambda _: None, nothing  # these referred back to the step's owner

    def depends_on(self, storage: UntypedStorage) -> bool:
        """Whether a write to the storage, other than the script's own, would concern this step."""
        entry = self._ledger.find(storage)
        return entry is not None and entry.lane_step == self.number and not self._is_writing

    def _differs(self, reason: str) -> Any:
        self._leave(reason)
        return UNCHECKED

    def dispatch(self, func: OpOverload, types: Any, args: Args, kwargs: Any) -> Any:
        """The call's result, or `UNCHECKED` if the step has left the script."""
        line = self._lines[self._next_line]
        if func is not line.func or types:
            return self._differs(_OTHER_CALLS)
        self._next_line += 1
        if type(line) is View:
            if type(args[0]) is not line.first_type:
                return self._differs(_OTHER_TENSORS)
            viewed: Any = args[0]
            if line.first_type in PLAIN_TYPES and viewed.requires_grad:
                fields = viewed.shape, viewed.stride(), viewed.is_leaf
                if fields not in line.accepted and not self._accepts(line, Viewed(*fields)):
                    return self._differs(_LARGER)
            if line.noticed_by is not None:
                self._notice_view(line.noticed_by, *args)
            return line.kernel(*args, **kwargs) if kwargs else line.kernel(*args)
        with self._pool.lock:
            if self.has_left:  # another thread has made it leave
                return UNCHECKED
            try:
                return self._run(line, args, kwargs or _NO_KWARGS)  # type: ignore[arg-type]
            except BaseException as error:
                self._leave("an operator raised an error")
                if isinstance(error, RuntimeError) and line.operator.may_be_retried:  # type: ignore[union-attr]
                    return UNCHECKED  # the general path can answer a lack of memory, or raises again
                raise

    @staticmethod
    def _accepts(line: View, viewed: Viewed) -> bool:
        if is_accepted := takes_view_of(line, viewed):
            line.accepted.add(viewed)
        return is_accepted

    def _notice_view(self, operator: Operator, tensor: Tensor) -> None:
        with self._pool.lock, internals.no_torch_function():
            self._interceptor.notice_view(operator, tensor)
            self._unchecked = 0
            if operator.name == "detach" and is_dense(tensor):
                self.saves.note_alias(self._ledger.find(tensor.untyped_storage()), tensor)

    def _run(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        """One function, since each call of another adds a hundredth to a host-bound step."""
        ledger, entries, own = self._ledger, self.entries, call.arguments
        items = args if call.nesting is None else call.nesting.flatten(args, kwargs)
        if (
            list(map(type, items)) != call.types
            or (kwargs and call.nesting is None)
            or next_node_number() - self.first_node != call.nodes_before
            or len(self._handles) != call.saves_before
            or call.read_switches() != call.switches
            or (self._stream is not None and devices.current_stream(ledger.device) != self._stream)
        ):
            return self._differs("an argument, a setting or what autograd records has changed")
        rest, is_same = list(items), call.footprint.is_cached
        for given in call.inputs:
            tensor, rest[given.place] = items[given.place], None
            if tensor.requires_grad is not given.requires_grad or tensor.is_leaf is not given.is_leaf:
                return self._differs("another set of tensors requires gradients")
            if given.outside is not None:
                if not self._takes_outside(given, given.outside, tensor, call):
                    return self._differs(_OTHER_TENSORS)
            else:
                entry = entries[given.slot]
                if (
                    entry() is not tensor.untyped_storage()
                    or counter_of(tensor) != given.version
                    or entry.is_shared
                ):
                    return self._differs(_OTHER_TENSORS)
                if given.keeps:
                    self._keep(given, tensor, call)
            like = given.geometry
            is_same = (
                is_same
                and tensor.shape == like[1]
                and tensor.stride() == like[2]
                and tensor.storage_offset() == like[3]
                and tensor.dtype is like[0]
            )
        if is_same and rest == own.items:
            own = own._replace(items=rest) if call.has_zero else own
        else:
            if (sized := self._sized(call, args, kwargs, rest)) is None:
                return self._differs(_LARGER)
            own, is_same = sized, sized.footprint is call.footprint
            if not is_same and own.footprint.outputs > self._interceptor.postpones_above:
                lazy = self._interceptor.offer(call.operator, args, kwargs, own.footprint)
                if lazy is not None or self.has_left:
                    return UNCHECKED if lazy is None else lazy

        footprint = own.footprint
        size = footprint.outputs + footprint.workspace + call.copied_bytes
        if call.writes_outside and not self._before_outside_writes(call, size):
            return UNCHECKED
        self._unchecked -= size
        if self._unchecked < 0 and not self._has_room(size):
            return self._differs("more memory is in use than in the recorded step")
        if call.copied_bytes:
            self._copy_shareable(call, items)

        if call.is_random:
            drawn = SimpleNamespace(random_state=None) if call.node_switches is not None else None
            result = rng.draw(call.operator, args, kwargs, footprint.device, drawn)
            own = own._replace(random_state=None if drawn is None else drawn.random_state)
        else:
            result = call.operator.kernel(*args, **kwargs)

        is_larger = False
        for made in call.results:
            storage = (result if type(result) is Tensor else tensors_in(result)[made.place]).untyped_storage()
            entry = ledger.enter(storage, _ACTIVATIONS, made.size if is_same else None)
            entry.lane_step = self.number
            entries.append(entry)
            is_larger |= entry.size > made.size
        self.arguments.append(own)
        if is_larger:
            self._leave("a result is larger than in the recorded step")
        elif self._next_line == self._last_line:
            self.saves.once_complete(self._on_end)
        return result

    def _has_room(self, size: int) -> bool:
        """Count what is in memory, and say how many bytes calls may take before that is done again."""
        ledger = self._ledger
        ledger.collect()
        if ledger.total + size > self._room:
            self.saves.detach()
            ledger.collect()
            if ledger.total + size > self._room:
                return False
        self._unchecked = min(self._room - ledger.total - size, self._most_unchecked)
        if (trimmer := self._pool.trimmer) is not None:
            trimmer.expect(size + self._unchecked)
        ledger.note_peak(_ACTIVATIONS, size + self._unchecked)
        return True

    def _sized(self, call: Call, args: Args, kwargs: Kwargs, rest: list[Any]) -> Arguments | None:
        """The arguments of a call that is not quite the script's, or None if it may need more memory."""
        if rest != call.arguments.items and not has_same_formula(call, rest):
            return None
        footprint, tensors = self._pool.backend.footprints.of(call.operator, args, kwargs)
        if footprint is not call.footprint:
            verdicts, key = self.script.verdicts, (call.footprint, footprint)
            if (fits := verdicts.get(key)) is None:
                fits = self.script.takes_smaller and needs_no_more(call, rest, footprint)
                if footprint.is_cached and len(verdicts) < _MOST_VERDICTS:
                    verdicts[key] = fits
            if not fits:
                return None
        geometries = footprint.geometries
        for geometry, tensor in zip(geometries, tensors, strict=True):
            if geometry.offset != tensor.storage_offset():
                return Arguments(rest, list(map(Geometry.of, tensors)), footprint)
        return Arguments(rest, geometries, footprint)

    def _takes_outside(self, given: Input, outside: Outside, tensor: Tensor, call: Call) -> bool:
        """Check a tensor that the script did not make. At its first read, it fills the next slot."""
        entry, storage = self._ledger.enter_read(tensor), tensor.untyped_storage()
        is_first_read, device, is_shareable, trained_numel, copied_bytes = outside
        if is_first_read:
            if entry.lane_step == self.number or (entry.is_parameter or storage.resizable()) is is_shareable:
                return False
            if tensor.device != device or tensor.is_neg() or tensor.is_inference():
                return False
            entry.lane_step = self.number
            self.entries.append(entry)
            self._unchecked -= 0 if entry.is_parameter else entry.size
        if entry is not self.entries[given.slot] or entry.is_shared:
            return False
        if trained_numel:
            base = internals.base_of(tensor)
            if not base.is_leaf or base.numel() > trained_numel:
                return False
            self.trained[id(base)] = base
        if copied_bytes:
            return storage.nbytes() <= copied_bytes
        if given.keeps:
            self._keep(given, tensor, call)
            self.outside_tensors[given.value] = tensor
        return True

    def _keep(self, given: Input, tensor: Tensor, call: Call) -> None:
        witness = self.witnesses[given.value] = Witness()
        if given.outside is None:
            witness.follow_alias(tensor)
        else:
            self._overwrites.take_evidence(witness, self.entries[given.slot], tensor, call.footprint.outputs)
        self.kept[given.value] = tensor.untyped_storage()

    def _copy_shareable(self, call: Call, items: Any) -> None:
        for given in call.inputs:
            if given.keeps and given.outside is not None and given.outside.copied_bytes:
                with unobserved():
                    copy = self.kept[given.value] = items[given.place].untyped_storage().clone()
                self._ledger.enter(copy, Kind.ACTIVATIONS)

    def _before_outside_writes(self, call: Call, headroom: int) -> bool:
        """Protect what other graphs need of the bytes. False if that has made the step leave."""
        targets = []
        for write in call.writes:
            entry = self.entries[write.slot]
            if entry.value is not None or entry.is_parameter or entry.key in self._read_by_others:
                targets += [storage] if (storage := entry()) is not None else []
        if not targets:  # as for running statistics
            return True
        self._is_writing = True
        try:
            self._overwrites.before_writes(targets, headroom)
        finally:
            self._is_writing, self._unchecked = False, 0
        if not self.has_left:
            Recorder(self._pool, self._overwrites).note_writes(targets, Kind.ACTIVATIONS)
        return not self.has_left
