"""The figures of docs/benchmarks/fine-tuning.md, which it writes to `figures/fine_tuning.json`.

    python benchmarks/chat.py budgets SCITLDR
    python benchmarks/chat.py largest SCITLDR
    python benchmarks/chat.py floors

SCITLDR is a folder with SciTLDR's summaries and titles, one on each line: train.target, train.title,
dev.target and dev.title. Each run is `snugfit lm train` in a process of its own.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import published

FIGURES = published.FOLDER / "fine_tuning.json"
SMALL, LARGEST = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
BUDGETS = {
    "--lora-rank 8 --weights bf16 --budget 400MiB": "--learning-rate 5e-4",
    "--lora-rank 8 --weights nf4 --budget 260MiB": "--learning-rate 5e-4",
    "--offload --budget 300MiB": "--learning-rate 5e-5",
}
LLAMA_8B = {  # the sizes of Llama 3.1 8B
    **{"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    **{"model_type": "llama", "dtype": "bfloat16", "tie_word_embeddings": False},
}
FLOORS = [
    "--lora-rank 8 --weights nf4 --fused",
    "--lora-rank 8 --weights bf16 --fused",
    "--optimizer adamw8bit",
    "--fused",
]
# Imports what a run will, notes the process's size, and runs the command.
_MEASURED = """
import atexit, json, sys
import accelerate, bitsandbytes, peft, torch.utils.tensorboard, transformers.models.llama.modeling_llama
import snugfit.cli.app, snugfit.recipes.lm.train
from snugfit.diagnostics.allocator import process_peak
libraries = process_peak()
atexit.register(lambda: print(json.dumps([libraries, process_peak()])))
snugfit.cli.main()
"""


def publish(table: str, rows: list[dict[str, object]]) -> None:
    published.publish(FIGURES.name, f"chat_{table}", rows)


def measured(arguments: list[object], folder: str | Path) -> tuple[float, int]:
    """Runs Python on Linux. Gives the seconds of the whole command, and its highest resident size in MiB."""
    started, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, *map(str, arguments)], cwd=folder) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - started, peak // 1024


def write_conversations(scitldr: Path, part: str, path: Path) -> None:
    summaries, titles = (
        (scitldr / f"{part}.{kind}").read_text(encoding="utf-8").splitlines() for kind in ("target", "title")
    )
    with path.open("w", encoding="utf-8") as file:
        for summary, title in zip(summaries, titles, strict=True):
            turns = [("human", f"Write the title of this paper: {summary}"), ("gpt", title)]
            print(
                json.dumps({"conversations": [{"from": who, "value": text} for who, text in turns]}),
                file=file,
            )


def train(scitldr: Path, model: str, flags: str, schedule: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        for part in ("train", "dev"):
            write_conversations(scitldr, part, Path(scratch, f"{part}.jsonl"))
        fixed = f"--model {model} --dataset train.jsonl --val-dataset dev.jsonl --out run --device cpu"
        fixed += " --precision fp32 --schedule constant --warmup-steps 0 --clip-norm 0"
        command = [sys.executable, "-c", _MEASURED, "lm", "train", *f"{fixed} {flags} {schedule}".split()]
        said = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, text=True)
        print(said.stdout)
        said.check_returncode()
        lines = [json.loads(line) for line in Path(scratch, "run/metrics.jsonl").read_text().splitlines()]
        [checkpoint] = Path(scratch, "run/checkpoints").iterdir()
        libraries, process = json.loads(said.stdout.splitlines()[-1])
        return {
            "flags": flags,
            "loss_before": round(lines[0]["initial_val_loss"], 3),
            "loss_after": round(lines[-1]["val_loss"], 3),
            "peak_mib": round(max(line["peak_bytes"] for line in lines) / 2**20),
            "libraries_mib": round(libraries / 2**20),
            "process_mib": round((process - libraries) / 2**20),
            "checkpoint_mib": round(checkpoint.stat().st_size / 2**20),
            "step_seconds": round((lines[-2]["seconds"] - lines[0]["seconds"]) / (len(lines) - 2), 1),
        }


def floor_of(flags: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(LLAMA_8B))
        fixed = ["--model", scratch, "--seq-len", "2048", "--precision", "bf16", "--device", "cpu", "--json"]
        fixed.append("--floor-only")
        said = subprocess.check_output([sys.executable, "-m", "snugfit", "estimate", *fixed, *flags.split()])
    print(flags, said.decode(), flush=True)
    return round(json.loads(said)["floor"] / 2**30, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["budgets", "largest", "floors"])
    parser.add_argument("scitldr", type=Path, nargs="?")
    options = parser.parse_args()
    if options.table == "floors":
        rows = [
            {"flags": each, "gib": floor_of(each), "offload_gib": floor_of(f"{each} --offload")}
            for each in FLOORS
        ]
    elif options.scitldr is None:
        parser.error(f"{options.table} needs SCITLDR")
    elif options.table == "budgets":
        schedule = "--steps 10 --batch-size 2 --val-batch-size 2 --val-batch-count 10"
        rows = [train(options.scitldr, SMALL, flags, f"{rate} {schedule}") for flags, rate in BUDGETS.items()]
    else:
        schedule = "--learning-rate 5e-4 --steps 12 --batch-size 2 --val-batch-size 4 --val-batch-count 5"
        rows = [train(options.scitldr, LARGEST, "--lora-rank 8 --weights nf4 --budget 2GiB", schedule)]
    publish(options.table, rows)


if __name__ == "__main__":
    main()
