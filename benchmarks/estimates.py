"""Estimates against the allocator, for a step with AdamW on each workload.

python benchmarks/estimates.py [gpt2 llama vit resnet words]
"""

import contextlib
import sys
import time

import torch

import snugfit
from snugfit.bench.catalogue import CATALOGUE, Job
from snugfit.bench.workloads import build
from snugfit.diagnostics.allocator import allocator_peak

MiB = 2**20


def measure(name):
    workload = build(Job(name, CATALOGUE[name].usual, "cpu", seed=0))
    model, loss = workload.model, workload.loss

    def peak_of_two_steps(limit):
        optimizer = torch.optim.AdamW(model.parameters())
        block = contextlib.nullcontext() if limit is None else snugfit.Budget(limit, model, optimizer)

        def work():
            for _ in range(2):
                with block:
                    loss().backward()
                    optimizer.step()
                    optimizer.zero_grad()

        return workload.held_bytes + allocator_peak(work)

    started = time.perf_counter()
    found = snugfit.estimate(lambda: loss().backward(), model, torch.optim.AdamW(model.parameters()))
    seconds = time.perf_counter() - started
    sizes = (found.plain_peak, peak_of_two_steps(None), found.floor, peak_of_two_steps(found.floor))
    print(f"| {name} | {' | '.join(f'{size / MiB:,.0f}' for size in sizes)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    print("| Workload | Plain peak, MiB | Measured | Floor | Measured under it | Seconds to estimate |")
    print("|---|---|---|---|---|---|")
    for workload in sys.argv[1:] or ("gpt2", "llama", "vit", "resnet", "words"):
        measure(workload)
