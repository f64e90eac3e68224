"""A corpus's windows, kept on disk and shuffled a pool at a time."""

import hashlib
import math
from array import array
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from snugfit.recipes.embeddings.settings import Shape
from snugfit.recipes.embeddings.vocabulary import END, PAD, START, UNKNOWN, Vocabulary
from snugfit.text.epochs import Numbers, PooledEpochs, Visit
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
        digest = hashlib.sha256()
        with writing_temporary_file():
            self._file.write(array("i", gap))
            for words, ends in pieces:
                ids = vocabulary.encode(words)
                self.tokens, self.unknown = self.tokens + len(ids), self.unknown + ids.count(UNKNOWN)
                if ids and not is_in_sentence:
                    ids, is_in_sentence = [START, *ids], True
                if ends and is_in_sentence:
                    ids, is_in_sentence = [*ids, END, *gap], False
                self._file.write(encoded := array("i", ids))
                digest.update(encoded)
            self._file.flush()
        self.fingerprint = digest.hexdigest()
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


class WindowEpochs(PooledEpochs[Numbers]):
    """An epoch has each window once, and a few twice: a pool's last batch is filled up from its first."""

    def __init__(self, windows: Windows, size: int, seed: int, advance: Callable[[int, int], None]) -> None:
        self.windows, self._size = windows, size
        counts = []
        self.occurrences = np.zeros(windows.words, dtype=np.int64)  # of each word, as a centre
        for pool in range(windows.pools):
            advance(pool, windows.pools)
            rows, places = windows.pool(pool)
            counts.append(len(places))
            np.add.at(self.occurrences, rows[places, windows.shape.left_context], 1)
        self.count = sum(counts)
        super().__init__([math.ceil(count / size) for count in counts], self.count, seed)

    def batch(self, step: int) -> Ids:
        places = self[step]
        return self._pool[places]

    def _deal(self, visit: Visit) -> Sequence[Numbers]:
        self._pool, order = self.windows.pool(visit.pool)
        np.random.default_rng([self._seed, visit.epoch, visit.turn + 1]).shuffle(order)
        left = order[~np.isin(order, visit.done)]
        filled = np.concatenate([left, np.resize(order, -len(left) % self._size)])
        return filled.reshape(-1, self._size)  # type: ignore[return-value]
