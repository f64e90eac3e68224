"""Streams a tokenised corpus of any size, with a sentence of any length on each line."""

import gzip
import io
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from snugfit.errors import InputError
from snugfit.text.decoding import Bytes, decoded, require_no_nul
from snugfit.text.files import reading, require_rereadable

_PIECE_CHARACTERS = 2**16

# Some words, and whether their sentence ends with them.
Piece = tuple[list[str], bool]


@contextmanager
def unzipped(path: Path, file: io.BufferedReader) -> Iterator[Bytes]:
    """The contents of an open file, which is gzipped if its name says so."""
    try:
        yield gzip.open(file) if path.suffix.lower() == ".gz" else file  # noqa: SIM115
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is truncated or damaged, or is not gzipped ({error})") from error


@dataclass(frozen=True)
class Corpus:
    name: str
    files: Sequence[Path]
    encoding: str

    def pieces(self, advance: Callable[[int, int], None]) -> Iterator[Piece]:
        """`advance` is told how many bytes have been read, of how many."""
        for path in self.files:
            require_rereadable(path)
        total, done = sum(path.stat().st_size for path in self.files if path.exists()), 0
        for path in self.files:
            with (
                reading(path),
                path.open("rb") as file,
                unzipped(path, file) as data,
                decoded(data, path, self.encoding) as text,
            ):
                unreported = 0
                for piece in _pieces(text, path):
                    yield piece
                    if (unreported := unreported + len(piece[0]) + 1) > _PIECE_CHARACTERS:
                        advance(done + file.tell(), total)
                        unreported = 0
                done += file.tell()


def _pieces(text: IO[str], path: Path) -> Iterator[Piece]:
    unfinished = ""
    while read := require_no_nul(text.readline(_PIECE_CHARACTERS)):
        words = (unfinished + read).replace("\ufeff", "").split()  # joined files have marks in the middle too
        unfinished = words.pop() if words and not read[-1].isspace() else ""
        if len(unfinished) >= _PIECE_CHARACTERS:
            raise InputError(f"{path} has {_PIECE_CHARACTERS:,} characters with no space: tokenise it first")
        yield words, read.endswith("\n")
    yield unfinished.split(), True


def count_words(pieces: Iterator[Piece], most_held: int) -> Counter[str]:
    """The rarer half is forgotten whenever there are too many, so that memory does not grow with the text."""
    counts: Counter[str] = Counter()
    for words, _ in pieces:
        counts.update(words)
        if len(counts) > most_held:
            counts = Counter(dict(counts.most_common(most_held // 2)))
    return counts
