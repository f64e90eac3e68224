"""Carries out a script: names what to drop, holds what autograd would not, and replays ahead of need."""

import weakref
from collections.abc import Callable, Container

from torch import UntypedStorage

from snugfit.runtime.planning.script import Cue
from snugfit.runtime.planning.survey import Place
from snugfit.runtime.policy import OnlinePolicy
from snugfit.runtime.records import Claim, Node, Value

Restore = Callable[[list[Value]], list[UntypedStorage]]


class Follower:
    def __init__(self, policy: OnlinePolicy, start: int) -> None:
        self._policy = policy
        self._start = start
        self.nodes: list[weakref.ref[Node]] = []
        self._held: dict[Place, UntypedStorage] = {}
        # These go only when room is needed, so that room to spare is never paid for with a replay.
        self._victims: dict[Place, None] = {}

    def _value(self, place: Place) -> Value | None:
        node = self.nodes[place.node]() if place.node < len(self.nodes) else None
        return None if node is None or place.result >= len(node.results) else node.results[place.result]()

    def follow(self, cue: Cue, restore: Restore | None) -> None:
        missing = {}
        for place in cue.keep:
            self._victims.pop(place, None)
            if (value := self._value(place)) is not None:
                if (storage := value.storage()) is not None:
                    self._held[place] = storage
                elif value.node is not None:
                    missing[place] = value
        if missing and restore is not None:
            self._held.update(zip(missing, restore(list(missing.values())), strict=True))
        for place in cue.release:
            self._held.pop(place, None)
            self._victims[place] = None

    def choose(self, needed_soon: Container[Value]) -> Claim | None:
        """A claim that the plan does without from here on."""
        chosen, gone = None, []
        for place in self._victims:
            if (value := self._value(place)) is None or value.storage() is None:
                gone.append(place)
            elif (claim := value.claim()) is not None and self._policy.can_drop(claim, needed_soon):
                chosen = claim
                break
        for place in gone:
            del self._victims[place]
        return chosen

    def let_go_of(self, claim: Claim) -> None:
        if (node := claim.value.node) is not None:
            for index, result in enumerate(node.results):
                if result() is claim.value:
                    self._held.pop(Place(node.position - self._start, index), None)

    def let_go(self) -> None:
        self._held.clear()
        self._victims.clear()
