"""Runs as each released format stored them, spelled out here so that no later change can follow along."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.commands import column, metrics, weights


def write_version_1(model):
    tensors = {}
    for name, weight in weights(model).items():
        tensors[f"model/{name}"] = weight * 2
        tensors[f"optimizer/{name}/step"] = torch.tensor(7.0)
        tensors[f"optimizer/{name}/exp_avg"] = torch.zeros_like(weight)
        tensors[f"optimizer/{name}/exp_avg_sq"] = torch.ones_like(weight)
    config = {"command": "lm train", "model": str(model), "restore_from": "latest"}
    progress = {"step": 7, "seconds": 900.0, "decayed_loss": 30.0, "decayed_count": 6.0, "limit": None}
    header = {"format_version": 1, "progress": progress, "optimizer": "Adam", "config": config}
    Path("run/checkpoints").mkdir(parents=True)
    save_file(tensors, "run/checkpoints/step-00000007.safetensors", {"snugfit": json.dumps(header)})
    Path("run/config.json").write_text(json.dumps({"snugfit_run_version": 1, **config}))
    Path("run/metrics.jsonl").write_text('{"step": 7, "loss": 5.0, "average_loss": 5.0, "seconds": 900.0}\n')


def test_a_version_1_run_resumes_whole(cli):
    write_version_1(cli.model)
    cli.train("--steps 8 --learning_rate 0")
    assert column("step") == [7, 8]
    last = metrics()[-1]
    assert last["seconds"] > 900
    assert last["average_loss"] == pytest.approx((30 * 0.99 + last["loss"]) / (6 * 0.99 + 1))
    torch.testing.assert_close(weights(), {name: 2 * weight for name, weight in weights(cli.model).items()})
    saved = load_file("run/checkpoints/step-00000008.safetensors")
    assert saved["optimizer/transformer.wte.weight/step"] == 8
    assert saved["optimizer/transformer.wte.weight/exp_avg_sq"].min() > 0.99
