"""What a budget costs for each operator, on a Llama so narrow that its kernels take almost no time.

    python benchmarks/bookkeeping.py

Methods take turns, and each figure is the median of the rounds, less the plain step of the same round.
"""

import contextlib
import statistics
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

import snugfit
from snugfit.runtime.planning import plans

CONFIG = LlamaConfig(
    num_hidden_layers=24,
    hidden_size=16,
    intermediate_size=32,
    num_attention_heads=2,
    vocab_size=64,
    use_cache=False,
)


class EmptyMode(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


def main() -> None:
    torch.set_num_threads(1)
    model, ids = LlamaForCausalLM(CONFIG), torch.randint(CONFIG.vocab_size, (1, 64))

    def seconds(block):
        started = time.perf_counter()
        with block:
            model(input_ids=ids, labels=ids).loss.backward()
        model.zero_grad()
        return time.perf_counter() - started

    seconds(empty := EmptyMode())
    seconds(loose := snugfit.Budget("1GiB", model))
    operators, methods = empty.calls, {"an empty dispatch mode": empty, "room to spare": loose}
    for share in (0.6, 0.3):
        online, planned = (snugfit.Budget(int(loose.report().peak * share), model) for _ in range(2))
        plans.SEARCH_SECONDS = 0
        for _ in range(2):
            seconds(planned)
        planned._engine._pool.guide.plans.collect(wait=True)
        methods |= {f"{share:.0%} of the peak, online": online, f"{share:.0%} of the peak, planned": planned}
    plans.SEARCH_SECONDS = float("inf")
    added = {name: [] for name in methods}
    for _ in range(31):
        plain = seconds(contextlib.nullcontext())
        for name, block in methods.items():
            added[name].append(seconds(block) - plain)
    print(f"{operators:,} operators, of {plain / operators * 1e6:.0f} microseconds each in plain PyTorch")
    for name, times in added.items():
        print(f"{name}: {statistics.median(times) / operators * 1e6:.0f} microseconds more")


if __name__ == "__main__":
    main()
