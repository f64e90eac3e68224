"""Tells a data set of records from one of text, and reads the second kind as chunks of tokens."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from snugfit.errors import InputError
from snugfit.recipes.lm.settings import COMBINE, TextSettings
from snugfit.text.archives import Tokens
from snugfit.text.chunks import Encoder, read_chunks
from snugfit.text.conversations import RecordReader
from snugfit.text.files import find_files
from snugfit.text.rows import format_by_content, format_by_name
from snugfit.text.windows import Windows
from snugfit.training.display import Display, counted, log

_UNREAD_SUFFIXES = (".yaml", ".yml", ".xml", ".toml")
_TOKENS_HASHED_AT_ONCE = 2**20
_AS_PROSE = "--format text learns it as prose"


class Corpus:
    def __init__(self, source: str, settings: TextSettings, *, excluding: Path) -> None:
        self.source, self._settings = source, settings
        self._files = find_files(source, excluding=excluding)
        self._is_automatic = settings.format in (None, "auto")
        self.record_files = self._find_records()  # each with its format; none if the data is text

    def _find_records(self) -> dict[Path, str]:
        if not self._is_automatic:
            format = str(self._settings.format)
            return {} if format == "text" else dict.fromkeys(self._files, format)
        records = {file: named for file in self._files if (named := format_by_name(file))}
        if records and (others := [file for file in self._files if file not in records]):
            raise InputError(
                f"{self.source} has files of records, such as {next(iter(records))}, and others, such as "
                f"{others[0]}. Choose one kind with a quoted glob. {_AS_PROSE}, all of it."
            )
        if all(file.suffix.lower() in _UNREAD_SUFFIXES for file in self._files):
            raise InputError(
                f"{self._files[0]} is structured data, but not JSON, JSONL, CSV or Parquet: convert it. "
                f"{_AS_PROSE}."
            )
        return records

    def _require_prose(self, file: Path, text: str) -> None:
        is_header = RecordReader(self._settings.fields).is_header
        if self._is_automatic and (format := format_by_content(text, is_header)):
            raise InputError(
                f"{file} is named as text, but begins as {format.upper()} does. --format {format} reads its "
                f"records, and {_AS_PROSE}."
            )

    def chunks(self, encoder: Encoder, display: Display) -> list[Tokens]:
        def announced() -> Iterator[Path]:
            for number, file in enumerate(self._files, 1):
                display.show(f"reading file {number}/{len(self._files)}")
                yield file

        combine = COMBINE if self._settings.combine is None else self._settings.combine
        encoding, check = self._settings.encoding, self._require_prose
        chunks = list(read_chunks(announced(), encoder, combine=combine, encoding=encoding, check=check))
        files, tokens = counted(len(self._files), "file"), sum(map(len, chunks))
        if not tokens:
            raise InputError(f"{self.source} is empty: 0 tokens in {files}")
        log.info(
            "%s: %s in %s, from %s",
            self.source,
            counted(tokens, "token"),
            counted(len(chunks), "chunk"),
            files,
        )
        return chunks

    def windows(self, length: int, encoder: Encoder, display: Display) -> tuple[Windows, str]:
        """Also gives a fingerprint of the text, which is the same however its files are joined."""
        chunks = self.chunks(encoder, display)
        windows = Windows(chunks, length)
        remedy = "Lower --seq-len, or " + (
            "add text" if len(chunks) == 1 else "raise --combine to join more files"
        )
        if not windows.chunks:
            raise InputError(
                f"{self.source} is too short: an example is {length} tokens, but the longest of its "
                f"{counted(len(chunks), 'chunk')} has {max(map(len, chunks))}. {remedy}."
            )
        if unused := [len(chunk) for chunk in chunks if len(chunk) < length]:
            log.warning(
                "%s: %s in %s shorter than an example (%d) will not be used. %s.",
                *(self.source, counted(sum(unused), "token"), counted(len(unused), "chunk"), length, remedy),
            )
        digest = hashlib.sha256()
        for chunk in chunks:
            for start in range(0, len(chunk), _TOKENS_HASHED_AT_ONCE):
                part = chunk[start : start + _TOKENS_HASHED_AT_ONCE]
                digest.update(part[part != encoder.end_of_text].astype(np.int32).tobytes())
        return windows, digest.hexdigest()
