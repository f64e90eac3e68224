"""One step that follows a script: its checked forward, its backward, and leaving at any point before that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from snugfit.runtime.fast_lane.checked_forward import CheckedForward
from snugfit.runtime.fast_lane.graph import SplitGraph, nodes_from, place_of
from snugfit.runtime.fast_lane.handover import Handover
from snugfit.runtime.fast_lane.parts import BackwardCall, Parts
from snugfit.runtime.fast_lane.script import Script
from snugfit.runtime.fast_lane.scripted_backward import (
    ScriptedBackward,
    SumsInPlace,
    growth_beyond_script,
)
from snugfit.runtime.fast_lane.scripting import NoScript
from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.tensors import unobserved
from snugfit.runtime.tape.records import Handle, Kind

_OUT_OF_MEMORY_NOTE = (
    "This was in a backward that repeated an earlier one with no dispatch mode, so snugfit could not drop "
    "more and try again. The next step can. A lower limit leaves the device more to spare."
)


class Following:
    """`left_because` is None while the step is in the lane, and stays so if it ends there.

    After the script's last call the general path runs the rest of forward, and then that part of backward.
    Until backward reaches the script's own nodes, the step can still be handed over.
    """

    def __init__(self, parts: Parts, script: Script, on_close: Callable[[], None]) -> None:
        self._parts, self._pool, self._on_close = parts, parts.pool, on_close
        self.forward = CheckedForward(
            script, parts.pool, parts.overwrites, parts.interceptor, self.abandon, self._end_forward
        )
        self.left_because: str | None = None
        self.has_failed = False
        self._has_ended_forward = False
        self._backward: ScriptedBackward | None = None
        parts.planned_policy.end_step(None, 0)  # the script replaces any plan
        parts.interceptor.checked = self.forward.dispatch
        parts.saved_tensors.checked_pack = self.forward.saves.pack
        parts.saved_tensors.scripted_unpack = self._unpack_early

    def _stop_checking(self) -> None:
        pool, forward = self._pool, self.forward
        if self._parts.interceptor.checked is None:
            return
        self._parts.interceptor.checked = self._parts.saved_tensors.checked_pack = None
        pool.work += forward.script.cost * len(forward.arguments) / len(forward.script.calls)

    def _end_forward(self) -> None:
        """Leave the script's places on the tape free, in case it is handed over."""
        tape, script = self._pool.tape, self.forward.script
        self._stop_checking()
        self._has_ended_forward = True
        tape.length, tape.cost = self.forward.start + script.length, self.forward.start_cost + script.cost

    def _close(self) -> None:
        """Hand what is left of the step to the general path, and hold nothing more."""
        forward = self.forward
        self._stop_checking()
        forward.has_left, self._parts.saved_tensors.scripted_unpack = True, None
        try:
            forward.saves.detach()
            with unobserved():
                if self._backward is None or self.has_failed:
                    Handover(self._pool, self._parts.saved_tensors, forward).run()
                else:
                    for _, handle in forward.saves.live():
                        handle.save = None
                        self._parts.saved_tensors.note_input(handle)
        finally:
            forward.clear()
            self._on_close()

    def abandon(self, reason: str) -> bool:
        """Leave the script. False if the step has left already, or is past the point where it can."""
        with self._pool.lock:
            if self.forward.has_left or self._backward is not None:
                return False
            self.left_because = reason
            self._close()
            return True

    def interrupt(self, reason: str) -> None:
        if not self._has_ended_forward:
            self.abandon(reason)

    def uses(self, storage: UntypedStorage) -> bool:
        return self.forward.depends_on(storage)

    is_harmed_by_write = uses

    def saved_bytes(self) -> tuple[int, int]:
        """Of the replayable storages that only autograd needs: the bytes that handles hold, and all."""
        forward = self.forward
        if forward.has_left:
            return 0, 0
        holding, held, saved = forward.saves.holding(only_read=False), 0, 0
        for slot in {save.slot for save, _ in forward.saves.live() if save.module is not None}:
            if slot is not None and slot < len(forward.entries):
                entry, count = forward.entries[slot], holding.get(slot, 0)
                if (storage := entry()) is None or internals.tensor_count(storage) == count:
                    held, saved = held + entry.size * bool(count), saved + entry.size
        return held, saved

    def _unpack_early(self, handle: Handle) -> None:
        if handle.save is not None and handle.tensor is None:
            self.abandon("a saved tensor is read before the script's backward")

    def _checked(self, args: Any, kwargs: Any) -> BackwardCall:
        forward, recorded = self.forward, self.forward.script.backward
        if forward.has_left or not self._has_ended_forward:
            raise NoScript("backward comes sooner than in the recorded step")
        numbers = range(forward.first_node, forward.first_node + forward.script.calls[-1].nodes_before)
        found = BackwardCall.of(self._parts, args, kwargs, numbers, list(forward.trained.values()))
        if found.settings != recorded.settings:
            raise NoScript("a setting of PyTorch's kernels has changed")
        if found.has_gradient != recorded.has_gradient:
            raise NoScript("other weights have gradients than in the recorded step")
        return found

    def backward(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        interceptor = self._parts.interceptor
        try:
            with internals.no_torch_function():
                graph = self._checked(args, kwargs).graph
        except NoScript as error:
            self.abandon(str(error))
        if self.forward.has_left:
            return run(*args, **kwargs)
        try:
            with graph:
                graph.run_under(interceptor, graph.later)
                graph.watch(lambda: self._on_reaching_script(graph))
                internals.pop_dispatch_mode()
                return run(*args, **kwargs)
        except BaseException as error:
            self.has_failed = self._backward is not None
            self.left_because = self.left_because or "backward raised an error"
            if self.has_failed and isinstance(error, torch.OutOfMemoryError):
                error.add_note(_OUT_OF_MEMORY_NOTE)
            raise
        finally:
            self._parts.restore_mode()
            self._end_backward()

    def _end_backward(self) -> None:
        self._parts.interceptor.is_after_backward = True
        with self._pool.lock, internals.no_torch_function():
            if self._backward is None:
                self.abandon(self.left_because or "backward did not reach the script's part of the graph")
                return
            self._backward.finish(self.forward)
            self.forward.script.replay_seconds += self._backward.replay_seconds
            self._close()

    def _on_reaching_script(self, graph: SplitGraph) -> None:
        with self._pool.lock, internals.no_torch_function():
            if not self.forward.has_left and (reason := self._begin_scripted_backward(graph)) is not None:
                self.abandon(reason)
            if self._backward is None:
                graph.run_under(self._parts.interceptor, nodes_from(graph.entrances), and_this_node=True)

    def _begin_scripted_backward(self, graph: SplitGraph) -> str | None:
        """Gives the reason why that is not safe, if there is one."""
        pool, forward, recorded = self._pool, self.forward, self.forward.script.backward
        if graph.flows != recorded.flows or not graph.has_plain_flows:
            return "backward enters the graph otherwise than in the recorded step"
        for value in recorded.sources:
            witness, storage = forward.witnesses.get(value), forward.kept[value]
            if witness is not None and (
                pool.ledger.enter(storage, Kind.INPUTS).is_shared or not witness.is_intact(storage)
            ):
                return "a tensor that forward read has been overwritten"
        growth = growth_beyond_script(pool, forward)
        if pool.oom_headroom or sum(recorded.peak) + growth > forward.script.most_bytes:
            return "more memory is in use than in the recorded step"
        if places := recorded.nodes_that_sum_in_place:
            nodes = [n for n in nodes_from(graph.entrances) if place_of(n, forward.first_node) in places]
            if len(nodes) != len(places):
                return "the graph differs from the recorded step's"
            graph.run_under(SumsInPlace(pool), nodes, and_this_node=internals.running_node() in nodes)
        for value in forward.kept.keys() - recorded.sources:
            del forward.kept[value]
            forward.outside_tensors.pop(value, None)
        self._backward = ScriptedBackward(pool, forward, growth)
        self._parts.saved_tensors.scripted_unpack = self._backward.unpack
        return None
