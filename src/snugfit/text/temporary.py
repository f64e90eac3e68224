"""A file with no name, which is gone when the process is, however it ends."""

import tempfile
import weakref
from contextlib import AbstractContextManager, suppress
from io import BufferedRandom
from typing import cast

from snugfit.errors import writing


def temporary_file(owner: object) -> BufferedRandom:
    """It is closed when its owner is freed."""
    with writing_temporary_file():
        # Windows wraps the same file in an object that passes every call on.
        file = cast("BufferedRandom", cast("object", tempfile.TemporaryFile()))  # noqa: SIM115
    weakref.finalize(owner, _discard, file)
    return file


def writing_temporary_file() -> AbstractContextManager[None]:
    return writing(f"a temporary file in {tempfile.gettempdir()} (TMPDIR chooses the folder)")


def _discard(file: BufferedRandom) -> None:
    with suppress(OSError):  # closing tries again to write what a full disk has refused
        file.close()
