"""Times the other commands and functions on a small input, and on one that is ten times as large.

    python benchmarks/growth.py SOURCE TARGET ANALOGIES [JOB...]

SOURCE and TARGET are aligned texts of at least 20,000 lines. The figures go to `figures/results.json`, unless
only some jobs are named.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from graphs import residual_network
from published import publish
from torch import nn
from whole_commands import snugfit

from snugfit import check, estimate
from snugfit.planner.simulator import simulate
from snugfit.recipes.embeddings.vector_files import write_text
from snugfit.training.checkpoints import Checkpoint, Progress, save_checkpoint
from snugfit.training.ranks import Ranks
from snugfit.training.restoring import restore_optimizer

MODEL = "distilbert/distilgpt2"


def called(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


class Jobs:
    """Each job takes its size, and gives its seconds. Commands include the start of Python."""

    def __init__(self, scratch, source, target, analogies):
        self._scratch, self._analogies = scratch, Path(analogies)
        self._sides = [Path(each).read_text(encoding="utf-8").splitlines(True) for each in (source, target)]

    def _written(self, name, lines):
        (self._scratch / name).write_text("".join(lines), encoding="utf-8")
        return self._scratch / name

    def _prose(self, lines):
        return self._written("prose.txt", random.Random(0).choices(self._sides[1], k=lines))

    def _vectors(self, count):
        if not (path := self._scratch / f"vectors{count}").exists():
            words = list(dict.fromkeys(self._analogies.read_text(encoding="utf-8").split()))
            words += map(str, range(count - len(words)))
            write_text(path, words, 100, [np.random.default_rng(0).standard_normal((count, 100), np.float32)])
        return path

    def datagen(self, pairs):
        source, target = (self._written(str(n), side[:pairs]) for n, side in enumerate(self._sides))
        files = ("--source", source, "--target", target, "--data_dir", self._scratch / f"data{pairs}")
        return snugfit("transformer datagen --problem p --vocab_size 8000", *files)

    def encode(self, lines):
        return snugfit(f"lm encode --model {MODEL}", self._prose(lines), self._scratch / "tokens.npz")

    def eval(self, lines):
        return snugfit(f"lm eval {MODEL} --dataset", self._prose(lines))

    def sample(self, tokens):
        return snugfit(f"lm sample {MODEL} --length {tokens}")

    def neighbors(self, words):
        return snugfit("embeddings neighbors", self._vectors(words), "7")

    def evaluate(self, words):
        return snugfit("embeddings evaluate", self._vectors(words), self._analogies)

    def solve(self, operators):
        graph = residual_network(operators // 15)
        lines = ["p remat2\n", f"memlimit {simulate(graph, range(len(graph.ops))).peak // 4}\n"]
        for number, op in enumerate(graph.ops):
            inputs, target = " ".join(map(str, op.inputs)), " target" * (number in graph.targets)
            lines.append(f"node {number} deps {inputs} cpu {op.cost} mem {graph.sizes[number]}{target}\n")
        return snugfit("solve", self._written("graph", lines), self._scratch / "schedule")

    def estimate(self, layers):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8) for _ in range(layers)))
        optimizer = torch.optim.AdamW(model.parameters())
        return called(estimate, lambda: model(torch.randn(512, 16, 512)).sum().backward(), model, optimizer)

    def check(self, layers):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        return called(check, model, torch.optim.AdamW(model.parameters()))

    def _trained(self, megabytes):
        model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(megabytes // 12)))
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        model(torch.ones(1000)).sum().backward()
        optimizer.step()
        return self._scratch / f"checkpoint{megabytes}", model, optimizer

    def saving(self, megabytes):
        return called(save_checkpoint, *self._trained(megabytes), Progress(), {}, {}, {}, {})

    def resuming(self, megabytes):
        def resume():
            checkpoint = Checkpoint.open(path)
            checkpoint.restore_weights(model)
            restore_optimizer(checkpoint, model, optimizer, Ranks(torch.device("cpu")))

        path, model, optimizer = self._trained(megabytes)
        save_checkpoint(path, model, optimizer, Progress(), {}, {}, {}, {})
        return called(resume)


SIZES = {  # of each job: its name in the table, its small size and the unit of that
    "datagen": ("`transformer datagen`", 2000, "pairs"),
    "encode": ("`lm encode`", 40_000, "lines"),
    "eval": ("`lm eval`", 100, "lines"),
    "sample": ("`lm sample`", 50, "tokens"),
    "neighbors": ("`embeddings neighbors`", 40_000, "words"),
    "evaluate": ("`embeddings evaluate`, on analogies", 40_000, "words"),
    "solve": ("`solve`", 3000, "operators"),
    "estimate": ("`estimate()`", 3, "layers"),
    "check": ("`check()`", 2000, "layers"),
    "saving": ("saving a checkpoint", 120, "MB"),
    "resuming": ("resuming from it", 120, "MB"),
}


def measured(jobs, name):
    title, size, unit = SIZES[name]
    job = getattr(jobs, name)
    row = {"job": title, "size": f"{size:,} {unit}", "small": job(size), "large": job(10 * size)}
    print(row, flush=True)
    return row


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder), *sys.argv[1:4])
        rows = [measured(jobs, name) for name in sys.argv[4:] or SIZES]
    if not sys.argv[4:]:
        publish("results.json", "growth", rows)
