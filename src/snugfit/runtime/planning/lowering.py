"""From a survey to the planner's graph, and from its schedule to what the pool should do and when."""

import statistics
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.planner.graph import Graph, Op, Surroundings
from snugfit.planner.simulator import releases
from snugfit.runtime.planning.profile import ProfileEvent, StepProfile, ValueRef

# Seconds of Python that a replay takes beside its kernel.
_REPLAY_OVERHEAD = 4e-5


class Action(NamedTuple):
    keep: tuple[ValueRef, ...]  # results of one node, to be replayed if they are missing
    release: tuple[ValueRef, ...]


@dataclass
class Schedule:
    actions: dict[int, list[Action]]  # by the clock
    costs: list[float]  # seconds, by node
    planned_seconds: float
    online_seconds: float


class GraphLowering:
    def __init__(self, profile: StepProfile, limit: int) -> None:
        self._places = [item.place for item in profile.items]
        self._trace_indexes: list[int] = []  # for each operator
        seconds = {key: statistics.median(all_) + _REPLAY_OVERHEAD for key, all_ in profile.seconds.items()}
        self._costs = [seconds[event.footprint] for event in profile.events if event.footprint]
        self._online_seconds = sum(self._costs[node] for node in profile.replayed if node >= 0)
        ops: list[Op] = []
        around: list[Surroundings] = []
        needed, ending, pinned = _needs(profile)

        def add(op: Op, event: ProfileEvent, during: int) -> None:
            ops.append(op)
            around.append(Surroundings(during, event.other if event.is_read else None))
            self._trace_indexes.append(event.trace_index)

        can_merge = False  # into the last operator, which is true while the same items are live
        for index, event in enumerate(profile.events):
            # Where the limit's margin cannot be kept, the plan need only keep nothing else.
            during, rest = min(event.other, limit - event.held), needed[index]
            if footprint := event.footprint:
                is_free = pinned.isdisjoint(event.outputs)
                op = Op(event.inputs, event.outputs, seconds[footprint], footprint.workspace, is_free)
                add(op, event, during)
                if rest := rest.difference(event.inputs, event.outputs):
                    add(Op(tuple(rest), (), 0.0, is_repeatable=False), event, 0)
            elif can_merge and not event.is_read:
                ops[-1] = ops[-1]._replace(inputs=tuple(rest.union(ops[-1].inputs)))
                around[-1] = around[-1]._replace(during=max(during, around[-1].during))
            else:
                add(Op(tuple(rest), (), 0.0, is_repeatable=False), event, during)
            can_merge = not footprint and index not in ending
        self.graph = Graph([item.size for item in profile.items], ops, surroundings=around)

    def schedule(self, order: list[int]) -> Schedule:
        actions: defaultdict[int, list[Action]] = defaultdict(list)
        upcoming, planned = 0, 0.0
        # A value that no replay reads or makes comes and goes as in plain PyTorch, and needs no cue.
        repeated = (self.graph.ops[number] for number, runs in Counter(order).items() if runs > 1)
        steered = {value for op in repeated for value in (*op.inputs, *op.outputs)}
        for number, freed in zip(order, releases(self.graph, order), strict=True):
            op, trace_index = self.graph.ops[number], self._trace_indexes[upcoming]
            if number == upcoming:
                upcoming += 1
            else:
                planned += op.cost
            keep = tuple(
                self._places[value] for value in op.outputs if value in steered and value not in freed
            )
            release = tuple(self._places[value] for value in freed if value in steered)
            if keep or release:  # a tensor keeps what it is on, so a release may come early
                actions[trace_index].append(Action(keep, release))
        return Schedule(dict(actions), self._costs, planned, self._online_seconds)


def _needs(profile: StepProfile) -> tuple[defaultdict[int, set[int]], set[int], set[int]]:
    """The items that must exist at each moment, the moments that end a hold, and the items to pin."""
    reads = [index for index, event in enumerate(profile.events) if event.is_read]
    needed: defaultdict[int, set[int]] = defaultdict(set)
    ending, pinned = set(), set()
    for number, item in enumerate(profile.items):
        for first, last in item.holds:
            needed[first].add(number)
            needed[last].add(number)
            ending.add(last)
            # A plan that replayed it under a tensor would count on memory that is not freed.
            if item.is_pinned or bisect_right(reads, first) < bisect_right(reads, last):
                pinned.add(number)
    return needed, ending, pinned
