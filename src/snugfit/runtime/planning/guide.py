"""Tells the pool what to drop: by a plan while the block keeps to its route, and otherwise online.

A block's *route* has a mark for each tick of its clock: a recorded call's signature, or what is being read.
"""

import weakref
from collections.abc import Container, Hashable

from torch import UntypedStorage

from snugfit.runtime.planning.follower import Follower, Restore
from snugfit.runtime.planning.plans import Plan, Plans
from snugfit.runtime.planning.survey import Survey
from snugfit.runtime.policy import OnlinePolicy
from snugfit.runtime.refusal import BudgetError, Lost
from snugfit.runtime.tape import Claim, Node, Tape, Value

_LONGEST_ROUTE = 2**20


class Guide:
    def __init__(self, tape: Tape, policy: OnlinePolicy) -> None:
        self._tape = tape
        self._policy = policy
        self.plans = Plans()
        self.survey: Survey | None = None
        self.plan: Plan | None = None
        self._follower = Follower(policy, 0)
        self._setting: Hashable = None
        self._route: list[int] = []
        self._start = 0
        self.replayed: list[int] = []  # nodes, counted from the start of the block

    def begin_block(self, setting: Hashable) -> None:
        self._setting, self._route, self._start, self.replayed = setting, [], self._tape.length, []
        self._follower = Follower(self._policy, self._start)
        self.plans.collect()
        self.plan = self.plans.matching(setting, self._route)
        if self.plans.take_survey():
            self.survey = Survey(self._tape)
            self._tape.ledger.on_forget = self.survey.note_freed

    def end_block(self, replay_seconds: float | None, limit: int) -> None:
        """`replay_seconds` is None if the block failed."""
        plan, survey, route = self.plan, self.survey, self._route
        self.plan = self.survey = self._tape.ledger.on_forget = None
        self._follower, self._route = Follower(self._policy, 0), []
        if replay_seconds is None:
            return
        if plan is not None and plan.script is not None and len(route) == len(plan.route):
            self.plans.note_planned(plan, sum(plan.script.costs[node] for node in self.replayed if node >= 0))
        elif self.replayed and self._tape.length > self._start:
            if survey is not None:
                survey.finish(self.replayed)
            self.plans.note_online(self._setting, route, replay_seconds, survey, limit)

    def note_node(self, node: Node, sources: list[UntypedStorage], seconds: float) -> None:
        if self.survey is not None:
            self.survey.note_node(node, sources, seconds)
        if len(self._route) >= _LONGEST_ROUTE:  # such as an endless forward, which no plan could serve
            self.end_block(None, 0)
            self.replayed.clear()
        self._route.append(node.footprint.signature)
        if self.plan is not None:
            self._follower.nodes.append(weakref.ref(node))
            self._follow(self.plan, None)

    def read(self, claim: Claim, position: int, restore: Restore, reserved: int) -> UntypedStorage:
        """The bytes that were saved at this position on the tape."""
        survey, storage = self.survey, None
        self._route.append(position - self._start)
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

    def note_replay(self, node: Node) -> None:
        self.replayed.append(node.position - self._start)

    def _follow(self, plan: Plan, restore: Restore | None) -> None:
        route, clock = self._route, len(self._route)
        if clock > len(plan.route) or plan.route[clock - 1] != route[-1]:
            self._switch()
        if self.plan is not None and self.plan.script is not None:
            for cue in self.plan.script.cues.get(clock, ()):
                self._follower.follow(cue, restore)

    def _switch(self) -> None:
        self._abandon_plan()
        self.plan = self.plans.matching(self._setting, self._route)
        if self.plan is not None and self.plan.script is not None:
            for clock in range(len(self._route)):
                for cue in self.plan.script.cues.get(clock, ()):
                    self._follower.follow(cue, None)

    def _abandon_plan(self) -> None:
        self.plan = None
        self._follower.let_go()

    def let_go(self) -> None:
        """Free what only the plan holds."""
        self._follower.let_go()

    def choose(self, needed_soon: Container[Value]) -> Claim | None:
        if self.plan is None:
            return self._policy.choose(needed_soon)
        claim = self._follower.choose(needed_soon) or self._policy.choose(needed_soon)
        if claim is not None:
            self._follower.let_go_of(claim)
        return claim
