"""Trains with offload under limits far below the largest activation, and prints a line of JSON for each job.

    python benchmarks/no_floor.py [JOB ...] [--folder DIR] [--steps N] [--scale N]

The time is that of the last step, in a process of its own. The arithmetic's time is the plain step's, scaled
up from a smaller batch where the plain step would not fit. `--scale` divides the batch, to try a job out.
"""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers
from offload import MiB, alone, bandwidths
from torch.nn import functional as F

import snugfit
from snugfit.bench.models.vnet import VNet
from snugfit.diagnostics.allocator import process_peak


def resnet(scale):
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    model, side = transformers.ResNetForImageClassification(config), round(8192 / scale**0.5)
    image, label = torch.randn(1, 3, side, side), torch.ones(1, dtype=torch.long)
    return model, lambda: model(image, labels=label).loss


def vnet(scale):
    model, volumes, labels = VNet(), torch.randn(2, 1, 64, 64, 32), torch.randint(2, (2, 64, 64, 32))
    return model, lambda: F.nll_loss(model(volumes), labels)


def bert(scale):
    """It has MiniLM's shape. With 64 tokens a text, one MLP tensor takes 384 MiB."""
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
    model = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
    texts = torch.randint(model.config.vocab_size, (1024 // scale, 64))

    def loss():
        queries, documents = F.normalize(model(texts).last_hidden_state.mean(1), dim=-1).chunk(2)
        return F.cross_entropy(20 * queries @ documents.T, torch.arange(len(queries)))

    return model, loss


# Each has its limit in MiB, and by how much its batch is divided for the plain step.
JOBS = {"resnet": (resnet, 1536, 16), "vnet": (vnet, 100, 1), "bert": (bert, 96, 4)}


def train(name, scale, steps, folder):
    make, limit, _ = JOBS[name]
    snugfit.Budget, transformers.BertModel, transformers.ResNetModel  # noqa: B018  loaded before measuring
    libraries = psutil.Process().memory_info().rss
    torch.manual_seed(0)
    model, loss_of = make(scale)
    optimizer = torch.optim.SGD(model.train().parameters(), 0.01, 0.9)
    budget = folder and snugfit.Budget(limit * MiB // scale, model, optimizer, offload=folder)
    for _ in range(steps):
        started = time.perf_counter()
        with budget or contextlib.nullcontext():
            (loss := loss_of()).backward()
            optimizer.step()
            optimizer.zero_grad()
        found = {"seconds": time.perf_counter() - started, "loss": loss.item()}
    if budget:
        report = budget.report()
        sizes = {"limit": report.limit, "moved": report.moved_bytes, "written": report.written_bytes}
        sizes["process"] = process_peak() - libraries
        found |= {f"{name}_mib": size // MiB for name, size in sizes.items()}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=["vnet"], help=", ".join(JOBS))
    parser.add_argument("--folder", type=Path, help="on a disk, for what is offloaded")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--scale", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.jobs:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            reading, writing = alone(bandwidths, folder, "cpu")
            smaller = max(JOBS[name][2], arguments.scale)
            plain = alone(train, name, smaller, 2, None)
            ours = alone(train, name, arguments.scale, arguments.steps, Path(folder))
        arithmetic = plain["seconds"] * smaller / arguments.scale
        transfers = (ours["moved_mib"] - ours["written_mib"]) / reading + ours["written_mib"] / writing
        bounds = {
            "arithmetic_seconds": arithmetic,
            "transfer_seconds": transfers,
            "plain_loss": plain["loss"],
        }
        print(
            json.dumps(
                {"job": name, **ours, **bounds, "against_bound": ours["seconds"] / max(arithmetic, transfers)}
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
