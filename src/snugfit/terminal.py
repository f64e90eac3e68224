"""Keeps users' text from being obeyed by a terminal, or refused by a pipe."""

import io
import re
import sys

# What a terminal would obey rather than show, the overrides of text direction included.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_what_cannot_be_encoded() -> None:
    """A Windows pipe cannot encode most of what a model writes."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
