"""A LoRA step of a mixture with the shape of Qwen3-30B-A3B, in nf4 and with offload.

    python benchmarks/experts.py FOLDER [--layers 12] [--budget 4GiB]

The weights are random. They are written to FOLDER as the hub stores them, a tensor for each expert, and take
1.2 GB for each layer. The run needs as much again, and a little more. It writes `figures/fine_tuning.json`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from chat import SMALL, measured, publish
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

SHAPE = {
    **{"vocab_size": 151936, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4},
    **{"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    **{"norm_topk_prob": True, "max_position_embeddings": 40960, "eos_token_id": 2, "dtype": "bfloat16"},
}
TOKENS = 512


def stored_shapes(config: Qwen3MoeConfig):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() < 3:
            yield name, weight.shape
            continue
        owner, _, kind = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for expert in range(len(weight)):
            for part in parts:
                yield f"{owner}.{expert}.{part}.weight", (weight.shape[1] // len(parts), weight.shape[2])


def write_model(folder: Path, layers: int) -> int:
    """Gives the number of weights."""
    config = Qwen3MoeConfig(num_hidden_layers=layers, **SHAPE)
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    shapes = dict(stored_shapes(config))
    files = {name: f"{name.split('.')[2] if 'layers' in name else 'rest'}.safetensors" for name in shapes}
    for file in set(files.values()):
        own = {
            name: torch.empty(shapes[name], dtype=torch.bfloat16) for name in shapes if files[name] == file
        }
        for tensor in own.values():
            tensor.fill_(1) if tensor.dim() == 1 else tensor.uniform_(-0.03, 0.03)
        save_file(own, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return sum(torch.Size(shape).numel() for shape in shapes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--budget", default="4GiB")
    options = parser.parse_args()
    count, text = write_model(options.folder, options.layers), Path(__file__).parents[1] / "LICENSE"
    with tempfile.TemporaryDirectory(dir=options.folder.parent) as scratch:
        flags = (
            f"--seq-len {TOKENS} --steps 3 --lora-rank 8 --weights nf4 --budget {options.budget} --device cpu"
        )
        paths = ["--model", options.folder.resolve(), "--dataset", text, "--offload", scratch, "--out", "run"]
        paths.append("--no-merge")
        seconds, process = measured(["-m", "snugfit", "lm", "train", *flags.split(), *paths], scratch)
        lines = [json.loads(line) for line in Path(scratch, "run/metrics.jsonl").read_text().splitlines()]
    row = {"layers": options.layers, "billions": round(count / 1e9, 1), "budget": options.budget}
    row |= {"peak_mib": max(line["peak_bytes"] for line in lines) // 2**20, "process_mib": process}
    row |= {"step_seconds": round(lines[2]["seconds"] - lines[1]["seconds"]), "seconds": round(seconds)}
    publish("experts", [row | {"moved_mib": lines[2]["moved_bytes"] // 2**20}])


if __name__ == "__main__":
    main()
