import random
import tracemalloc

import pytest

from snugfit.text import batching
from snugfit.text.batching import Batcher, BatchSize
from snugfit.text.spool import Spool

TOKENS = BatchSize(count=64, in_tokens=True)


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(batching, "_POOL_EXAMPLES", 150)


def numbered_pairs(count):
    chance = random.Random(0)
    for number in range(count):
        length = 200 if number == 7 else chance.randint(1, 30)
        yield [number] * length, [number] * chance.randint(1, length + 2)


def numbers(batcher, steps):
    return [[source[0] for source, _ in batcher.batch(step)] for step in steps]


@pytest.mark.parametrize("size", [TOKENS, BatchSize(count=32, in_tokens=False)])
def test_each_epoch_has_every_example_once_in_a_new_order(size):
    batcher = Batcher(Spool(numbered_pairs(400)), size, 1, seed=0)
    steps = batcher.steps
    first, second = (numbers(batcher, range(start + 1, start + steps + 1)) for start in (0, steps))
    assert first != second
    for epoch in (first, second):
        assert sorted(number for batch in epoch for number in batch) == list(range(400))


def test_the_size_counts_padded_tokens_and_a_longer_example_is_alone():
    batcher = Batcher(Spool(numbered_pairs(400)), TOKENS, 1, seed=0)
    batches = [batcher.batch(step + 1) for step in range(batcher.steps)]
    padded = [len(batch) * max(len(side) for pair in batch for side in pair) for batch in batches]
    assert sorted(padded)[-2:] == [64, 200]
    assert sum(max(map(len, pair)) for batch in batches for pair in batch) > 0.9 * sum(padded)
    assert [source[0] for source, _ in batcher.heaviest()] == [7]


def test_a_batch_depends_on_its_step_and_the_seed_alone():
    spool = Spool(numbered_pairs(400))
    in_order = numbers(Batcher(spool, TOKENS, 1, seed=0), range(1, 301))
    assert numbers(Batcher(spool, TOKENS, 1, seed=0), [300, 2, 150]) == [in_order[n] for n in (299, 1, 149)]
    assert numbers(Batcher(spool, TOKENS, 1, seed=1), range(1, 301)) != in_order


def test_memory_does_not_grow_with_the_data():
    def peak(count):
        tracemalloc.start()
        try:
            Batcher(Spool(numbered_pairs(count)), TOKENS, 1, seed=0).batch(1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(300)
    assert peak(6000) - peak(300) < 5700  # less than a byte for each example
