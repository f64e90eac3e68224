"""Estimates against the allocator, for a step with AdamW on each workload.

python benchmarks/estimates.py [gpt2 llama vit resnet words]
"""

import contextlib
import sys
import time

import torch
from workloads import WORKLOADS, weight_bytes

import snugfit
from snugfit.diagnostics.allocator import allocator_peak

MiB = 2**20


def measure(name):
    model, loss = WORKLOADS[name]()
    model.train()
    weights = weight_bytes(model)

    def peak_of_two_steps(limit):
        optimizer = torch.optim.AdamW(model.parameters())
        block = contextlib.nullcontext() if limit is None else snugfit.Budget(limit, model, optimizer)

        def work():
            for _ in range(2):
                with block:
                    loss().backward()
                    optimizer.step()
                    optimizer.zero_grad()

        return weights + allocator_peak(work)

    started = time.perf_counter()
    found = snugfit.estimate(lambda: loss().backward(), model, torch.optim.AdamW(model.parameters()))
    seconds = time.perf_counter() - started
    sizes = (found.plain_peak, peak_of_two_steps(None), found.floor, peak_of_two_steps(found.floor))
    print(f"| {name} | {' | '.join(f'{size / MiB:,.0f}' for size in sizes)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    print("| Workload | Plain peak, MiB | Measured | Floor | Measured under it | Seconds to estimate |")
    print("|---|---|---|---|---|---|")
    for workload in sys.argv[1:] or WORKLOADS:
        measure(workload)
