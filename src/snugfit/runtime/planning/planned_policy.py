"""Tells the pool what to drop: by a plan while the step matches that plan's trace, and otherwise online."""

import copy
import weakref
from collections.abc import Container, Hashable

from torch import UntypedStorage

from snugfit.runtime.errors import BudgetError, RecomputeError
from snugfit.runtime.memory.policy import OnlinePolicy
from snugfit.runtime.planning.cache import Plan, PlanCache
from snugfit.runtime.planning.follower import Follower, Restore
from snugfit.runtime.planning.profile import StepProfile
from snugfit.runtime.planning.trace import StepTrace
from snugfit.runtime.tape.records import Node, SavedValue, Value
from snugfit.runtime.tape.tape import Tape

_LONGEST_TRACE = 2**20


class PlannedPolicy:
    """The pool's `EvictionPolicy`. It adds a mark to the trace for each recorded call and each read.

    Each mark is compared with the current plan's. At the first difference, it changes to another plan that
    matches the step so far, or to the online policy.
    """

    def __init__(self, tape: Tape, policy: OnlinePolicy, trace: StepTrace) -> None:
        self._tape = tape
        self._policy = policy
        self.trace = trace
        self.plans = PlanCache()
        self.plan: Plan | None = None
        self._follower = Follower(policy, 0)

    def begin_step(self, start_state: Hashable) -> None:
        self.plans.collect()
        self.trace.begin(
            self._tape.length, start_state, StepProfile(self._tape) if self.plans.take_profile() else None
        )
        self._follower = Follower(self._policy, self._tape.length)
        self.plan = self.plans.matching(start_state, [])

    def end_step(self, replay_seconds: float | None, limit: int) -> None:
        """Report the step to the plan cache. `replay_seconds` is None if the step failed."""
        plan, trace = self.plan, copy.copy(self.trace)
        self.plan, self._follower = None, Follower(self._policy, 0)
        self.trace.begin(self._tape.length, None)
        if replay_seconds is None:
            return
        if plan is not None and plan.schedule is not None and len(trace.marks) == len(plan.marks):
            self.plans.note_planned(
                plan, sum(plan.schedule.costs[node] for node in trace.replayed if node >= 0)
            )
        elif trace.replayed and self._tape.length > trace.start:
            if trace.profile is not None:
                trace.profile.finish(trace.replayed)
            self.plans.note_online(trace.start_state, trace.marks, replay_seconds, trace.profile, limit)

    def note_node(self, node: Node, sources: list[UntypedStorage], seconds: float) -> None:
        trace = self.trace
        if trace.profile is not None:
            trace.profile.note_node(node, sources, seconds)
        if len(trace.marks) >= _LONGEST_TRACE:  # such as an endless forward, which no plan could serve
            self.end_step(None, 0)
        trace.marks.append(node.footprint.signature)
        if self.plan is not None:
            self._follower.nodes.append(weakref.ref(node))
            self._follow(self.plan, None)

    def read(self, saved_value: SavedValue, position: int, restore: Restore, reserved: int) -> UntypedStorage:
        """The storage that was saved at this position on the tape, replayed if it was dropped."""
        profile, storage = self.trace.profile, None
        self.trace.marks.append(position - self.trace.start)
        if profile is not None:
            profile.before_read(reserved)
        try:
            if self.plan is not None:
                self._follow_into_read(self.plan, restore)
            storage = (
                saved_value.storage if saved_value.storage is not None else restore([saved_value.value])[0]
            )
        finally:
            if profile is not None:
                profile.after_read(saved_value.value, storage)
        return storage

    def _follow_into_read(self, plan: Plan, restore: Restore) -> None:
        try:
            self._follow(plan, restore)
        except (BudgetError, RecomputeError):  # the read itself may succeed where the plan's replay failed
            self._abandon_plan()

    def _follow(self, plan: Plan, restore: Restore | None) -> None:
        marks, trace_index = self.trace.marks, len(self.trace.marks)
        if trace_index > len(plan.marks) or plan.marks[trace_index - 1] != marks[-1]:
            self._switch_plan()
        if self.plan is not None and self.plan.schedule is not None:
            for action in self.plan.schedule.actions.get(trace_index, ()):
                self._follower.follow(action, restore)

    def _switch_plan(self) -> None:
        """Change to a plan that matches the trace so far, if any, and catch up on its actions."""
        self._abandon_plan()
        self.plan = self.plans.matching(self.trace.start_state, self.trace.marks)
        if self.plan is not None and self.plan.schedule is not None:
            for trace_index in range(len(self.trace.marks)):
                for action in self.plan.schedule.actions.get(trace_index, ()):
                    self._follower.follow(action, None)

    def _abandon_plan(self) -> None:
        self.plan = None
        self._follower.release_all()

    def release_holds(self) -> None:
        """Free what only the plan holds."""
        self._follower.release_all()

    def choose(self, needed_soon: Container[Value]) -> SavedValue | None:
        if self.plan is None:
            return self._policy.choose(needed_soon)
        saved_value = self._follower.choose(needed_soon) or self._policy.choose(needed_soon)
        if saved_value is not None:
            self._follower.release(saved_value)
        return saved_value
