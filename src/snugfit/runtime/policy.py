"""The online policy: which saved value to drop next.

It follows Kirisame et al., *Dynamic Tensor Rematerialization* (ICLR 2021): drop what is cheapest to restore
per byte and needed last, counting in the cost the dropped neighbours on both sides, which spaces the kept
values out. Backward reads handles in the reverse of their order, so "needed last" is known, not guessed.
"""

import heapq
import weakref
from bisect import bisect_right
from collections.abc import Container

from snugfit.runtime import internals
from snugfit.runtime.tape import Claim, Node, Tape, Value


class OnlinePolicy:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._heap: list[tuple[float, int, weakref.ref[Claim]]] = []
        self._changes_until_stale = 0
        self.cursor = 0  # the place on the tape that forward or backward has reached

    def note_change(self) -> None:
        self._changes_until_stale -= 1

    def choose(self, needed_soon: Container[Value]) -> Claim | None:
        """The best claim to drop, or None if no claim outside `needed_soon` would free anything."""
        if self._changes_until_stale > 0 and (claim := self._pop(needed_soon)) is not None:
            return claim
        claims = [claim for claim in self._tape.claims if self._can_drop(claim, needed_soon)]
        self._heap = [(self._score(claim), order, weakref.ref(claim)) for order, claim in enumerate(claims)]
        heapq.heapify(self._heap)
        # Scoring everything once per fraction of the claims keeps the work per drop constant.
        self._changes_until_stale = len(claims) // 4
        return self._pop(needed_soon)

    def _pop(self, needed_soon: Container[Value]) -> Claim | None:
        while self._heap:
            _, order, ref = heapq.heappop(self._heap)
            claim = ref()
            if claim is None or not self._can_drop(claim, needed_soon):
                continue
            score = self._score(claim)  # a neighbour may have been dropped since
            if not self._heap or score <= self._heap[0][0]:
                return claim
            heapq.heappush(self._heap, (score, order, ref))
        return None

    def _can_drop(self, claim: Claim, needed_soon: Container[Value]) -> bool:
        storage, value = claim.storage, claim.value
        return (
            storage is not None
            and value.node is not None
            and value.size > 0
            and value not in needed_soon
            and internals.tensors_on(storage) == 0
            and self._tape.trusted_storage(value) is not None
        )

    def _score(self, claim: Claim) -> float:
        value = claim.value
        cost = _cost_to_restore(value) + self._cost_of_dependants(value)
        return cost / (value.size * self._distance(claim))

    def _distance(self, claim: Claim) -> int:
        """Operators until backward next reads the claim."""
        # An operator saves its inputs at one position and its outputs at the next.
        upcoming = bisect_right(claim.positions, self.cursor + 1)
        if upcoming == 0:
            return self._tape.length  # only a retained graph still wants it
        return max(1, self.cursor - claim.positions[upcoming - 1])

    def _cost_of_dependants(self, value: Value) -> float:
        cost = 0.0
        seen: set[Node] = set()
        stack = [value]
        while stack:
            for node in stack.pop().users:
                if node not in seen and node.position <= self.cursor:
                    seen.add(node)
                    absent = [result for result in node.live_results() if result.storage() is None]
                    if absent:
                        cost += node.footprint.cost
                        stack += absent
        return cost


def _cost_to_restore(value: Value) -> float:
    assert value.node is not None
    cost = 0.0
    seen = {value.node}
    stack = [value.node]
    while stack:
        node = stack.pop()
        cost += node.footprint.cost
        for source in node.inputs:
            if source.storage() is None and source.node is not None and source.node not in seen:
                seen.add(source.node)
                stack.append(source.node)
    return cost
