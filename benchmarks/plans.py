"""What replays cost, online and by plan, and the least that any plan could.

    python benchmarks/plans.py [gpt2 llama vit resnet]

Each limit runs two steps online, waits for the search, and runs one step by the plan. Replays are priced with
one table of operator times for each workload, so that rows can be compared. It needs SciPy.
"""

import json
import statistics
import sys
from collections import defaultdict

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import dok_array

import snugfit
from snugfit.bench.catalogue import CATALOGUE, Job
from snugfit.bench.workloads import build
from snugfit.diagnostics.allocator import allocator_peak
from snugfit.runtime.budget import plans_of
from snugfit.runtime.steps.lowering import GraphLowering
from snugfit.runtime.steps.planned_policy import PlannedPolicy
from snugfit.runtime.steps.trace import StepTrace

MiB = 2**20
LIMITS = {  # the last of each is checkpointing's peak
    "gpt2": (2600, 1200, 769),
    "llama": (800, 400, 265),
    "vit": (700, 300, 174),
    "resnet": (1000, 528),
}


class Watcher:
    """Collects the operators' times from surveys, and the signatures of each block's replays."""

    def __init__(self):
        self.seconds, self.replays, self.profile = defaultdict(list), [], None
        note_replay, end_step = StepTrace.on_replay, PlannedPolicy.end_step

        def noting_replay(trace, node):
            self.replays.append(node.footprint.signature)
            note_replay(trace, node)

        def noting_survey(planned_policy, *arguments):
            if (profile := planned_policy.trace.profile) and profile.seconds:
                self.profile = profile
                for footprint, seconds in profile.seconds.items():
                    self.seconds[footprint.signature] += seconds
            end_step(planned_policy, *arguments)

        StepTrace.on_replay, PlannedPolicy.end_step = noting_replay, noting_survey

    def price(self, replays):
        return sum(statistics.median(self.seconds[signature]) for signature in replays)


def least_replay_seconds(profile, limit, price):
    """A bound from one moment: when backward begins, all that it will read is held or must be replayed.

    It solves for shares of values held and of operators replayed, so no plan of whole ones can do better.
    """
    graph = GraphLowering(profile, limit).graph
    start = next(number for number, around in enumerate(graph.surroundings) if around.before is not None)
    makers, first_op = graph.makers(), len(graph.sizes)  # the variables are the values, then the operators
    signatures = (event.footprint.signature for event in profile.events if event.footprint)
    costs = [price([next(signatures)]) if op.cost else 0 for op in graph.ops[:start]]
    needs = [(value, None) for op in graph.ops[start:] for value in op.inputs if makers[value] < start]
    needs += [(value, number) for number, op in enumerate(graph.ops[:start]) for value in op.inputs]
    matrix = dok_array((len(needs) + 1, first_op + start))
    for row, (value, reader) in enumerate(needs):
        matrix[row, value] = matrix[row, first_op + makers[value]] = -1
        if reader is not None:
            matrix[row, first_op + reader] = 1
    matrix[-1, :first_op] = np.array(graph.sizes) / MiB
    most = [-(reader is None) for _, reader in needs] + [(limit - graph.surroundings[start].before) / MiB]
    shares = [(0, 1)] * first_op + [(0, int(op.is_repeatable)) for op in graph.ops[:start]]
    return linprog([0] * first_op + costs, matrix, most, bounds=shares).fun


def measure(name, watcher):
    workload = build(Job(name, CATALOGUE[name].usual, "cpu", seed=0))
    model, loss, held = workload.model, workload.loss, workload.held_bytes

    def step(budget):
        watcher.replays = []
        with budget:
            loss().backward()
        model.zero_grad()
        return watcher.replays

    rows = []
    for limit in LIMITS[name]:
        budget, planned = snugfit.Budget(held + limit * MiB, model), []
        with plans_of(budget).plan_immediately():
            online = [step(budget) for _ in range(2)][-1]
        profile = watcher.profile
        peak = allocator_peak(lambda budget=budget, planned=planned: planned.extend(step(budget)))
        rows.append((limit, peak, online, planned, profile))
    for limit, peak, online, planned, profile in rows:
        least = least_replay_seconds(profile, held + limit * MiB, watcher.price)
        row = {"workload": name, "limit_mib": limit, "peak_mib": round(peak / MiB)}
        seconds = {
            "online_ms": watcher.price(online),
            "planned_ms": watcher.price(planned),
            "least_ms": least,
        }
        print(json.dumps(row | {key: round(1000 * each) for key, each in seconds.items()}), flush=True)


if __name__ == "__main__":
    watcher = Watcher()
    for workload in sys.argv[1:] or LIMITS:
        measure(workload, watcher)
