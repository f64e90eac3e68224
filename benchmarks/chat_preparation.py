"""The time that `lm train` takes to turn records into tokens, at first and when a run resumes.

    python benchmarks/chat_preparation.py CHATS

CHATS is as for `against_trl.py`. It writes `figures/fine_tuning.json`.
"""

import argparse
import io
import json
import random
import tempfile
import time
from datetime import date
from pathlib import Path

from against_trl import alpaca, gsm8k
from chat import SMALL, publish

from snugfit.recipes.lm.corpus import Corpus
from snugfit.recipes.lm.kept_examples import KeptExamples
from snugfit.recipes.lm.preparing import Tokenizing
from snugfit.recipes.lm.pretrained import Pretrained
from snugfit.recipes.lm.settings import TextSettings
from snugfit.training.display import Display


def long_conversations(chats: Path) -> list[dict]:
    """Each has 100 of GSM8K's problems and their solutions, cut to 150 characters."""
    problems, chance = gsm8k(chats), random.Random(0)
    drawn = (chance.sample(problems, 100) for _ in range(50))
    turns = ([turn for row in rows for turn in (*row["prompt"], *row["completion"])] for rows in drawn)
    return [{"messages": [turn | {"content": turn["content"][:150]} for turn in each]} for each in turns]


def seconds_of(records: list[dict], length: int) -> dict[str, float]:
    pretrained, text, times = Pretrained(SMALL), TextSettings(combine=None, encoding="utf-8"), {}
    with tempfile.TemporaryDirectory() as scratch, Display(io.StringIO(), "error") as display:
        (path := Path(scratch, "data.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in records))
        for name in ("first", "again"):
            kept, started = KeptExamples(Path(scratch, "examples")), time.perf_counter()
            kept.get(Corpus(str(path), text), Tokenizing(pretrained, length, text, date.today()), display)
            kept.store()
            times[name] = round(time.perf_counter() - started, 2)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chats", type=Path)
    chats = parser.parse_args().chats
    cases = [("19,980 of Alpaca", alpaca(chats) * 20, 1024)]
    cases += [("50 of 200 turns", long_conversations(chats), length) for length in (1024, 8192)]
    rows = [{"records": name, "length": length} | seconds_of(data, length) for name, data, length in cases]
    publish("preparation", rows)


if __name__ == "__main__":
    main()
