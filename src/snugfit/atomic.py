"""Writes files and folders so that a crash leaves the old one or the new one, never half of either."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SCRATCH_PREFIX = ".partial-"


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at. Close everything there: Windows cannot move open files."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=target.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        yield new
        for path in (new, *new.rglob("*")):
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        if new.is_dir() and target.is_dir():
            target.rename(old)  # no system swaps folders in one step
        try:
            new.replace(target)
        except BaseException:
            if old.exists():
                old.rename(target)
            raise


def replace_text(target: Path, text: str) -> None:
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def remove_leftovers(folder: Path) -> None:
    """Delete what a killed process was in the middle of writing."""
    for scratch in folder.glob(_SCRATCH_PREFIX + "*"):
        shutil.rmtree(scratch)
