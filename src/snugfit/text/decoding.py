"""Turns users' bytes into text, and words the refusal of what is not text in the encoding given."""

import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from snugfit.errors import InputError

Bytes = io.BufferedReader | gzip.GzipFile

_START_BYTES = 4096
_UNPACK = "unpack it first"
# How some kinds of file begin, with what each is and what helps.
_SIGNATURES = {
    rb"\x1f\x8b": ("compressed with gzip", _UNPACK),
    rb"BZh[1-9]1AY&SY": ("compressed with bzip2", _UNPACK),
    rb"\xfd7zXZ\0": ("compressed with xz", _UNPACK),
    rb"\x28\xb5\x2f\xfd": ("compressed with zstd", _UNPACK),
    rb"(?s).{257}ustar[ \0]{1,2}[0\0]": ("a tar archive", _UNPACK),
    rb"PK\x03\x04": ("a zip archive or an office document", "unpack it, or save it as plain text"),
    rb"%PDF-[12]\.": ("a PDF document", "save it as plain text"),
}
_CONTROL_BYTES = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f]")


class _HasNul(UnicodeError):
    pass


def require_known_encoding(encoding: str) -> None:
    try:
        " ".encode(encoding)
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is not a known text encoding") from error


def require_no_nul(text: str) -> str:
    """For what is read inside `decoded`."""
    if "\0" in text:
        raise _HasNul("it has NUL characters")
    return text


@contextmanager
def decoded(
    data: Bytes, name: object, encoding: str | None, newline: str | None = None, hint: str = ""
) -> Iterator[IO[str]]:
    """`encoding` is that of --encoding, or None for a file that is always UTF-8. `hint` ends a refusal."""
    start = data.peek(_START_BYTES)[:_START_BYTES]
    for signature, (kind, remedy) in _SIGNATURES.items():
        if re.match(signature, start):
            raise InputError(f"{name} is {kind}, and is not text: {remedy}.")
    require_known_encoding(encoding or "utf-8")
    try:
        with io.TextIOWrapper(data, encoding or "utf-8", newline=newline) as text:
            yield text
    except UnicodeError as error:
        raise InputError(f"{name} {_problem(start, encoding, error)} {hint}".strip()) from error


def _problem(start: bytes, encoding: str | None, error: UnicodeError) -> str:
    if (isinstance(error, _HasNul) or _CONTROL_BYTES.search(start)) and not _is_wide_text(start):
        return f"is not text: it is binary or damaged ({error})."
    if encoding is None:
        return f"is not UTF-8 text ({error}): save it as UTF-8."
    return (
        f"is not {encoding} text ({error}). "
        "Name its encoding with --encoding (cp1252 or utf-16, say), or leave the file out."
    )


def _is_wide_text(start: bytes) -> bool:
    """Whether it reads as UTF-16 or UTF-32, where NUL bytes are ordinary."""
    for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        text = start.decode(encoding, "ignore")
        is_marked_or_spaced = text.startswith("\ufeff") or " " in text or "\n" in text or text.isascii()
        odd = sum(not (character.isprintable() or character.isspace()) for character in text.lstrip("\ufeff"))
        is_whole = len(text.encode(encoding)) > max(0, len(start) - 4)  # the last character may be cut
        if is_whole and is_marked_or_spaced and odd <= len(text) // 50:
            return True
    return False
