"""Decides when one backward has replayed so much that its limit counts as not met."""

from snugfit.runtime.errors import BudgetError
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.tape.records import Node
from snugfit.sizes import format_size

# Near the lowest possible limit, replays grow with the square of the depth. Backward may replay this many
# operators for each that it has passed, each distinct one a few times more, and a fixed allowance on top.
_PER_OPERATOR_PASSED = 64
_STARTING_PASSES = 4
_ALLOWANCE = 4000
# One restore has stopped making progress if it finds the same schedule, or any schedule, too often.
_MOST_EQUAL_PLANS = 3
_MOST_PLANS = 64


class ReplayLimiter:
    """Counts the replays of one backward, and raises `BudgetError` where they would go on for too long."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._per_operator = _PER_OPERATOR_PASSED * pool.backend.replay_share
        self._start = self._reached = pool.online.cursor
        self._replayed = 0
        self._distinct: set[int] = set()
        self._plans: list[list[int]] = []  # of the running restore

    def note_restore(self) -> None:
        cursor = self._pool.online.cursor
        self._start, self._reached = max(self._start, cursor), min(self._reached, cursor)
        self._plans.clear()

    def note_plan(self, schedule: list[Node]) -> None:
        self._plans.append(plan := [node.position for node in schedule])
        if self._plans.count(plan) > _MOST_EQUAL_PLANS or len(self._plans) > _MOST_PLANS:
            raise self._refusal()

    def note_replay(self, node: Node) -> None:
        if not self._per_operator:  # a trial asks whether the step fits with no replay at all
            raise self._refusal()
        self._replayed += 1
        self._distinct.add(node.position)
        if self._replayed <= _ALLOWANCE:
            return
        earned = self._per_operator * (self._start - self._reached) + _STARTING_PASSES * len(self._distinct)
        if self._replayed > earned + _ALLOWANCE:
            raise self._refusal()

    def _refusal(self) -> BudgetError:
        limit = self._pool.limit
        problem = (
            f"The limit of {format_size(limit)} cannot be met: it leaves so little room that backward has "
            "recomputed the same tensors over and over."
        )
        return self._pool.explained(problem, limit + 1)
