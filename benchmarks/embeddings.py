"""The speed, memory and quality of `snugfit embeddings train`, on one thread.

python benchmarks/embeddings.py speed CORPUS | vocabulary | memory CORPUS | quality CORPUS TEST_FILE...
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn

from snugfit import cli
from snugfit.text.files import find_files

ROUNDS = 5


def snugfit(*arguments: object) -> None:
    sys.argv = ["snugfit", "embeddings", *map(str, arguments), "--log-level", "warning"]
    try:
        cli.main()
    except SystemExit as exit:
        if exit.code:  # or a command that failed would be timed as a fast one
            raise


def trained(scratch: Path, *arguments: object) -> Path:
    run = Path(tempfile.mkdtemp(dir=scratch))
    snugfit("train", *arguments, "--device", "cpu", "--out", run)
    return run


def sentences_of(corpus: str) -> list[list[str]]:
    lines = (line for file in find_files(corpus) for line in file.read_text(encoding="utf-8").split("\n"))
    return [words for words in map(str.split, lines) if words]


def plain_loop(windows: torch.Tensor, words: int, epochs: int) -> None:
    table = nn.Embedding(words, 64, sparse=True)
    model = nn.Sequential(table, nn.Flatten(), nn.Linear(320, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    for _ in range(epochs):
        for true in windows[torch.randperm(len(windows))].split(512):
            false = true.clone()
            false[:, 2] = torch.randint(words, (len(true),))
            (1 - model(true) + model(false)).relu().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def speed(scratch: Path, corpus: str) -> None:
    """snugfit's time has its reading and saving in it. The plain loop starts from windows in memory."""
    sentences, epochs = sentences_of(corpus), 3
    counts = Counter(word for words in sentences for word in words)
    ids = {word: id for id, (word, count) in enumerate(counts.most_common(), 4) if count >= 5}
    lines = (torch.tensor([3, 1, *(ids.get(word, 0) for word in words), 2, 3]) for words in sentences)
    windows = torch.cat([line.unfold(0, 5, 1) for line in lines])
    methods = {
        "plain": lambda: plain_loop(windows, len(ids) + 4, epochs),
        "snugfit": lambda: trained(scratch, corpus, "--epochs", epochs),
        "snugfit, --budget 1GiB": lambda: trained(scratch, corpus, "--epochs", epochs, "--budget", "1GiB"),
    }
    trained(scratch, corpus, "--steps", 1)  # loads the code
    rates = {name: [] for name in methods}
    for _ in range(ROUNDS):
        for name, method in methods.items():
            started = time.perf_counter()
            method()
            rates[name].append(epochs * len(windows) / (time.perf_counter() - started))
    for name, own in rates.items():
        print(f"{name}: {statistics.median(own):,.0f} windows/s, {ratios(own, rates['plain'])} times plain")


def ratios(ones: list[float], others: list[float]) -> str:
    each = [one / other for one, other in zip(ones, others, strict=True)]
    return f"{statistics.median(each):.2f} ({min(each):.2f}-{max(each):.2f})"


def vocabulary(scratch: Path) -> None:
    """Made-up texts of a million tokens that follow Zipf's law, over all of each vocabulary."""
    sizes = (10_000, 1_000_000)
    for size in sizes:
        odds = 1 / np.arange(1, size + 1)
        text = np.random.default_rng(0).choice(size, (40_000, 25), p=odds / odds.sum())
        np.savetxt(scratch / f"text{size}", text, "%d")
        np.savetxt(scratch / f"words{size}", np.arange(size), "%d")
    for flags in ([], ["--budget", "1GiB"]):
        seconds = {size: [] for size in sizes}
        for size in sizes * 3:
            run = trained(scratch, scratch / f"text{size}", scratch / f"words{size}", "--steps", 2000, *flags)
            first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
            seconds[size].append((last["seconds"] - first["seconds"]) / (last["step"] - first["step"]))
            shutil.rmtree(run)
        small, large = seconds.values()
        steps = ", ".join(f"{1000 * statistics.median(each):.2f} ms" for each in (small, large))
        print(*flags, f"a step with 10,000 and 1,000,000 words: {steps}, {ratios(large, small)}")


def memory(scratch: Path, corpus: str) -> None:
    text = "\n".join(map(" ".join, sentences_of(corpus))) + "\n"
    for copies in (1, 10, 100):
        (scratch / "text").write_text(text * copies, encoding="utf-8")
        flags = [scratch / "text", "--min-count", 5 * copies, "--steps", 4000, "--out", scratch / str(copies)]
        command = [sys.executable, "-m", "snugfit", "embeddings", "train", *map(str, flags)]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        print(f"{copies} times the text:", re.findall(r"process peak \S+ \S+", said)[-1])


def quality(scratch: Path, corpus: str, *tests: str) -> None:
    """Both have 64 dimensions, 10 epochs and the words seen 5 times. gensim's other settings are its own."""
    from gensim.models import Word2Vec

    def skip_gram() -> Path:
        model = Word2Vec(sentences_of(corpus), vector_size=64, sg=1, epochs=10, workers=1, seed=0)
        model.wv.save_word2vec_format(scratch / "skip-gram.txt")
        return scratch / "skip-gram.txt"

    for name, train in (("snugfit", lambda: trained(scratch, corpus, "--epochs", 10)), ("gensim", skip_gram)):
        started = time.perf_counter()
        vectors = train()
        print(f"== {name}, {time.perf_counter() - started:.0f} s")
        for word in ("three", "January"):
            snugfit("neighbors", vectors, word)
        for test in tests:
            print(Path(test).name)
            snugfit("evaluate", vectors, test)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    benchmark = {each.__name__: each for each in (speed, vocabulary, memory, quality)}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        benchmark(Path(folder), *sys.argv[2:])
