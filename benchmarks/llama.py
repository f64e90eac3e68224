"""Step time against peak memory on a small Llama: plain, checkpointed per block, and under budgets.

    python benchmarks/llama.py [--limits 300 570] [--rounds 7] [--device cpu]

A step is forward and backward on 1 x 2,048 tokens, in fp32, from random weights. Methods take turns, and each
ratio is the median over the rounds of a step's time divided by the plain step's in the same round.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable

import torch
from transformers import LlamaForCausalLM
from workloads import LLAMA, weight_bytes

import snugfit
from snugfit.diagnostics.allocator import allocator_peak

MiB = 2**20


def methods(model: LlamaForCausalLM, limits: list[int]) -> dict[str, Callable[[], None]]:
    ids = torch.randint(LLAMA.vocab_size, (1, 2048), device=model.device)
    weights = weight_bytes(model)

    def step(budget: snugfit.Budget | None = None) -> None:
        with budget or contextlib.nullcontext():
            model(input_ids=ids, labels=ids).loss.backward()
        if model.device.type != "cpu":
            torch.accelerator.synchronize()

    def checkpointed() -> None:
        model.activation_checkpointing_enable({"use_reentrant": False})
        step()
        model.activation_checkpointing_disable()

    budgets = {f"snugfit, {limit} MiB": snugfit.Budget(weights + limit * MiB, model) for limit in limits}
    budgeted = {name: lambda budget=budget: step(budget) for name, budget in budgets.items()}
    return {"plain": step, "per-block checkpoint": checkpointed, **budgeted}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--limits", type=int, nargs="+", default=[300], help="MiB above the weights")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = LlamaForCausalLM(LLAMA).to(options.device).train()
    steps = methods(model, options.limits)

    peaks, gradients = {}, {}
    for name, step in steps.items():  # the first step of each, which also warms it up
        peaks[name] = allocator_peak(step, options.device)
        gradients[name] = torch.cat([p.grad.flatten().double().cpu() for p in model.parameters()])
        model.zero_grad()
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(options.rounds):
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - started)
            model.zero_grad()

    print("| Method | MiB above the weights | Seconds | Against plain (range) | Gradient error |")
    print("|---|---|---|---|---|")
    for name, times in seconds.items():
        ratios = [mine / plain for mine, plain in zip(times, seconds["plain"], strict=True)]
        error = (gradients[name] - gradients["plain"]).norm() / gradients["plain"].norm()
        print(
            f"| {name} | {peaks[name] / MiB:,.0f} | {statistics.median(times):.2f} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) | {error:.0e} |"
        )


if __name__ == "__main__":
    main()
