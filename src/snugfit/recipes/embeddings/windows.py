"""A corpus's windows, kept on disk and shuffled a pool at a time. A step's batch follows from its number."""

import math
from array import array
from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from snugfit.recipes.embeddings.settings import Shape
from snugfit.recipes.embeddings.vocabulary import END, PAD, START, UNKNOWN, Vocabulary
from snugfit.text.pools import visit_at
from snugfit.text.sentences import Piece
from snugfit.text.temporary import temporary_file, writing_temporary_file

# Pool k has every block whose number leaves the remainder k, and so some of each part of the corpus.
_BLOCK_IDS = 512
_POOL_BLOCKS = 1024

Ids = NDArray[np.int32]


class Windows:
    """The ids are read and not mapped, since a mapped page that has been touched counts as resident."""

    def __init__(self, pieces: Iterator[Piece], vocabulary: Vocabulary, shape: Shape, padding: bool) -> None:
        self._left, self._right, self._padding = shape.left_context, shape.right_context, padding
        self._file = temporary_file(self)
        self.tokens = self.unknown = 0
        self.shape, self.words = shape, len(vocabulary.words)
        gap, is_in_sentence = [PAD] * max(self._left, self._right), False
        with writing_temporary_file():
            self._file.write(array("i", gap))
            for words, ends in pieces:
                ids = vocabulary.encode(words)
                self.tokens, self.unknown = self.tokens + len(ids), self.unknown + ids.count(UNKNOWN)
                if ids and not is_in_sentence:
                    ids, is_in_sentence = [START, *ids], True
                if ends and is_in_sentence:
                    ids, is_in_sentence = [*ids, END, *gap], False
                self._file.write(array("i", ids))
            self._file.flush()
        self._blocks = math.ceil(self._file.tell() / array("i").itemsize / _BLOCK_IDS)
        self.pools = math.ceil(self._blocks / _POOL_BLOCKS)

    def pool(self, number: int) -> tuple[Ids, NDArray[np.intp]]:
        """The window at each place of the pool, and the places where one is centred on a word."""
        blocks, width = range(number, self._blocks, self.pools), self._left + 1 + self._right
        ids = np.full((len(blocks), _BLOCK_IDS + width - 1), PAD, dtype=np.int32)
        for row, block in zip(ids, blocks, strict=True):
            self._file.seek(block * _BLOCK_IDS * ids.itemsize)
            self._file.readinto(row.data)
        is_usable = (ids > PAD) | (ids == UNKNOWN)
        is_usable[:, : self._left] = is_usable[:, self._left + _BLOCK_IDS :] = False  # other blocks' centres
        windows = sliding_window_view(ids.ravel(), width)
        is_usable = is_usable.ravel()[self._left :][: len(windows)]
        if not self._padding:
            is_usable &= ~sliding_window_view(ids.ravel() == PAD, width).any(1)
        return windows, np.flatnonzero(is_usable)


class Epochs:
    """An epoch has each window once, and a few twice: a pool's last batch is filled up from its first."""

    def __init__(self, windows: Windows, size: int, seed: int, advance: Callable[[int, int], None]) -> None:
        self._windows, self._size, self._seed = windows, size, seed
        counts = []
        self.occurrences = np.zeros(windows.words, dtype=np.int64)  # of each word, as a centre
        for pool in range(windows.pools):
            advance(pool, windows.pools)
            rows, places = windows.pool(pool)
            counts.append(len(places))
            np.add.at(self.occurrences, rows[places, windows.shape.left_context], 1)
        self._pool_steps = -(-np.array(counts) // size)
        self.count, self.steps = sum(counts), int(self._pool_steps.sum())
        self._steps_at_hand = range(0)

    def batch(self, step: int) -> Ids:
        """Steps count from 1."""
        if step not in self._steps_at_hand:
            self._shuffle_pool_of(step)
        start = (step - self._steps_at_hand.start) * self._size
        return self._pool[self._order.take(np.arange(start, start + self._size), mode="wrap")]

    def _shuffle_pool_of(self, step: int) -> None:
        epoch, turn, pool, self._steps_at_hand = visit_at(step, self._pool_steps, self._seed)
        self._pool, self._order = self._windows.pool(pool)
        np.random.default_rng([self._seed, epoch, turn + 1]).shuffle(self._order)
