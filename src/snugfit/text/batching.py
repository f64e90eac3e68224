"""Batches pairs of like length. Any step's batch follows from its number, so a run resumes exactly."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snugfit.text.lines import IdPair
from snugfit.text.pools import visit_at
from snugfit.text.spool import Spool

# Examples are sorted a pool at a time. Pool k has every example whose number leaves the remainder k.
_POOL_EXAMPLES = 2**16
# The length at which attention's weights take about as much memory as all else.
_ATTENTION_LENGTH = 512

_Numbers = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class BatchSize:
    count: int
    in_tokens: bool  # with padding, on the longer side; otherwise in examples
    first_bucket: int = 8
    bucket_growth: float = 1.1

    def bucket_ends(self, lengths: _Numbers) -> _Numbers:
        """Each length, rounded up to the longest of its bucket."""
        ends, longest = [self.first_bucket], lengths.max()
        while ends[-1] < longest:
            ends.append(max(ends[-1] + 1, int(ends[-1] * self.bucket_growth)))
        return np.array(ends)[np.searchsorted(ends, lengths)]

    def rows(self, length: int, processes: int) -> int:
        return max(processes, self.count * processes // (length if self.in_tokens else 1))


class Batcher:
    """An epoch has each example once. Its batches are for all processes together."""

    def __init__(self, spool: Spool, size: BatchSize, processes: int, seed: int) -> None:
        self._spool, self._size, self._processes, self._seed = spool, size, processes, seed
        self._pools = math.ceil(len(spool) / _POOL_EXAMPLES)
        counts, self._heaviest = [], np.zeros(0, dtype=np.int64)
        for pool in range(self._pools):
            batches = self._arrange(0, pool)
            counts.append(len(batches))  # shuffling never changes it
            self._heaviest = max([self._heaviest, *batches], key=self._weight)
        self._counts = np.array(counts)
        self.epoch_steps = sum(counts)
        self._steps_at_hand = range(0)

    def batch(self, step: int) -> list[IdPair]:
        """Steps count from 1."""
        if step not in self._steps_at_hand:
            epoch, _, pool, self._steps_at_hand = visit_at(step, self._counts, self._seed)
            self._at_hand = self._arrange(epoch, pool)
        return self._read(self._at_hand[step - self._steps_at_hand.start])

    def heaviest(self) -> list[IdPair]:
        """The batch of the first epoch that is likely to need the most memory."""
        return self._read(self._heaviest)

    def _read(self, members: _Numbers) -> list[IdPair]:
        return [self._spool[index] for index in members.tolist()]

    def _weight(self, members: _Numbers) -> int:
        length = max(map(self._spool.longer_side, members.tolist()), default=0)
        return len(members) * length * (length + _ATTENTION_LENGTH)

    def _arrange(self, epoch: int, pool: int) -> list[_Numbers]:
        random = np.random.default_rng([self._seed, epoch, pool + 1])
        members = np.arange(pool, len(self._spool), self._pools)
        lengths = self._size.bucket_ends(np.array(list(map(self._spool.longer_side, members.tolist()))))
        # The longest come first, and what a bucket leaves over is filled up from the next.
        order = np.lexsort((random.random(len(members)), -lengths))
        batches, start = [], 0
        while start < len(order):
            end = start + self._size.rows(int(lengths[order[start]]), self._processes)
            batches.append(members[order[start:end]])
            start = end
        return [batches[place] for place in random.permutation(len(batches))]
