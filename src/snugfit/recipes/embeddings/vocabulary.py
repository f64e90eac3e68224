"""Polyglot's vocabulary: four marks, and then the words."""

from collections import Counter
from collections.abc import Iterable
from itertools import repeat
from typing import Self

import numpy as np
from numpy.typing import NDArray

from snugfit.text.sentences import LINE_END, Piece

MARKS = ("<UNK>", "<S>", "</S>", "<PAD>")
UNKNOWN, START, END, PAD = range(len(MARKS))
_SKIPPED = -1

Ids = NDArray[np.int32]


class Vocabulary:
    def __init__(self, words: Iterable[str]) -> None:
        self.words = [*MARKS, *(word for word in words if word not in MARKS)]
        self._ids = {word: id for id, word in enumerate(self.words)}
        self._ids |= dict.fromkeys(MARKS[START:], _SKIPPED) | {LINE_END: END}

    @classmethod
    def commonest(cls, counts: Counter[str], least_count: int, most_words: int) -> Self:
        common = [word for word, count in counts.most_common() if count >= least_count and word not in MARKS]
        return cls(common[:most_words])

    def encode(self, piece: Piece) -> Ids:
        """END stands for a line's end. Boundaries that the text spells out are skipped."""
        distinct = map(self._ids.get, piece.words, repeat(UNKNOWN))
        ids: Ids = np.fromiter(distinct, np.int32, len(piece.words))[piece.order]
        return ids.compress(ids != _SKIPPED)

    def as_text(self) -> str:
        return "\n".join(self.words) + "\n"
