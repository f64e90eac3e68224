"""Held-out loss, allocator peak and time of `snugfit lm train`, with a budget and without.

    python benchmarks/finetune.py TEXT [--budget 1700MiB] [--model distilbert/distilgpt2]

Each run is ten Adam steps at 1e-4 on all but the text's last 20,000 characters. Plain transformers scores
those, in consecutive windows of 1,024 tokens. Both runs are under the profiler, which adds a little time.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from snugfit.cli.app import app
from snugfit.diagnostics.allocator import allocator_peak

HELD_OUT = 20_000


def loss_on(text: str, source: str | Path) -> float:
    model = AutoModelForCausalLM.from_pretrained(source)
    ids = AutoTokenizer.from_pretrained(source)(text, return_tensors="pt", verbose=False).input_ids
    windows = ids.split(1024, dim=1)
    with torch.no_grad():
        total = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    return total / (ids.numel() - len(windows))


def train(model: str, dataset: Path, budget: str, out: Path) -> None:
    flags = ["--model", model, "--dataset", str(dataset), "--budget", budget, "--out", str(out)]
    fixed = ["--steps", "10", "--learning_rate", "1e-4", "--device", "cpu", "--log", "warning"]
    if status := app(["lm", "train", *flags, *fixed], standalone_mode=False):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--budget", default="1700MiB")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")
    held_out = text[-HELD_OUT:]
    rows = [f"| before training | {loss_on(held_out, options.model):.4f} | | |"]
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        dataset = Path(scratch, "train.txt")
        dataset.write_text(text[:-HELD_OUT], encoding="utf-8")
        for budget in ("none", options.budget):
            out = Path(scratch, budget)
            peak = allocator_peak(lambda budget=budget, out=out: train(options.model, dataset, budget, out))
            seconds[budget] = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["seconds"]
            rows.append(
                f"| `--budget {budget}` | {loss_on(held_out, out / 'model'):.4f} | {peak / 2**20:,.0f} "
                f"| {seconds[budget] / seconds['none']:.2f} |"
            )
    print("| Run | Held-out loss | Peak MiB | Time against plain |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
