"""The speed, memory and scores of `snugfit embeddings train`, which go to `figures/results.json`.

    python benchmarks/embeddings.py gensim CORPUS SIMILARITIES SIMILARITIES ANALOGIES
    python benchmarks/embeddings.py ranking CORPUS
    python benchmarks/embeddings.py memory CORPUS

CORPUS is one file. Each run is a whole command, with its reading and saving.
"""

import json
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from published import publish
from whole_commands import command_of, output_and_seconds, snugfit, timed

SEEDS, EPOCHS, MANY_WORDS = 5, 3, 1_000_000
GENSIM = f"""
import os, sys
from gensim.models import Word2Vec
corpus, objective, size, seed, output = sys.argv[1:]
settings = {{"sg": objective == "skipgram", "vector_size": int(size), "seed": int(seed), "epochs": {EPOCHS}}}
Word2Vec(corpus_file=corpus, workers=os.cpu_count(), **settings).wv.save_word2vec_format(output)
"""


def trained(run, corpus, flags):
    """Gives what the command printed, and its seconds."""
    shutil.rmtree(run, ignore_errors=True)
    return output_and_seconds(*command_of(f"embeddings train --device cpu {flags}", corpus, "--out", run))


def score(vectors, test):
    said, _ = output_and_seconds(*command_of("embeddings evaluate", vectors, test))
    return float(re.search(r"-?[\d.]+", said)[0])


def race(scratch, corpus, tests, objective, size, seeds):
    """The tools take turns. Times are medians, and scores are means."""
    results = {"snugfit": [], "gensim": []}
    for seed in range(seeds):
        flags = f"--objective {objective} --vector-size {size} --epochs {EPOCHS} --seed {seed}"
        ours = trained(scratch / "snugfit", corpus, flags)[1]
        theirs = timed(sys.executable, "-c", GENSIM, corpus, objective, size, seed, scratch / "gensim")
        for (tool, rows), seconds in zip(results.items(), (ours, theirs), strict=True):
            rows.append([seconds, *(score(scratch / tool, test) for test in tests)])
        print(objective, size, *(rows[-1] for rows in results.values()), flush=True)
    ours, theirs = map(np.array, results.values())
    ratios = theirs[:, 0] / ours[:, 0]
    return {
        "objective": objective,
        "size": size,
        "seeds": seeds,
        "seconds": [np.median(ours[:, 0]), np.median(theirs[:, 0])],
        "ratio": [np.median(ratios), ratios.min(), ratios.max()],
        "scores": np.stack([ours[:, 1:].mean(0), theirs[:, 1:].mean(0)], 1).tolist(),
    }


def with_many_words(path):
    """A made-up text of ten million tokens. Half follow Zipf's law, and half are each word five times."""
    random, odds = np.random.default_rng(0), 1 / np.arange(1, MANY_WORDS + 1)
    words = random.choice(MANY_WORDS, 5 * MANY_WORDS, p=odds / odds.sum()), np.arange(MANY_WORDS).repeat(5)
    np.savetxt(path, random.permutation(np.concatenate(words)).reshape(-1, 25), "w%d")
    return path


def gensim(scratch, corpus, *tests):
    objectives = ("skipgram", "cbow")
    for objective in objectives:  # compiles the kernel
        trained(scratch / "snugfit", corpus, f"--objective {objective} --steps 1")
    runs = [(each, size, seeds) for size, seeds in ((100, SEEDS), (300, 1)) for each in objectives]
    publish("results.json", "against_gensim", [race(scratch, corpus, tests, *run) for run in runs])
    text = with_many_words(scratch / "text")
    publish("results.json", "many_words", [race(scratch, text, (), each, 100, 1) for each in objectives])


def ranking(scratch, corpus):
    """A budget takes the steps through autograd, and with this much room it counts few of them."""
    ways = {"the kernel": "", "autograd, with `--budget 1GiB`": "--budget 1GiB"}
    snugfit("embeddings train --device cpu --steps 1", corpus, "--out", scratch / "first")
    rounds = {way: [] for way in ways}
    for way, flags in [*ways.items()] * 3:
        said, seconds = trained(scratch / "run", corpus, f"--epochs 10 {flags}")
        last = json.loads((scratch / "run/metrics.jsonl").read_text().splitlines()[-1])
        windows = int(re.search(r"([\d,]+) windows\n", said)[1].replace(",", ""))
        rounds[way].append((10 * windows / last["seconds"], seconds))
    medians = {way: map(statistics.median, zip(*own, strict=True)) for way, own in rounds.items()}
    rows = [{"way": way, "rate": rate, "seconds": seconds} for way, (rate, seconds) in medians.items()]
    publish("results.json", "ranking", rows)


def memory(scratch, corpus):
    rows = []
    for copies in (1, 10, 100):
        (scratch / "text").write_bytes(Path(corpus).read_bytes() * copies)
        rows.append({"copies": copies})
        for objective, steps in (("ranking", 4000), ("skipgram", 10)):
            flags = f"--objective {objective} --min-count {5 * copies} --steps {steps}"
            said, _ = trained(scratch / "run", scratch / "text", flags)
            rows[-1][objective] = re.findall(r"process peak (\S+ \S+)", said)[-1]
    publish("results.json", "embedding_memory", rows)


if __name__ == "__main__":
    benchmark = {each.__name__: each for each in (gensim, ranking, memory)}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        benchmark(Path(folder), *sys.argv[2:])
