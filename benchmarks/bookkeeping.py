"""What a block costs for each operator, on a Llama so narrow that its kernels take almost no time.

    python benchmarks/bookkeeping.py [LAYERS ...]

Methods take turns, and each time is the median of the rounds, less the plain step of the same round. Memory
is the peak of Python's own objects in one step, less the plain step's.
"""

import contextlib
import math
import statistics
import sys
import time
import tracemalloc

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

import snugfit
from snugfit.runtime.budget import plans_of

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}


class EmptyMode(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


def measure(layers: int) -> None:
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **SIZES))
    ids = torch.randint(SIZES["vocab_size"], (1, 64))

    def seconds(block):
        started = time.perf_counter()
        with block:
            model(input_ids=ids, labels=ids).loss.backward()
        model.zero_grad()
        return time.perf_counter() - started

    def python_bytes(block):
        tracemalloc.start()
        seconds(block)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    seconds(empty := EmptyMode())
    seconds(loose := snugfit.Budget("1GiB", model))
    operators, methods = empty.calls, {"an empty dispatch mode": empty, "room to spare": loose}
    for share in (0.6, 0.3):
        online, planned = (snugfit.Budget(int(loose.report().peak * share), model) for _ in range(2))
        plans_of(online).search_seconds = math.inf
        with plans_of(planned).plan_immediately():
            for _ in range(2):
                seconds(planned)
        methods[f"{share:.0%} of the peak, online"] = online
        if any(plan.schedule for plan in plans_of(planned).known):  # or the online policy was as good
            methods[f"{share:.0%} of the peak, planned"] = planned
    plain, added = contextlib.nullcontext(), {name: [] for name in methods}
    for _ in range(max(5, 744 // layers)):
        base = seconds(plain)
        for name, block in methods.items():
            added[name].append(seconds(block) - base)
    print(f"{layers} layers: {operators:,} operators, of {base / operators * 1e6:.0f} microseconds each")
    plain_bytes = python_bytes(plain)
    for name, block in methods.items():
        micros, extra = statistics.median(added[name]) * 1e6, python_bytes(block) - plain_bytes
        print(
            f"  {name}: {micros / operators:.0f} microseconds and {extra / operators:.0f} bytes more",
            flush=True,
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for depth in sys.argv[1:] or (24, 240):
        measure(int(depth))
