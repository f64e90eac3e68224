"""Whole fine-tuning jobs with `snugfit lm train` and with TRL, for `figures/fine_tuning.json`.

    python benchmarks/against_trl.py CHATS [JOB ...]

CHATS is a folder with `alpaca_en_demo.json` and `dpo_en_demo.json` of LLaMA-Factory, and `gsm8k_test.jsonl`.
Each job is one epoch of LoRA of rank 8 on SmolLM2-135M-Instruct, in batches of 8. Each command runs alone.
"""

import argparse
import io
import json
import tempfile
import timeit
from datetime import date
from pathlib import Path
from typing import NamedTuple

from chat import FIGURES, SMALL, measured, publish

RANK, BATCH = 8, 8
_TRL = """
import json, sys
import datasets, peft, trl
model, name, length, precision, checkpoints = json.loads(sys.argv[1])
data = datasets.Dataset.from_list([json.loads(line) for line in open("data.jsonl", encoding="utf-8")])
arguments = getattr(trl, name + "Config")(
    "trl", per_device_train_batch_size=8, num_train_epochs=1, max_length=length, use_cpu=True, report_to=[],
    bf16=precision == "bf16", gradient_checkpointing=checkpoints,
    model_init_kwargs={"dtype": "bfloat16" if precision == "bf16" else "float32"},
)
lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = getattr(trl, name + "Trainer")(model, args=arguments, train_dataset=data, peft_config=lora)
trainer.train()
trainer.save_model()
"""


def turn(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": text}


def alpaca(chats: Path) -> list[dict]:
    rows = json.loads((chats / "alpaca_en_demo.json").read_text(encoding="utf-8"))
    prompts = ("\n\n".join(filter(str.strip, (row["instruction"], row["input"]))) for row in rows)
    return [
        {"prompt": [turn("user", prompt)], "completion": [turn("assistant", row["output"])]}
        for prompt, row in zip(prompts, rows, strict=True)
    ]


def gsm8k(chats: Path) -> list[dict]:
    rows = map(json.loads, (chats / "gsm8k_test.jsonl").read_text(encoding="utf-8").splitlines())
    return [
        {"prompt": [turn("user", row["question"])], "completion": [turn("assistant", row["answer"])]}
        for row in rows
    ]


def conversations(chats: Path) -> list[dict]:
    """Three problems each, after a system prompt with three solved ones. The last reply is trained."""
    turns = [each for row in gsm8k(chats) for each in (*row["prompt"], *row["completion"])]
    system = turn("system", "\n\n".join(each["content"] for each in turns[:6]))
    return [
        {"prompt": [system, *turns[start : start + 5]], "completion": [turns[start + 5]]}
        for start in range(6, len(turns) - 6, 6)
    ]


def preferences(chats: Path) -> list[dict]:
    """Those with a prompt of under 1,000 characters, so that neither tool leaves any out."""
    roles = {"human": "user", "gpt": "assistant", "system": "system"}
    rows = json.loads((chats / "dpo_en_demo.json").read_text(encoding="utf-8"))
    return [
        {"prompt": [turn(roles[each["from"]], each["value"]) for each in row["conversations"]]}
        | {side: [turn("assistant", row[side]["value"])] for side in ("chosen", "rejected")}
        for row in rows
        if sum(len(each["value"]) for each in row["conversations"]) < 1000
    ]


class Job(NamedTuple):
    read: object
    records: int
    length: int
    checkpointing: tuple[bool, ...] = (False,)  # TRL's settings to try
    flags: tuple[str, ...] = ("",)  # snugfit's
    precision: str = "bf16"
    trainer: str = "SFT"


JOBS = {
    "Alpaca": Job(alpaca, 96, 512, (False, True), ("", "--weights nf4")),
    "Alpaca in fp32": Job(alpaca, 96, 512, flags=("--precision fp32",), precision="fp32"),
    "GSM8K": Job(gsm8k, 96, 512),
    "Conversations": Job(conversations, 24, 2048, (True,)),
    "DPO": Job(preferences, 32, 512, (True,), ("--objective dpo",), trainer="DPO"),
}


def arithmetic_seconds(job: Job, path: Path) -> float:
    """The time of the job's products, with no padding or repeated prompt, at this machine's best rate."""
    import torch

    from snugfit.recipes.lm.corpus import Corpus
    from snugfit.recipes.lm.layout import NO_LABEL, end_to_end
    from snugfit.recipes.lm.model import TunedModel
    from snugfit.recipes.lm.preparing import Tokenizing, prepare
    from snugfit.recipes.lm.pretrained import Pretrained
    from snugfit.recipes.lm.settings import TextSettings, Tuning
    from snugfit.training.display import Display

    pretrained, text, is_dpo = (
        Pretrained(SMALL),
        TextSettings(combine=None, encoding="utf-8"),
        job.trainer == "DPO",
    )
    with Display(io.StringIO(), "error") as display:
        examples = prepare(
            Corpus(str(path), text), Tokenizing(pretrained, job.length, text, date.today(), is_dpo), display
        )
    model, config = TunedModel.without_weights(pretrained, Tuning()).model, pretrained.config
    head = model.lm_head.weight.numel()
    body, attention = model.num_parameters() - head, config.num_hidden_layers * config.hidden_size
    operations = 0
    for start in range(0, len(examples), BATCH):
        row = end_to_end([examples[n] for n in range(start, min(start + BATCH, len(examples)))]).tensors
        products = 2 * (body * row["inputs"].numel() + head * int((row["labels"] != NO_LABEL).sum()))
        scores = 4 * attention * int((row["positions"] + 1).sum())
        # Backward takes one more product with each frozen weight, and two for each of attention's.
        operations += (2 + is_dpo) * products + (3 + is_dpo) * scores
    square = torch.randn(2048, 2048, dtype=torch.bfloat16 if job.precision == "bf16" else torch.float32)
    return operations * min(timeit.repeat(lambda: square @ square, number=3, repeat=8)) / (3 * 2 * 2048**3)


def run(name: str, job: Job, chats: Path) -> list[dict]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "data.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in job.read(chats)[: job.records]))
        times = {}
        for checkpoints in job.checkpointing:
            given = json.dumps([SMALL, job.trainer, job.length, job.precision, checkpoints])
            times["TRL" + " with checkpointing" * checkpoints] = measured(["-c", _TRL, given], scratch)
        best = min(seconds for seconds, _ in times.values())
        for number, flags in enumerate(job.flags):
            fixed = (
                f"--model {SMALL} --dataset data.jsonl --lora-rank {RANK} --seq-len {job.length} --device cpu"
            )
            command = f"-m snugfit lm train {fixed} --out run{number} {flags}".split()
            times[f"`{f'lm train {flags}'.strip()}`"] = measured(command, scratch)
        bound = round(arithmetic_seconds(job, path))
    return [
        {"job": name, "tool": tool, "seconds": round(seconds), "speed": round(best / seconds, 1)}
        | {"process_mib": process, "arithmetic_seconds": bound}
        for tool, (seconds, process) in times.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chats", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="JOB", help=", ".join(JOBS))
    options = parser.parse_args()
    for name in options.jobs:
        rows = run(name, JOBS[name], options.chats)
        others = json.loads(FIGURES.read_text(encoding="utf-8")).get("chat_against_trl", [])
        rows += [row for row in others if row["job"] != name]
        publish("against_trl", sorted(rows, key=lambda row: list(JOBS).index(row["job"])))


if __name__ == "__main__":
    main()
