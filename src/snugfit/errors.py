"""Failures that a command reports as one message."""


class CommandError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class InputError(CommandError):
    """Bad usage or bad input."""

    exit_status = 2


class LimitNotMet(CommandError):
    exit_status = 3


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
