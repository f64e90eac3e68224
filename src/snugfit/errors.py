"""Failures that a command reports as one message."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# How safetensors and tokenizers, which are written in Rust and raise no OSError, quote the system's error.
_QUOTED_OS_ERROR = re.compile(r"\(os error [0-9]+\)|IoError\(")


class CommandError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class InputError(CommandError):
    """Bad usage or bad input."""

    exit_status = 2


class LimitNotMet(CommandError):
    exit_status = 3


class WriteError(CommandError):
    reason = ""
    errno: int | None = None


@contextmanager
def writing(name: object) -> Iterator[None]:
    """Names what was being written when a write fails, which the system's error does not."""
    try:
        yield
    except (BrokenPipeError, CommandError):
        raise
    except Exception as error:
        if not (isinstance(error, OSError) or _QUOTED_OS_ERROR.search(str(error))):
            raise
        reason = getattr(error, "strerror", None) or first_line(error)
        failure = WriteError(f"{name} could not be written: {reason}")
        failure.reason, failure.errno = reason, getattr(error, "errno", None)
        raise failure from error


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
