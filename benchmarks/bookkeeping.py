"""What a budget with room to spare costs at worst: on 400 layers that have almost no work to do.

python benchmarks/bookkeeping.py
"""

import contextlib
import statistics
import time

import torch
from torch import nn

import snugfit


def main() -> None:
    model = nn.Sequential(*(layer for _ in range(200) for layer in (nn.Linear(16, 16), nn.GELU())))
    inputs = torch.randn(8, 16)
    budget = snugfit.Budget("1GiB", model)

    def seconds(block: contextlib.AbstractContextManager[object]) -> float:
        started = time.perf_counter()
        with block:
            model(inputs).sum().backward()
        model.zero_grad()
        return time.perf_counter() - started

    rounds = [(seconds(contextlib.nullcontext()), seconds(budget)) for _ in range(21)]
    ratio = statistics.median(budgeted / plain for plain, budgeted in rounds)
    added = statistics.median(budgeted - plain for plain, budgeted in rounds) / len(model)
    print(f"{ratio:.0f} times the plain step; {added * 1000:.2f} ms more for each layer")


if __name__ == "__main__":
    main()
