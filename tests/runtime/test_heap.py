import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from snugfit.runtime import heap
from snugfit.runtime.ledger import Ledger

pytestmark = pytest.mark.skipif(heap.glibc() is None, reason="other allocators are left alone")

MiB = 2**20
PROGRAM = """
import sys, psutil, torch, snugfit
from torch import nn
from snugfit.diagnostics.allocator import process_peak

torch.set_num_threads(2)
model = nn.Sequential(*(m for _ in range(30) for m in (nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))))
budget = snugfit.Budget("200MiB", model)

def step(rows):
    with budget:
        model(torch.ones(rows, 8)).sum().backward()

step(1000)  # loads code
before = psutil.Process().memory_info().rss
for rows in (50_000, 60_000, 40_000):
    step(rows)
print(process_peak() - before)
budget._engine._pool.heap = None
for rows in (50_000, 60_000, 40_000):
    step(rows)
print(process_peak() - before)
"""


def test_the_process_grows_by_little_more_than_the_limit():
    output = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=True).stdout
    tended, left_alone = map(int, output.split())
    assert tended <= 1.15 * 200 * MiB < left_alone


@pytest.fixture
def process(monkeypatch):
    """A heap under a limit of 100 MiB, in a made-up process whose trims free nothing."""
    process = SimpleNamespace(resident=500 * MiB, library=mock.Mock())
    monkeypatch.setattr(heap, "_resident", lambda: process.resident)
    process.heap = heap.Heap(process.library, Ledger(torch.device("cpu")), 100 * MiB)
    process.library.sbrk.return_value = process.heap._start + 64 * MiB
    process.options = lambda: dict(call.args for call in process.library.mallopt.call_args_list)
    return process


def test_malloc_is_left_alone_while_the_process_is_within_the_limit_and_tensors_are_small(process):
    for _ in range(30):
        process.heap.expect(30 * MiB)
    process.heap.end_block()
    assert process.library.mock_calls == []


def test_a_large_tensor_goes_on_huge_pages_with_no_trim(process):
    process.heap.expect(64 * MiB)
    assert process.options() == heap._ALL_FROM_THE_HEAP
    assert (process.library.madvise.call_count, process.library.malloc_trim.call_count) == (1, 0)


def test_a_distant_limit_does_not_let_freed_memory_pile_up(process):
    process.heap.expect(64 * MiB)
    process.resident += 35 * MiB
    process.heap.expect(64 * MiB)
    assert process.library.malloc_trim.call_count == 1


def test_memory_that_is_not_the_tensors_causes_one_trim_and_not_one_for_each_call(process):
    process.resident += 1000 * MiB
    for _ in range(10):
        process.heap.expect(90 * MiB)
    assert process.library.malloc_trim.call_count == 1


def test_mallocs_options_are_put_back_after_a_block_and_before_the_heap_is_too_wide_to_fork(process):
    process.resident += 1000 * MiB
    for put_back in (process.heap.end_block, lambda: process.heap.expect(2**50)):
        process.heap.expect(90 * MiB)
        assert process.options() == heap._ALL_FROM_THE_HEAP
        put_back()
        assert process.options() == heap._AS_USUAL
