"""The planner against published results, Griewank's schedule and exact optima, and its time on large graphs.

python benchmarks/planner.py [FOLDER]   # the folder has rl1.remat ... resnet50.remat, from Moccasin
"""

import statistics
import sys
import time
import tracemalloc
from pathlib import Path

from graphs import binomial_cost, optimal_cost, random_graph, residual_network, uniform_chain

from snugfit.planner import graph_file
from snugfit.planner.search import plan
from snugfit.planner.simulator import simulate

# The best extra cost in percent at 90%, 80% and 70%, from Table 1 of Imanishi et al., NeurIPS 2023.
PUBLISHED = {
    "rl1": ("0.0", "0.3", "missed"),
    "rl2": ("0.0", "0.0", "2.6"),
    "rl3": ("0.03", "2.3", "missed"),
    "rl4": ("0.4", "2.5", "7.4"),
    "fcn8": ("0.0", "0.1", "3.0"),
    "resnet50": ("0.1", "0.3", "0.8"),
}


def timed_plan(graph, limit):
    started = time.perf_counter()
    found = plan(graph, limit)
    return found, time.perf_counter() - started


def extra(found, cost):
    return f"{found.cost / cost - 1:+.2%}" if found.fits else "missed"


def published(folder):
    for name, figures in PUBLISHED.items():
        graph = graph_file.read(folder / f"{name}.remat").graph
        plain = simulate(graph, range(len(graph.ops)))
        for share, figure in zip((90, 80, 70), figures, strict=True):
            found, seconds = timed_plan(graph, -(-plain.peak * share // 100))
            print(f"{name} at {share}%: {extra(found, plain.cost)} (published {figure}), {seconds:.1f} s")


def chains():
    for layers, slots in ((64, 12), (256, 12), (1000, 12), (1000, 32), (1000, 100)):
        found, seconds = timed_plan(uniform_chain(layers), slots)
        gap = extra(found, binomial_cost(layers, slots))
        print(f"{layers} layers in {slots} slots: {gap} against Griewank, {seconds:.1f} s")


def optima():
    gaps, missed = [], 0
    for seed in range(50):
        graph = random_graph(seed, 11)
        for limit in range(graph.least_peak(), simulate(graph, range(len(graph.ops))).peak, 2):
            if (best := optimal_cost(graph, limit)) is not None and best > sum(op.cost for op in graph.ops):
                found = plan(graph, limit)
                missed += not found.fits
                gaps += [found.cost / best - 1] * found.fits
    print(
        f"{len(gaps) + missed} small problems that need repeats: {gaps.count(0)} optimal, {missed} missed, "
        f"mean gap {statistics.mean(gaps):.2%}, worst {max(gaps):.2%}"
    )


def sizes():
    for blocks in (200, 2000, 6000):
        graph = residual_network(blocks)
        plain = simulate(graph, range(len(graph.ops)))
        found, seconds = timed_plan(graph, plain.peak // 4)
        tracemalloc.start()
        plan(graph, plain.peak // 4)
        memory = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(f"{len(graph.ops):,} operators: {extra(found, plain.cost)}, {seconds:.1f} s, {memory:.0f} MiB")


if __name__ == "__main__":
    print(f"compiling, or loading what was compiled: {timed_plan(uniform_chain(4), 3)[1]:.1f} s")
    if sys.argv[1:]:
        published(Path(sys.argv[1]))
    chains()
    optima()
    sizes()
