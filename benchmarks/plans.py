"""What replays cost, online and by plan, at five limits on each workload.

    python benchmarks/plans.py [gpt2 llama vit resnet words]

Each limit runs two steps online, waits for the search, and runs one step by the plan. Replays are priced with
one table of operator times for each workload, so that rows can be compared; shares are each step's own clock.
"""

import statistics
import sys
from collections import defaultdict

import snugfit
from snugfit.bench.catalogue import CATALOGUE, Job
from snugfit.bench.workloads import build
from snugfit.diagnostics.allocator import allocator_peak
from snugfit.runtime.budget import plans_of
from snugfit.runtime.planning.planned_policy import PlannedPolicy
from snugfit.runtime.planning.trace import StepTrace

MiB = 2**20
LIMITS = {
    "gpt2": (2600, 1740, 1200, 900, 700),
    "llama": (800, 570, 400, 300, 270),
    "vit": (700, 455, 300, 200, 150),
    "resnet": (1000, 670, 520, 450, 400),
    "words": (1500, 600, 300, 220, 180),
}


class Watcher:
    """Collects the operators' times from surveys, and the signatures of each block's replays."""

    def __init__(self):
        self.seconds, self.replays = defaultdict(list), []
        note_replay, end_step = StepTrace.on_replay, PlannedPolicy.end_step

        def noting_replay(trace, node):
            self.replays.append(node.footprint.signature)
            note_replay(trace, node)

        def noting_survey(planned_policy, *arguments):
            for footprint, seconds in (
                planned_policy.trace.profile.seconds.items() if planned_policy.trace.profile else ()
            ):
                self.seconds[footprint.signature] += seconds
            end_step(planned_policy, *arguments)

        StepTrace.on_replay, PlannedPolicy.end_step = noting_replay, noting_survey

    def price(self, replays):
        return sum(statistics.median(self.seconds[signature]) for signature in replays)


def measure(name, watcher):
    workload = build(Job(name, CATALOGUE[name].usual, "cpu", seed=0))
    model, loss, held = workload.model, workload.loss, workload.held_bytes

    def step(budget):
        watcher.replays = []
        with budget:
            loss().backward()
        model.zero_grad()
        return watcher.replays, budget.report().recompute_share

    rows = []
    for limit in LIMITS[name]:
        budget, planned = snugfit.Budget(held + limit * MiB, model), []
        with plans_of(budget).plan_immediately():
            online = [step(budget) for _ in range(2)][-1]
        peak = allocator_peak(lambda budget=budget, planned=planned: planned.extend(step(budget)))
        rows.append((limit, peak, online, planned))
    for limit, peak, *steps in rows:
        cells = [f"{watcher.price(replays) * 1000:,.0f} ({share:.1%})" for replays, share in steps]
        print(f"| {name} | {limit:,} | {peak / MiB:,.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print("| Workload | Limit, MiB | Peak by plan | Online, ms (share of step) | By plan |")
    print("|---|---|---|---|---|")
    watcher = Watcher()
    for workload in sys.argv[1:] or LIMITS:
        measure(workload, watcher)
