"""Streams a tokenised corpus of any size, with a sentence of any length on each line."""

import gzip
import io
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.errors import InputError
from snugfit.text.bulk import as_numpy, split
from snugfit.text.decoding import Bytes, decoded, require_no_nul
from snugfit.text.files import reading, require_rereadable
from snugfit.text.threads import map_ahead

_PIECE_CHARACTERS = 2**21
_LONGEST_WORD = 2**16 - 1
LINE_END = "\0"  # stands among the words, since no text may have it


class Piece(NamedTuple):
    """A stretch of text. Python meets each of its words once, however often that word occurs."""

    words: list[str]  # in the order of their first occurrence
    order: NDArray[np.int32]  # the text, as places in `words`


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
                for piece in _pieces(text, path):
                    yield piece
                    advance(done + file.tell(), total)
                done += file.tell()


def _pieces(text: IO[str], path: Path) -> Iterator[Piece]:
    for piece in map_ahead(piece_of, _stretches(text)):
        if max(map(len, piece.words), default=0) > _LONGEST_WORD:
            raise InputError(f"{path} has {_LONGEST_WORD + 1:,} characters with no space: tokenise it first")
        yield piece


def _stretches(text: IO[str]) -> Iterator[str]:
    """Each ends between two words. A word that is too long ends the last one."""
    unfinished = ""
    while len(unfinished) <= _LONGEST_WORD and (read := require_no_nul(text.read(_PIECE_CHARACTERS))):
        read = unfinished + read.replace("\ufeff", "")  # joined files have marks in the middle too
        unfinished = read.rsplit(maxsplit=1)[-1] if read[-1:].strip() else ""
        yield read.removesuffix(unfinished)
    yield f"{unfinished}\n"


def piece_of(text: str) -> Piece:
    encoded = split(text.replace("\n", f" {LINE_END} ")).dictionary_encode()
    return Piece(encoded.dictionary.to_pylist(), as_numpy(encoded.indices, np.int32))


def count_words(pieces: Iterator[Piece], most_held: int) -> Counter[str]:
    """The rarer half is forgotten whenever there are too many, so that memory does not grow with the text."""
    counts: Counter[str] = Counter()
    for words, order in pieces:
        counts.update(dict(zip(words, np.bincount(order).tolist(), strict=True)))
        del counts[LINE_END]
        if len(counts) > most_held:
            counts = Counter(dict(counts.most_common(most_held // 2)))
    return counts
