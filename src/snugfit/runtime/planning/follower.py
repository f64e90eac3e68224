"""Carries out a script: names what to drop, holds what autograd would not, and replays ahead of need."""

import weakref
from collections.abc import Callable, Container

from torch import UntypedStorage

from snugfit.runtime.memory.policy import OnlinePolicy
from snugfit.runtime.planning.lowering import Action
from snugfit.runtime.planning.profile import ValueRef
from snugfit.runtime.tape.records import Node, SavedValue, Value

Restore = Callable[[list[Value]], list[UntypedStorage]]


class Follower:
    def __init__(self, policy: OnlinePolicy, start: int) -> None:
        self._policy = policy
        self._start = start
        self.nodes: list[weakref.ref[Node]] = []
        self._held: dict[ValueRef, UntypedStorage] = {}
        # These go only when room is needed, so that room to spare is never paid for with a replay.
        self._victims: dict[ValueRef, None] = {}

    def _value(self, place: ValueRef) -> Value | None:
        node = self.nodes[place.node]() if place.node < len(self.nodes) else None
        return None if node is None or place.result >= len(node.results) else node.results[place.result]()

    def follow(self, action: Action, restore: Restore | None) -> None:
        missing = {}
        for place in action.keep:
            self._victims.pop(place, None)
            if (value := self._value(place)) is not None:
                if (storage := value.storage()) is not None:
                    self._held[place] = storage
                elif value.node is not None:
                    missing[place] = value
        if missing and restore is not None:
            self._held.update(zip(missing, restore(list(missing.values())), strict=True))
        for place in action.release:
            self._held.pop(place, None)
            self._victims[place] = None

    def choose(self, needed_soon: Container[Value]) -> SavedValue | None:
        """A claim that the plan does without from here on."""
        chosen, gone = None, []
        for place in self._victims:
            if (value := self._value(place)) is None or value.storage() is None:
                gone.append(place)
            elif (saved_value := value.saved_value()) is not None and self._policy.can_drop(
                saved_value, needed_soon
            ):
                chosen = saved_value
                break
        for place in gone:
            del self._victims[place]
        return chosen

    def let_go_of(self, saved_value: SavedValue) -> None:
        if (node := saved_value.value.node) is not None:
            for index, result in enumerate(node.results):
                if result() is saved_value.value:
                    self._held.pop(ValueRef(node.position - self._start, index), None)

    def let_go(self) -> None:
        self._held.clear()
        self._victims.clear()
