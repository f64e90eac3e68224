"""Keeps a block around a whole training loop from growing, by ending each step as a block would end."""

from snugfit.runtime.leaves import Leaves
from snugfit.runtime.pool import Pool
from snugfit.runtime.replay import Replayer

# One step may take turns between this many updates, as a GAN's does, or this many calls of backward.
_MOST_UPDATES, _MOST_BACKWARDS = 2, 64


class Loop:
    """The steps of one block. It tells the guide where each begins and ends."""

    def __init__(self, pool: Pool, leaves: Leaves, replayer: Replayer) -> None:
        self._pool = pool
        self._leaves = leaves
        self._replayer = replayer
        self._updates = self._backwards = 0
        self._replayed_before = 0.0  # seconds, in the block's earlier steps

    def begin_block(self) -> None:
        self._updates = self._backwards = 0
        self._leaves.has_written_weights = False
        self._begin_step()

    def _begin_step(self) -> None:
        self._replayed_before = self._replayer.seconds
        self._pool.guide.begin_block(self._pool.setting())

    def end_step(self, has_failed: bool = False) -> None:
        seconds = None if has_failed else self._replayer.seconds - self._replayed_before
        self._pool.guide.end_block(seconds, self._pool.limit - self._pool.margin)

    def before_next_forward(self) -> None:
        """Called before the first recorded operator after each backward."""
        has_updated, self._leaves.has_written_weights = self._leaves.has_written_weights, False
        self._updates += has_updated
        self._backwards = 0 if has_updated else self._backwards + 1
        is_long = self._backwards > _MOST_BACKWARDS
        if has_updated or is_long:
            self._leaves.forget_inputs()
        if is_long or (has_updated and self._updates > _MOST_UPDATES):
            self.end_step()
            self._leaves.cut_tape()
            self._pool.tape.cost_before_block = self._pool.tape.cost
            self._begin_step()
