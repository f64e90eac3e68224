"""Runs as each released format stored them, spelled out here so that no later change can follow along."""

import itertools
import json
import math
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from snugfit.recipes.seq2seq.translator import WordTranslator
from snugfit.recipes.transformer.choice import choose
from snugfit.recipes.transformer.decode import load_translator
from snugfit.recipes.transformer.settings import ModelFlags
from snugfit.recipes.translation.stored import Stored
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


def write_model_folder(description, vocabularies, shapes):
    """Each weight has values of its own, so that a new meaning for any of them changes the loss."""
    Path("stored").mkdir()
    Path("stored/snugfit.json").write_text(json.dumps({"format_version": 1, **description}))
    for name, lines in vocabularies.items():
        Path("stored", name).write_text("\n".join(lines))
    tensors = {
        name: (torch.arange(math.prod(shape)).double() ** 2 + zlib.crc32(name.encode()))
        .sin()
        .view(shape)
        .float()
        for name, shape in shapes.items()
    }
    save_file(tensors, "stored/model.safetensors")


def loss_of(translator, target):
    batch = translator.batch([(translator.encode_source("a b c"), translator.encode_target(target))], False)
    return translator.model.eval()(**batch.tensors).item()


def test_a_version_1_seq2seq_model_keeps_its_meaning(cli):
    shapes = {"source_embedding.weight": (7, 4), "target_embedding.weight": (7, 4), "output.bias": (7,)}
    shapes |= {"keys.weight": (5, 10), "attention.weight": (5, 15), "output.weight": (7, 5)}
    for layer, suffix, inputs in (("rightward", "_l0", 4), ("leftward", "_l0", 4), ("cell", "", 9)):
        parts = {"weight_ih": (20, inputs), "weight_hh": (20, 5), "bias_ih": (20,), "bias_hh": (20,)}
        shapes |= {f"{layer}.{part}{suffix}": shape for part, shape in parts.items()}
    description = {"recipe": "seq2seq", "sizes": {"embedding_size": 4, "hidden_size": 5}}
    write_model_folder(description, {"vocab.sources.txt": "abc", "vocab.targets.txt": "xyz"}, shapes)
    translator = WordTranslator.load(Stored.find(Path("stored"), "seq2seq"))
    assert loss_of(translator, "x z y") == pytest.approx(13.0057, rel=1e-5)


def test_a_version_1_transformer_keeps_its_meaning(cli):
    subwords = ["<pad>_", "<EOS>_", "a_", "b_", "c_", *"\\_u;0123456789"]
    shapes = {"embedding.weight": (19, 8), "target_spaces": (32, 8)}
    norms = ["encoder_norm", "decoder_norm"]
    for layer, kinds in (("encoder.0", ["own"]), ("decoder.0", ["own", "source"])):
        norms += [f"{layer}.feed_forward.0", *(f"{layer}.{kind}_norm" for kind in kinds)]
        for kind, part in itertools.product(kinds, ("query", "key", "value", "output")):
            shapes[f"{layer}.{kind}_attention.{part}.weight"] = (8, 8)
        parts = {"1.weight": (3, 8), "1.bias": (3,), "4.weight": (8, 3), "4.bias": (8,)}
        shapes |= {f"{layer}.feed_forward.{part}": shape for part, shape in parts.items()}
    shapes |= {f"{norm}.{part}": (8,) for norm in norms for part in ("weight", "bias")}
    hparams = {
        "hidden_size": 8,
        "filter_size": 3,
        "num_heads": 2,
        "num_hidden_layers": 1,
        "prepend_mode": "none",
    }
    hparams |= {"num_encoder_layers": 0, "num_decoder_layers": 0, "norm_epsilon": 1e-6}
    description = {"recipe": "transformer", "model": "transformer", "hparams": hparams}
    write_model_folder(description, {"vocab.subwords": [f"'{subword}'" for subword in subwords]}, shapes)
    stored = Stored.find(Path("stored"), "transformer")
    translator = load_translator(
        stored, choose(ModelFlags(model=None, hparams_set=None, hparams=()), None, stored)
    )
    assert loss_of(translator, "c a 7") == pytest.approx(3.88131, rel=1e-5)
