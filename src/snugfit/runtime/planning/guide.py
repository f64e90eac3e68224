"""Tells the pool what to drop: by a plan while the block keeps to its route, and otherwise online.

A block's *route* has a mark for each tick of its clock: a recorded call's signature, or what is being read.
"""

import copy
import weakref
from collections.abc import Container, Hashable

from torch import UntypedStorage

from snugfit.runtime.planning.follower import Follower, Restore
from snugfit.runtime.planning.plans import Plan, Plans
from snugfit.runtime.planning.survey import Survey
from snugfit.runtime.planning.trace import StepTrace
from snugfit.runtime.policy import OnlinePolicy
from snugfit.runtime.records import Claim, Node, Value
from snugfit.runtime.refusal import BudgetError, Lost
from snugfit.runtime.tape import Tape

_LONGEST_ROUTE = 2**20


class Guide:
    def __init__(self, tape: Tape, policy: OnlinePolicy, trace: StepTrace) -> None:
        self._tape = tape
        self._policy = policy
        self.trace = trace
        self.plans = Plans()
        self.plan: Plan | None = None
        self._follower = Follower(policy, 0)

    def begin_step(self, setting: Hashable) -> None:
        self.plans.collect()
        self.trace.begin(self._tape.length, setting, Survey(self._tape) if self.plans.take_survey() else None)
        self._follower = Follower(self._policy, self._tape.length)
        self.plan = self.plans.matching(setting, [])

    def end_step(self, replay_seconds: float | None, limit: int) -> None:
        """`replay_seconds` is None if the step failed."""
        plan, trace = self.plan, copy.copy(self.trace)
        self.plan, self._follower = None, Follower(self._policy, 0)
        self.trace.begin(self._tape.length, None)
        if replay_seconds is None:
            return
        if plan is not None and plan.script is not None and len(trace.marks) == len(plan.route):
            self.plans.note_planned(
                plan, sum(plan.script.costs[node] for node in trace.replayed if node >= 0)
            )
        elif trace.replayed and self._tape.length > trace.start:
            if trace.survey is not None:
                trace.survey.finish(trace.replayed)
            self.plans.note_online(trace.setting, trace.marks, replay_seconds, trace.survey, limit)

    def note_node(self, node: Node, sources: list[UntypedStorage], seconds: float) -> None:
        trace = self.trace
        if trace.survey is not None:
            trace.survey.note_node(node, sources, seconds)
        if len(trace.marks) >= _LONGEST_ROUTE:  # such as an endless forward, which no plan could serve
            self.end_step(None, 0)
        trace.marks.append(node.footprint.signature)
        if self.plan is not None:
            self._follower.nodes.append(weakref.ref(node))
            self._follow(self.plan, None)

    def read(self, claim: Claim, position: int, restore: Restore, reserved: int) -> UntypedStorage:
        """The bytes that were saved at this position on the tape."""
        survey, storage = self.trace.survey, None
        self.trace.marks.append(position - self.trace.start)
        if survey is not None:
            survey.before_read(reserved)
        try:
            if self.plan is not None:
                self._follow_into_read(self.plan, restore)
            storage = claim.storage if claim.storage is not None else restore([claim.value])[0]
        finally:
            if survey is not None:
                survey.after_read(claim.value, storage)
        return storage

    def _follow_into_read(self, plan: Plan, restore: Restore) -> None:
        try:
            self._follow(plan, restore)
        except (BudgetError, Lost):  # what is really needed may still fit, and its weights be there
            self._abandon_plan()

    def _follow(self, plan: Plan, restore: Restore | None) -> None:
        route, clock = self.trace.marks, len(self.trace.marks)
        if clock > len(plan.route) or plan.route[clock - 1] != route[-1]:
            self._switch()
        if self.plan is not None and self.plan.script is not None:
            for cue in self.plan.script.cues.get(clock, ()):
                self._follower.follow(cue, restore)

    def _switch(self) -> None:
        self._abandon_plan()
        self.plan = self.plans.matching(self.trace.setting, self.trace.marks)
        if self.plan is not None and self.plan.script is not None:
            for clock in range(len(self.trace.marks)):
                for cue in self.plan.script.cues.get(clock, ()):
                    self._follower.follow(cue, None)

    def _abandon_plan(self) -> None:
        self.plan = None
        self._follower.let_go()

    def release_holds(self) -> None:
        """Free what only the plan holds."""
        self._follower.let_go()

    def choose(self, needed_soon: Container[Value]) -> Claim | None:
        if self.plan is None:
            return self._policy.choose(needed_soon)
        claim = self._follower.choose(needed_soon) or self._policy.choose(needed_soon)
        if claim is not None:
            self._follower.let_go_of(claim)
        return claim
