"""Polyglot's vocabulary: four marks, and then the words."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

MARKS = ("<UNK>", "<S>", "</S>", "<PAD>")
UNKNOWN, START, END, PAD = range(len(MARKS))
_BOUNDARIES = frozenset(MARKS[START:])


class Vocabulary:
    def __init__(self, words: Iterable[str]) -> None:
        self.words = [*MARKS, *(word for word in words if word not in MARKS)]
        self._ids = {word: id for id, word in enumerate(self.words)}

    @classmethod
    def commonest(cls, counts: Counter[str], least_count: int, most_words: int) -> Self:
        common = [word for word, count in counts.most_common() if count >= least_count and word not in MARKS]
        return cls(common[:most_words])

    def encode(self, words: list[str]) -> list[int]:
        """Boundaries that the text spells out are skipped, since each line gets its own."""
        id_of = self._ids.get
        return [id_of(word, UNKNOWN) for word in words if word not in _BOUNDARIES]

    def as_text(self) -> str:
        return "\n".join(self.words) + "\n"
