"""Tokenizes a data set's records into a temporary file, and says what will be learned from them."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.errors import InputError
from snugfit.recipes.lm.chat import Chat, Example
from snugfit.recipes.lm.pretrained import Pretrained
from snugfit.recipes.lm.settings import TextSettings
from snugfit.text.chunks import encode_in_pieces
from snugfit.text.conversations import Conversation, RecordReader
from snugfit.text.fields import BadRecord
from snugfit.text.lines import IdPair
from snugfit.text.rows import read_rows
from snugfit.text.spool import Spool
from snugfit.text.turns import REASONING
from snugfit.training.display import Display, counted, log

_RECORDS_BETWEEN_NEWS = 500
_LONGEST_SHOWN = 400  # characters of one stretch of an example
_FIRST_SHOWN = 3  # records, in a dry run


class Tokenizing:
    """How the data sets of one run become examples."""

    def __init__(self, pretrained: Pretrained, length: int, settings: TextSettings, today: date) -> None:
        self.pretrained, self.length, self.settings, self._today = pretrained, length, settings, today

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.pretrained, self._today)


@dataclass
class _Occurrences:
    count: int = 0
    first: str = ""  # the place in its file

    def add(self, place: str) -> None:
        self.count, self.first = self.count + 1, self.first or place


class Examples:
    """The spool has each example's tokens, and the places at which they change between trained and not."""

    def __init__(self, source: str, files: dict[Path, str], tokenizing: Tokenizing, display: Display) -> None:
        """`files` has each one's format."""
        self._source, self._tokenizing = source, tokenizing
        self._reader = RecordReader(tokenizing.settings.fields, tokenizing.settings.ignored_fields)
        self.ignored = self._reader.ignored
        self._cut, self._split, self._empty, self._bad, self._beyond = (_Occurrences() for _ in range(5))
        self._records = self._examples = self._tokens = self._trained = 0
        self._digest = hashlib.sha256()
        self._first_of_kind: dict[str, tuple[str, range]] = {}  # a record's place, and its examples
        self.chat: Chat | None = None  # None if the records are texts
        self.markup_tokens: set[int] = set()  # the template's own tokens that occur in the examples
        self.closing_tokens: set[int] = set()  # those that end a reply
        self.spool = Spool(self._read(files, display))
        self.fingerprint = self._digest.hexdigest()
        self._report()
        self.mean_length = self._tokens // len(self)

    def __len__(self) -> int:
        return len(self.spool)

    def __getitem__(self, number: int) -> Example:
        ids, changes = self.spool[number]
        return list(ids), np.searchsorted(changes, np.arange(len(ids)), side="right") % 2 == 1

    def _read(self, files: dict[Path, str], display: Display) -> Iterator[IdPair]:
        encoding = self._tokenizing.settings.encoding
        for file, format in files.items():
            for place, row in read_rows(file, format, encoding, self._reader.is_header):
                if self._records % _RECORDS_BETWEEN_NEWS == 0:
                    display.show(f"reading {place}")
                self._records += 1
                self._digest.update(json.dumps(row, sort_keys=True, default=str).encode())
                for ids, trained in self._examples_of(row, place, format):
                    self._examples += 1
                    self._tokens, self._trained = self._tokens + len(ids), self._trained + int(trained.sum())
                    yield ids, np.flatnonzero(np.diff(trained, prepend=False)).tolist()

    def _examples_of(self, row: Any, place: str, format: str) -> list[Example]:
        try:
            record = self._reader.read(row, pads_with_nulls=format == "parquet")
            if not (record.strip() if isinstance(record, str) else record.trained):
                (self._bad if isinstance(record, Conversation) and record.is_bad else self._empty).add(place)
                return []
            found = self._of_text(record, place) if isinstance(record, str) else self._of_turns(record, place)
        except BadRecord as error:
            raise InputError(f"{place}: {error}") from error
        except RecursionError as error:
            raise InputError(f"{place}: this record is nested too deeply") from error
        for kind in _kinds_of(record, len(self._first_of_kind)) if found else ():
            self._first_of_kind.setdefault(kind, (place, range(self._examples, self._examples + len(found))))
        return found

    def _of_text(self, text: str, place: str) -> list[Example]:
        """A long text goes on in further examples, each of which starts with the last token before it."""
        pretrained, length = self._tokenizing.pretrained, self._tokenizing.length
        ids = list(itertools.chain(*encode_in_pieces(text, pretrained.encoder.encode)))
        start, end = pretrained.start_tokens, pretrained.encoder.end_of_text
        ids = start * (ids[:1] != start) + ids + ([] if end is None or ids[-1:] == [end] else [end])
        if len(ids) > length:
            self._split.add(place)
        parts = (ids[first : first + length] for first in range(0, len(ids) - 1, length - 1))
        return [(part, np.arange(len(part)) > 0) for part in parts]

    def _of_turns(self, conversation: Conversation, place: str) -> list[Example]:
        self.chat, length = self._tokenizing.chat, self._tokenizing.length
        examples, is_cut = [], False
        for ids, trained in self.chat.encode(conversation):
            trained[:1] = False  # nothing comes before it to predict it from
            is_cut |= len(ids) > length
            self.markup_tokens |= self.chat.markup_tokens.intersection(ids)
            self.closing_tokens.update(np.array(ids)[trained & ~np.append(trained[1:], False)].tolist())
            if (kept := np.flatnonzero(trained[:length])).size:
                examples.append((ids[: kept[-1] + 1], trained[: kept[-1] + 1]))
        if is_cut:
            (self._cut if examples else self._beyond).add(place)
        return examples

    def _report(self) -> None:
        source, length, reader = self._source, self._tokenizing.length, self._reader
        if not self._records:
            raise InputError(f"{source} is empty: it has 0 records")
        try:
            reader.require_prompts()
        except BadRecord as error:
            raise InputError(f"{source}: {error}") from error
        template = str(self._tokenizing.pretrained.tokenizer.chat_template)
        unread = [
            *reader.unused,
            *(f"a turn's {name}" for name in reader.other_turn_fields if name not in template),
        ]
        unused = f", and not {', '.join(unread)}" if unread else ""
        log.info(
            "%s: %s, read by %s%s", source, counted(self._records, "record"), ", ".join(reader.used), unused
        )
        remarks = (
            (self._empty, "left out, with no text or no reply to learn"),
            (self._bad, "left out, with the label false"),
            (self._beyond, f"left out, since no reply starts within --seq-len {length}"),
            (self._cut, f"cut short at --seq-len {length}"),
        )
        lines = [
            f"{counted(each.count, 'record')} {what} (the first is {each.first})"
            for each, what in remarks
            if each.count
        ]
        if not len(self):
            raise InputError(f"{source} has nothing to learn: {'; '.join(lines) or 'each text is one token'}")
        split = f", {counted(self._split.count, 'text')} split at {length:,} tokens" * bool(self._split.count)
        log.info(
            "%s: %s, %s of %s, %s cut short%s",
            *(source, counted(len(self), "example"), counted(self._trained, "trained token")),
            *(f"{self._tokens:,}", f"{self._cut.count:,}", split),
        )
        for line in lines:
            log.warning("%s", line)
        for name in self.chat.switches if self.chat else ():
            log.info(
                "Replies with reasoning are trained after the prompt that %s=True gives. Pass that to "
                "apply_chat_template, or give `lm sample --chat` the flag --reasoning.",
                name,
            )

    def show_first(self) -> None:
        log.info(
            "The first example, with its trained tokens in [[double brackets]]:\n%s",
            self._marked(0, _LONGEST_SHOWN),
        )

    def show_each_kind(self) -> None:
        """The first few records, and the first with several replies, with a call and with reasoning."""
        for place, numbers in dict(self._first_of_kind.values()).items():
            for count, number in enumerate(numbers, 1):
                which = f", example {count} of {len(numbers)}" * (len(numbers) > 1)
                log.info("======== %s%s ========\n%s", place, which, self._marked(number))

    def _marked(self, number: int, longest: int | None = None) -> str:
        text = ""
        for is_trained, pairs in itertools.groupby(zip(*self[number], strict=True), key=lambda pair: pair[1]):
            stretch = self._tokenizing.pretrained.tokenizer.decode([id for id, _ in pairs])
            if longest and len(stretch) > longest:
                stretch = f"{stretch[: longest // 2]} (...) {stretch[-longest // 2 :]}"
            text += f"[[{stretch}]]" if is_trained else stretch
        return text


def _kinds_of(record: str | Conversation, kinds_seen: int) -> Iterator[str]:
    if kinds_seen < _FIRST_SHOWN:
        yield f"record {kinds_seen}"
    if isinstance(record, Conversation):
        yield from ["several replies"] * (len(record.trained) > 1)
        yield from (key for key in ("tool_calls", REASONING) if any(key in each for each in record.messages))
