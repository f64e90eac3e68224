"""From a survey to the planner's graph, and from its schedule to what the pool should do and when."""

import statistics
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.planner.graph import Graph, Op, Surroundings
from snugfit.planner.simulator import releases
from snugfit.runtime.planning.survey import Moment, Place, Survey

# Seconds of Python that a replay takes beside its kernel.
_REPLAY_OVERHEAD = 4e-5


class Cue(NamedTuple):
    keep: tuple[Place, ...]  # results of one node, to be replayed if they are missing
    release: tuple[Place, ...]


@dataclass
class Script:
    cues: dict[int, list[Cue]]  # by the clock
    costs: list[float]  # seconds, by node
    planned_seconds: float
    online_seconds: float


class Translation:
    def __init__(self, survey: Survey, limit: int) -> None:
        self._places = [item.place for item in survey.items]
        self._clocks: list[int] = []  # for each operator
        seconds = {key: statistics.median(all_) + _REPLAY_OVERHEAD for key, all_ in survey.seconds.items()}
        self._costs = [seconds[moment.footprint] for moment in survey.moments if moment.footprint]
        self._online_seconds = sum(self._costs[node] for node in survey.replayed if node >= 0)
        ops: list[Op] = []
        around: list[Surroundings] = []
        needed, ending, pinned = _needs(survey)

        def add(op: Op, moment: Moment, during: int) -> None:
            ops.append(op)
            around.append(Surroundings(during, moment.other if moment.is_read else None))
            self._clocks.append(moment.clock)

        can_merge = False  # into the last operator, which is true while the same items are live
        for index, moment in enumerate(survey.moments):
            # Where the limit's margin cannot be kept, the plan need only keep nothing else.
            during, rest = min(moment.other, limit - moment.held), needed[index]
            if footprint := moment.footprint:
                is_free = pinned.isdisjoint(moment.outputs)
                op = Op(moment.inputs, moment.outputs, seconds[footprint], footprint.workspace, is_free)
                add(op, moment, during)
                if rest := rest.difference(moment.inputs, moment.outputs):
                    add(Op(tuple(rest), (), 0.0, is_repeatable=False), moment, 0)
            elif can_merge and not moment.is_read:
                ops[-1] = ops[-1]._replace(inputs=tuple(rest.union(ops[-1].inputs)))
                around[-1] = around[-1]._replace(during=max(during, around[-1].during))
            else:
                add(Op(tuple(rest), (), 0.0, is_repeatable=False), moment, during)
            can_merge = not footprint and index not in ending
        self.graph = Graph([item.size for item in survey.items], ops, surroundings=around)

    def script(self, schedule: list[int]) -> Script:
        cues: defaultdict[int, list[Cue]] = defaultdict(list)
        upcoming, planned = 0, 0.0
        # A value that no replay reads or makes comes and goes as in plain PyTorch, and needs no cue.
        repeated = (self.graph.ops[number] for number, runs in Counter(schedule).items() if runs > 1)
        steered = {value for op in repeated for value in (*op.inputs, *op.outputs)}
        for number, freed in zip(schedule, releases(self.graph, schedule), strict=True):
            op, clock = self.graph.ops[number], self._clocks[upcoming]
            if number == upcoming:
                upcoming += 1
            else:
                planned += op.cost
            keep = tuple(
                self._places[value] for value in op.outputs if value in steered and value not in freed
            )
            release = tuple(self._places[value] for value in freed if value in steered)
            if keep or release:  # a tensor keeps what it is on, so a release may come early
                cues[clock].append(Cue(keep, release))
        return Script(dict(cues), self._costs, planned, self._online_seconds)


def _needs(survey: Survey) -> tuple[defaultdict[int, set[int]], set[int], set[int]]:
    """The items that must exist at each moment, the moments that end a hold, and the items to pin."""
    reads = [index for index, moment in enumerate(survey.moments) if moment.is_read]
    needed: defaultdict[int, set[int]] = defaultdict(set)
    ending, pinned = set(), set()
    for number, item in enumerate(survey.items):
        for first, last in item.holds:
            needed[first].add(number)
            needed[last].add(number)
            ending.add(last)
            # A plan that replayed it under a tensor would count on memory that is not freed.
            if item.is_pinned or bisect_right(reads, first) < bisect_right(reads, last):
                pinned.add(number)
    return needed, ending, pinned
