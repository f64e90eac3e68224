"""One step on the general path, from which a script is made if that is possible."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, UntypedStorage

from snugfit.runtime.fast_lane.backward_recording import BackwardRecording
from snugfit.runtime.fast_lane.forward_recording import ForwardRecording
from snugfit.runtime.fast_lane.graph import SplitGraph, leaves_of, nodes_from
from snugfit.runtime.fast_lane.parts import BackwardCall, Parts
from snugfit.runtime.fast_lane.script import Script
from snugfit.runtime.fast_lane.scripting import NoScript, make_script
from snugfit.runtime.pytorch import hooks, internals
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.sizing.footprint import Footprint
from snugfit.runtime.tape.records import Node

# The nodes after a script each need a hook, so a script must cover at least this share of forward's calls.
_LEAST_SHARE = 1 / 2


class Recording:
    """The dispatch mode's `Watcher`. In the end it has a `script`, or a `failure` that says why not."""

    def __init__(self, parts: Parts, start_state: Hashable, on_false_start: Callable[[], None]) -> None:
        """`on_false_start` is called if the first call cannot begin a script."""
        self._parts, self._start_state, self._on_false_start = parts, start_state, on_false_start
        self.forward = ForwardRecording(parts.pool, parts.saved_tensors.pack)
        self._backward: BackwardRecording | None = None
        self.script: Script | None = None
        self.failure: str | None = None
        parts.interceptor.watcher, parts.pool.highest_request = self, 0

    def abandon(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.forward.stop(reason)
        self._parts.disconnect_lane()

    def interrupt(self, reason: str) -> None:
        self.forward.stop(reason)

    def uses(self, storage: UntypedStorage) -> bool:
        return self.forward.slot_of(storage) is not None

    def is_harmed_by_write(self, storage: UntypedStorage) -> bool:
        """Until forward stops, `ForwardRecording` judges each write itself."""
        return self.forward.stopped_by is not None and self.uses(storage)

    def note_view(self, operator: Operator, args: Args) -> None:
        self.forward.note_view(operator, args)

    def before_call(
        self,
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        inputs: list[Tensor],
        footprint: Footprint,
        node: Node | None,
        sources: list[UntypedStorage] | None,
    ) -> None:
        if self._backward is not None:
            self._backward.note_call(operator, args, footprint)
            return
        was_running = self.forward.stopped_by is None
        self.forward.before_call(operator, args, kwargs, inputs, footprint, node, sources)
        if not was_running or (reason := self.forward.stopped_by) is None:
            return
        if not self.forward.calls:
            self._parts.disconnect_lane()
            self._on_false_start()
        elif any(
            self.uses(tensor.untyped_storage())
            for tensor in operator.written(args, kwargs)
            if footprint.is_dense
        ):
            self.abandon(reason)

    def after_call(self, outputs: list[Tensor], node: Node | None) -> None:
        self.forward.after_call(outputs, node)

    def backward(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        forward, pool = self.forward, self._parts.pool
        self.forward.stop("backward begins")
        try:
            with internals.no_torch_function():
                call = self._checked(args, kwargs)
        except NoScript as error:
            self.abandon(str(error))
        if self.failure is not None:
            return run(*args, **kwargs)
        live_slots = {slot for slot, entry in enumerate(forward.entries) if entry() is not None}
        try:
            with call.graph as graph:
                graph.watch(lambda: self._on_reaching_script(graph))
                result = run(*args, **kwargs)
        except BaseException:
            self.abandon("backward raised an error")
            raise
        self._parts.disconnect_lane()
        if self.failure is None and self._backward is not None:
            beginning = call.settings, call.has_gradient, graph.flows
            had_plan = self._parts.planned_policy.plan is not None
            try:
                with pool.lock:
                    self.script = make_script(
                        pool, forward, self._backward, self._start_state, live_slots, beginning, had_plan
                    )
            except NoScript as error:
                self.failure = str(error)
        return result

    def _checked(self, args: Any, kwargs: Any) -> BackwardCall:
        forward, tape = self.forward, self._parts.pool.tape
        covered = sum(call.node_switches is not None for call in forward.calls)
        if self.failure is not None or not covered or covered < _LEAST_SHARE * (tape.length - forward.start):
            raise NoScript(self.failure or forward.stopped_by)
        numbers = range(forward.first_node, forward.first_node + forward.calls[-1].nodes_before)
        call = BackwardCall.of(self._parts, args, kwargs, numbers, list(forward.trained.values()))
        scripted = nodes_from(call.graph.entrances)
        if any(internals.function_of(node) or "CppNode" in node.name() for node in scripted):
            raise NoScript("the graph has a custom Function")
        if any(id(leaf) not in forward.trained for leaf in leaves_of(scripted)):
            raise NoScript("a tensor that forward made is set to require gradients")
        if any(
            hooks.node_has_hooks(node) for node in (*scripted, *call.graph.later) if not node.next_functions
        ):
            raise NoScript("a weight has a gradient hook")
        return call

    def _on_reaching_script(self, graph: SplitGraph) -> None:
        parts = self._parts
        if not graph.has_plain_flows:
            self.abandon("a gradient is sparse or computed in tiles")
        if self.failure is None:
            with parts.pool.lock:
                self._backward = BackwardRecording(parts.pool, self.forward)
            parts.saved_tensors.read_watcher = parts.planned_policy.trace.listener = self._backward
