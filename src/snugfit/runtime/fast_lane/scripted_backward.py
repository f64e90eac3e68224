"""Gives autograd its saved tensors by a script, in a backward that no dispatch mode sees."""

from contextlib import nullcontext
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from snugfit.runtime.capture import autograd_quirks
from snugfit.runtime.capture.saved_tensors import modified_in_place
from snugfit.runtime.errors import RecomputeError
from snugfit.runtime.fast_lane.backward_recording import memory_beside
from snugfit.runtime.fast_lane.checked_forward import CheckedForward
from snugfit.runtime.fast_lane.checked_saves import let_go
from snugfit.runtime.fast_lane.script import Replay, Stretch
from snugfit.runtime.memory import rng
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.internals import OpOverload
from snugfit.runtime.pytorch.operators import Args
from snugfit.runtime.pytorch.tensors import Geometry, tensors_in
from snugfit.runtime.tape.records import Handle, Kind

_AS_IT_IS = nullcontext()


def growth_beyond_script(pool: Pool, forward: CheckedForward) -> int:
    """The bytes by which this step's backward may exceed the recorded one's, from what is in memory now."""
    script, entries, growth = forward.script, forward.entries, 0
    recorded = script.backward
    holding = forward.saves.holding(only_read=True)
    now = memory_beside(pool.ledger, [entries[slot] for slot in script.made_slots])
    scheduled = {script.slot_of_value[value] for value in forward.kept}
    for slot in script.made_slots:
        if (storage := entries[slot]()) is not None and slot not in recorded.lasting_slots:
            count = holding.get(slot, 0)
            if internals.tensor_count(storage) > count or not (count or slot in scheduled):
                growth += entries[slot].size
    return growth + now.other - recorded.memory.other + max(0, now.gradients - recorded.memory.gradients)


class SumsInPlace(internals.DispatchMode):
    """Has autograd add gradients in place, as on the general path, for the nodes that it is pushed for."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.add.Tensor and not torch.is_grad_enabled():  # replays have it enabled
            ownership = internals.ownership(args[0])
            if not autograd_quirks.may_run_in_place(func, args, ownership, self._pool):
                problem = (
                    "The limit cannot be met: something holds a gradient that earlier steps added to in "
                    "place, and there is no room for the sum beside it."
                )
                raise self._pool.explained(problem, self._pool.limit + args[0].nbytes)
            func = autograd_quirks.IN_PLACE_VARIANTS[func]
        return func(*args, **(kwargs or {}))


class ScriptedBackward:
    """Runs the script's replays at each read, and frees each value after its last use."""

    def __init__(self, pool: Pool, forward: CheckedForward, growth: int) -> None:
        self._pool, self._growth = pool, growth
        self._calls, self._arguments = forward.script.calls, forward.arguments
        self._reads = iter(forward.script.backward.reads)
        self._kept = forward.kept
        # Tensors on the values that replays read next. A kept value gets one when it is first read.
        self._tensors = forward.outside_tensors
        self._is_autocast = torch.is_autocast_enabled(pool.ledger.device.type)
        self.replay_seconds = 0.0
        self._begin(forward.script.backward.first_stretch, is_replaying=False)

    def _begin(self, stretch: Stretch, is_replaying: bool) -> None:
        ledger = self._pool.ledger
        ledger.timeline.is_replaying = is_replaying
        ledger.timeline.add(stretch.highest)
        ledger.timeline.is_replaying = False
        self._expect(stretch.requested, stretch.held_bytes)

    def _expect(self, size: int, held_bytes: int) -> None:
        if (trimmer := self._pool.trimmer) is not None:
            trimmer.unseen_bytes = held_bytes + self._growth - self._pool.ledger.total
            trimmer.expect(size)

    def unpack(self, handle: Handle) -> Tensor | None:
        """The handle's tensor, or None for one that was saved before the script's first call."""
        if (save := handle.save) is None:
            return None
        read = next(self._reads, None)
        if read is None or read.save is not save:
            raise RecomputeError("autograd asks for saved tensors in another order than in an equal step")
        if not save.is_dropped and internals.counter_of(handle.version_counter) != handle.version:
            raise modified_in_place(handle)
        if read.replays:
            self._run_all(read.replays)
        if read.stretch is not None:
            self._begin(read.stretch, bool(read.replays))
        if not save.is_dropped:
            return let_go(handle) if read.frees else handle.tensor
        assert read.value is not None and handle.geometry is not None
        tensor = self._viewed(read.value, handle.geometry)
        if read.frees:
            del self._tensors[read.value]
            self._kept.pop(read.value, None)
        return tensor

    def _viewed(self, value: int, geometry: Geometry) -> Tensor:
        dtype, size, stride, offset, _, _ = geometry
        if (held := self._tensors.get(value)) is None:
            held = self._tensors[value] = geometry.on(self._kept[value])
        elif held.dtype is not dtype:
            return geometry.on(held.untyped_storage())
        elif held.shape != size or held.stride() != stride or held.storage_offset() != offset:
            return held.as_strided(size, stride, offset)
        return held

    def _run_all(self, replays: list[Replay]) -> None:
        """With gradient mode on, as it was in forward, since a few kernels look at it."""
        started = perf_counter()
        with internals.below_autograd(), internals.no_autocast() if self._is_autocast else _AS_IT_IS:
            internals.set_grad_enabled(True)
            try:
                for replay in replays:
                    self._run(replay)
            finally:
                internals.set_grad_enabled(False)
        self.replay_seconds += perf_counter() - started

    def _run(self, replay: Replay) -> None:
        call, own, tensors = self._calls[replay.call], self._arguments[replay.call], self._tensors
        if self._pool.trimmer is not None:
            self._expect(own.footprint.total, replay.held_bytes)
        originals = {}
        for value in replay.copies:
            original = originals[value] = tensors[value]
            tensors[value] = Geometry.of(original).on(original.untyped_storage().clone())
        items = own.items.copy()
        for given, geometry in zip(call.inputs, own.geometries, strict=True):
            if given.is_replayed:
                items[given.place] = self._viewed(given.value, geometry)
        args, kwargs = (items, {}) if call.nesting is None else call.nesting.unflatten(items)
        if own.random_state is None:
            result = call.operator.kernel(*args, **kwargs)
        else:
            result = rng.redraw(call.operator, tuple(args), kwargs, own.random_state)
        for made in call.results:
            if made.value in replay.keeps:
                tensors[made.value] = result if type(result) is Tensor else tensors_in(result)[made.place]
        for write in call.writes:
            if write.new in replay.keeps:
                tensors[write.new] = tensors[write.old]
        tensors |= originals
        for value in replay.frees:
            del tensors[value]
            self._kept.pop(value, None)

    def finish(self, forward: CheckedForward) -> None:
        """Count the gradients, and give the report what backward is known to have stayed within."""
        pool, recorded = self._pool, forward.script.backward
        self._tensors.clear()
        if pool.trimmer is not None:
            pool.trimmer.unseen_bytes = 0
        pool.ledger.collect()
        gradients = [leaf.grad for leaf in forward.trained.values()]
        pool.ledger.enter_all([each for each in gradients if each is not None], Kind.GRADIENTS)
        peak = list(recorded.peak)
        peak[Kind.ACTIVATIONS] = max(0, peak[Kind.ACTIVATIONS] + self._growth)
        pool.ledger.raise_peak(peak)
        pool.work += recorded.cost
        if pool.ledger.device.type != "cpu":  # the host does not wait for an accelerator's kernels
            self.replay_seconds = recorded.replay_cost
        pool.block.replay_seconds += self.replay_seconds
        dropped = {save.slot: save.module for save in forward.script.saves if save.is_dropped}
        for slot, module in dropped.items():
            pool.block.dropped_by_module[module or ""] += forward.entries[slot].size  # type: ignore[index]
