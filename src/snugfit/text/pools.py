"""Data too large to shuffle at once is visited a pool at a time, in an order that follows from the seed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Visit(NamedTuple):
    epoch: int
    turn: int  # among the epoch's pools
    pool: int
    steps: range


def visit_at(step: int, pool_steps: NDArray[np.int64], seed: int) -> Visit:
    """`pool_steps` has the number of steps in each pool. Steps count from 1."""
    epoch, place = divmod(step - 1, int(pool_steps.sum()))
    pools = np.random.default_rng([seed, epoch]).permutation(len(pool_steps))
    ends = pool_steps[pools].cumsum()
    turn = int(np.searchsorted(ends, place, side="right"))
    stop, pool = step - place + int(ends[turn]), int(pools[turn])
    return Visit(epoch, turn, pool, range(stop - int(pool_steps[pool]), stop))
