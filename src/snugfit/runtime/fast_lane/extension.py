"""Decides for each step whether to follow a script, to record one, or neither."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, UntypedStorage

from snugfit.runtime.capture.dispatch_mode import UNCHECKED
from snugfit.runtime.fast_lane.checked_forward import is_first_call_of
from snugfit.runtime.fast_lane.following import Following
from snugfit.runtime.fast_lane.parts import Parts
from snugfit.runtime.fast_lane.recording import Recording
from snugfit.runtime.fast_lane.script import Script
from snugfit.runtime.memory.block import Extension
from snugfit.runtime.pytorch import hooks, internals
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.patches import patched
from snugfit.runtime.tape.records import Handle

_MOST_SCRIPTS = 8
_MOST_MISSES = 2
# A step's report gives its script's peak, so a script serves no batch below this share of its own.
_SMALLEST_SHARE = 1 / 2
# After this many recordings that have served no step, the steps between recordings double each time.
_FREE_RECORDINGS, _LONGEST_WAIT = 4, 256
_SECONDS_SAVED_PER_LINE = 1e-4  # in forward and backward together
_LONGEST_PAUSE = 1.0  # estimated seconds of a forward during which Python's collector is off
_NO_BACKWARD = "the block has no backward"
_FIRST_STEP = "no step like it has been recorded yet"


class FastLane(Extension):
    """Keeps a budget's scripts. It is the block's `Lane`, and a `Reader` that hears of writes.

    A step runs from its first call with gradients enabled to the end of the next backward. `why_not` says why
    the block's latest step took the general path, and is None if it followed a script.
    """

    def __init__(
        self, parts: Parts, start_state: Callable[[], Hashable], obstacle: Callable[[], str | None]
    ) -> None:
        self._parts, self._pool, self._interceptor = parts, parts.pool, parts.interceptor
        self._start_state, self._obstacle = start_state, obstacle
        self.scripts: list[Script] = []  # the last used first
        self.why_not: str | None = _NO_BACKWARD
        self._step: Following | Recording | None = None
        self._reason: str | None = None  # why the running step is on the general path, once it has begun
        self._last_failure = _FIRST_STEP
        self._hook_count = self._plan_count = 0
        self._has_paused_collector = False
        self._wasted_recordings, self._steps_to_wait = 0, 1  # a first step is often the only one
        parts.overwrites.readers.append(self)

    @contextmanager
    def installed(self) -> Iterator[None]:
        self.why_not = self._obstacle()
        if self.why_not is not None:
            yield
            return
        self.why_not, self._pool.block.lane = _NO_BACKWARD, self
        with ExitStack() as stack:
            stack.enter_context(patched(*internals.BACKWARD_ENTRY, self._backward))
            stack.enter_context(patched(Tensor, "retain_grad", self._retain_grad))
            # Ctrl-C may cut a step's own setup or cleanup short. Each of these runs even if another fails.
            stack.callback(self.resume_collector)
            stack.callback(self._parts.restore_mode)
            stack.callback(self._parts.disconnect_lane)
            stack.callback(self._end_block)
            self._await_step()
            yield

    def resume_collector(self) -> None:
        if self._has_paused_collector:
            gc.enable()
            self._has_paused_collector = False

    def _await_step(self) -> None:
        self._step = self._reason = None
        self._interceptor.on_first_call = self._begin_step

    def _end_block(self) -> None:
        self._interceptor.on_first_call = None
        self._abandon("the block ends before backward")
        if self.why_not == _NO_BACKWARD and self._reason is not None:
            self._count_step()
        self._step = None

    def _abandon(self, reason: str) -> None:
        if self._step is not None:
            self._step.abandon(reason)

    def _begin_step(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Given a step's first call. The result is `UNCHECKED` unless the call has run by a script."""
        self._interceptor.on_first_call, state = None, self._start_state()
        self._forget_stale_scripts()
        self._reason = self._obstacle_now()
        if self._reason is not None:
            return UNCHECKED
        self._reason = self._last_failure
        if (script := self._script_for(state, operator, args, kwargs)) is not None:
            self._step = Following(self._parts, script, self.resume_collector)
            # The collector would go through the step's records many times, and they all die with backward.
            if gc.isenabled() and script.cost < _LONGEST_PAUSE:
                self._has_paused_collector = True
                gc.disable()
            return self._step.forward.dispatch(operator.func, (), args, kwargs)
        if not self._steps_to_wait:
            self._step = Recording(self._parts, state, on_false_start=self._await_step)
        return UNCHECKED

    def _forget_stale_scripts(self) -> None:
        plans = self._parts.planned_policy.plans
        if self._hook_count != hooks.registered_so_far() and self.scripts:
            self.scripts, self._last_failure = [], "a hook has been registered since the last step"
        if self._plan_count != plans.found:
            self.scripts = [each for each in self.scripts if each.had_plan or not each.backward.replay_cost]
            self._steps_to_wait = 0
        self._hook_count, self._plan_count = hooks.registered_so_far(), plans.found

    def _obstacle_now(self) -> str | None:
        if any(self._pool.tape.saved_values):
            return "an earlier graph still waits for its backward"
        if self._pool.future_state_bytes:
            return "the optimizer has no state yet"
        if self._pool.oom_headroom:
            return "the device has run out of memory below the limit"
        if self._pool.verification.checks_whole_step and any(
            each.backward.replay_cost for each in self.scripts
        ):
            return "its replays are being verified"
        if self._parts.planned_policy.trace.profile is not None:
            return "the step is being timed for a plan"
        return None

    def _script_for(self, state: Hashable, operator: Operator, args: Args, kwargs: Kwargs) -> Script | None:
        """The closest in size. One for a much larger batch would replay more than the general path saves."""
        best, best_share = None, _SMALLEST_SHARE
        for script in self.scripts:
            if script.start_state == state:
                share = is_first_call_of(script, operator.func, args, kwargs, self._pool)
                needless = share * (1 - share) * script.backward.replay_cost
                if share > best_share and needless <= _SECONDS_SAVED_PER_LINE * len(script.lines):
                    best, best_share = script, share
        return best

    def _backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._interceptor.is_active() or internals.backward_id() >= 0:
            return run(*args, **kwargs)
        self._interceptor.on_first_call = None
        try:
            if self._step is None:
                return run(*args, **kwargs)
            if self._hook_count != hooks.registered_so_far():
                # A custom Function gets hooks of snugfit's own, and has then stopped the recording.
                stopped_by = self._step.forward.stopped_by if isinstance(self._step, Recording) else None
                self._step.abandon(stopped_by or "a hook was registered during the step")
            return self._step.backward(run, args, kwargs)
        finally:
            self._count_step()
            self._await_step()

    def _count_step(self) -> None:
        step, self.why_not = self._step, self._reason or "its forward ran before the block"
        self._steps_to_wait = max(0, self._steps_to_wait - 1)
        if isinstance(step, Following):
            self._note_following(step)
        elif isinstance(step, Recording):
            self._wasted_recordings += 1
            excess = min(self._wasted_recordings - _FREE_RECORDINGS, _LONGEST_WAIT.bit_length() - 1)
            self._steps_to_wait = 2**excess if excess >= 0 else 0
            if step.script is not None:
                self.scripts = [step.script, *self.scripts[: _MOST_SCRIPTS - 1]]
            self.why_not = step.failure or self.why_not
            self._last_failure = step.failure or _FIRST_STEP

    def _note_following(self, step: Following) -> None:
        script, plans = step.forward.script, self._parts.planned_policy.plans
        self.why_not = step.left_because
        self.scripts = [each for each in self.scripts if each is not script]
        script.misses = 0 if step.left_because is None else script.misses + 1
        if script.misses < _MOST_MISSES and not step.has_failed:
            self.scripts.insert(0, script)
        if step.left_because is not None:
            self._last_failure = step.left_because
            return
        self._wasted_recordings = self._steps_to_wait = 0
        self._last_failure = _FIRST_STEP
        is_dear = script.backward.replay_cost and script.replay_seconds >= plans.search_seconds
        if is_dear and not (script.had_plan or script.has_asked_for_plan):
            script.has_asked_for_plan = True
            plans.ask_for_search()

    def _retain_grad(self, retain: Callable[..., Any], tensor: Tensor) -> Any:
        self._abandon("retain_grad is called")
        return retain(tensor)

    def interrupt(self, reason: str) -> None:
        if self._step is not None:
            self._step.interrupt(reason)

    def give_way(self) -> bool:
        return isinstance(self._step, Following) and self._step.abandon("the general path needed its memory")

    def saved_bytes(self) -> tuple[int, int]:
        return self._step.saved_bytes() if isinstance(self._step, Following) else (0, 0)

    def after_save(self, tensor: Tensor, handle: Handle) -> None:
        if isinstance(self._step, Recording):
            self._step.forward.note_save(tensor, handle)

    def before_update(self) -> None:
        if self._pool.block.lane is self and internals.backward_id() < 0:
            self._abandon("an update comes before backward")
            if self.why_not == _NO_BACKWARD and self._reason is not None:
                self._count_step()
            self._await_step()

    def storages(self) -> tuple[()]:
        """These are asked for only as a step or an update begins, when no step is running."""
        return ()

    def before_write(self, storage: UntypedStorage, headroom: int) -> None:
        if self._step is not None and self._step.is_harmed_by_write(storage):
            self._step.abandon("a tensor that forward read is overwritten")

    def before_sharing(self, storage: UntypedStorage) -> None:
        if self._step is not None and self._step.uses(storage):
            self._step.abandon(
                "a tensor is handed to NumPy, a custom Function or a kernel, or given new .data"
            )

    def before_release(self, storage: UntypedStorage) -> None:
        self.before_sharing(storage)

    def before_block_ends(self) -> None:
        """No step is left by then."""
