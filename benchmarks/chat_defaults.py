"""Held-out loss after one epoch with `lm train`'s defaults for records, and with those for running text.

    python benchmarks/chat_defaults.py CHATS

CHATS is as for `against_trl.py`. It writes `figures/fine_tuning.json`.
"""

import argparse
import json
import tempfile
from pathlib import Path

from against_trl import alpaca, gsm8k
from chat import SMALL, measured, publish

TRAINED, HELD_OUT = 96, 32
OF_TEXT = "--batch_size 1 --learning_rate 2e-5 --schedule constant --warmup-steps 0 --clip-norm 0"
TUNINGS = {"LoRA of rank 8": "--lora-rank 8", "All weights": ""}


def losses(records: list[dict], flags: str) -> tuple[float, float, float]:
    """The held-out loss before and after, and the seconds of the command."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, part in (("train", records[:TRAINED]), ("held", records[-HELD_OUT:])):
            Path(scratch, f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
        fixed = f"--model {SMALL} --dataset train.jsonl --val-dataset held.jsonl --seq-len 512 --out run"
        seconds, _ = measured(f"-m snugfit lm train {fixed} --sample-every 0 {flags}".split(), scratch)
        lines = [json.loads(line) for line in Path(scratch, "run/metrics.jsonl").read_text().splitlines()]
    return round(lines[0]["initial_val_loss"], 3), round(lines[-1]["val_loss"], 3), round(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chats", type=Path)
    chats, rows = parser.parse_args().chats, []
    for data, read in (("GSM8K", gsm8k), ("Alpaca", alpaca)):
        for tuning, flags in TUNINGS.items():
            before, new, seconds = losses(read(chats), flags)
            _, old, old_seconds = losses(read(chats), f"{flags} {OF_TEXT}")
            rows.append({"data": data, "tuning": tuning, "before": before, "of_records": new, "of_text": old})
            rows[-1] |= {"seconds": seconds, "seconds_of_text": old_seconds}
            publish("defaults", rows)


if __name__ == "__main__":
    main()
