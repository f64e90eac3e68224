"""Reads a data set as chunks of tokens, and refuses one that is too small to use."""

from collections.abc import Iterator
from pathlib import Path

from snugfit.errors import InputError
from snugfit.recipes.lm.settings import TextSettings
from snugfit.text.archives import Tokens
from snugfit.text.chunks import Encoder, read_chunks
from snugfit.text.files import find_files
from snugfit.text.windows import Windows
from snugfit.training.display import Display, counted, log


class Corpus:
    def __init__(self, source: str, *, excluding: Path) -> None:
        self._source = source
        self._files = find_files(source, excluding=excluding)

    def chunks(self, encoder: Encoder, settings: TextSettings, display: Display) -> list[Tokens]:
        def announced() -> Iterator[Path]:
            for number, file in enumerate(self._files, 1):
                display.show(f"reading file {number}/{len(self._files)}")
                yield file

        chunks = list(read_chunks(announced(), encoder, combine=settings.combine, encoding=settings.encoding))
        files, tokens = counted(len(self._files), "file"), sum(map(len, chunks))
        if not tokens:
            raise InputError(f"{self._source} is empty: 0 tokens in {files}")
        log.info(
            "%s: %s in %s, from %s",
            self._source,
            counted(tokens, "token"),
            counted(len(chunks), "chunk"),
            files,
        )
        return chunks

    def windows(self, length: int, encoder: Encoder, settings: TextSettings, display: Display) -> Windows:
        chunks = self.chunks(encoder, settings, display)
        windows = Windows(chunks, length)
        remedy = "Lower --seq-len, or " + (
            "add text" if len(chunks) == 1 else "raise --combine to join more files"
        )
        if not windows.chunks:
            raise InputError(
                f"{self._source} is too short: an example is {length} tokens, but the longest of its "
                f"{counted(len(chunks), 'chunk')} has {max(map(len, chunks))}. {remedy}."
            )
        if unused := [len(chunk) for chunk in chunks if len(chunk) < length]:
            log.warning(
                "%s: %s in %s shorter than an example (%d) will not be used. %s.",
                *(self._source, counted(sum(unused), "token"), counted(len(unused), "chunk"), length, remedy),
            )
        return windows
