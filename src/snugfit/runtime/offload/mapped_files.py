"""The nameless, mapped files that hold the CPU's homes.

A home usually has a file of its own. Linux allows a process only 65,530 mappings, so once there are many
files, each new one holds many homes. A home's place is never used again: its disk space is given back when it
dies, and a file goes with its last home.
"""

import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from snugfit.runtime.pytorch.pages import make_read_only, map_shared
from snugfit.runtime.sizing.call import round_up

_MOST_SINGLE_FILES = 16_384
_SHARED_FILE_BYTES = 2**28
_FAULT_AROUND = 2**16  # one page fault maps an aligned stretch this long, so no two homes share one

_live: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()


class MappedFile:
    """A sparse file that is mapped whole. `file` stays open only while new homes may be placed in it."""

    def __init__(self, folder: Path, least_bytes: int) -> None:
        self.is_shared = len(_live) >= _MOST_SINGLE_FILES and least_bytes < _SHARED_FILE_BYTES
        self._size, self._end = _SHARED_FILE_BYTES if self.is_shared else least_bytes, 0
        self._process = os.getpid()
        self.file: IO[bytes] = tempfile.TemporaryFile(dir=folder, prefix="snugfit-")  # noqa: SIM115
        self.file.truncate(self._size)
        self._mapping = map_shared(self.file.fileno(), self._size, wants_huge_pages=not self.is_shared)
        _live.add(self)

    def has_room_for(self, size: int) -> bool:
        return self._end + size <= self._size and self._process == os.getpid()

    def allocate(self, size: int) -> tuple[int, Any]:
        """The place of new bytes in the file, and a buffer on them.

        Their disk space is allocated now, since a full disk would kill the writer of a mapping.
        """
        if sys.platform != "linux":
            raise NotImplementedError  # the callers have checked; this tells the type checker
        start = self._end
        os.posix_fallocate(self.file.fileno(), start, size)
        self._end = round_up(start + size, _FAULT_AROUND)
        buffer = memoryview(self._mapping)[start : start + size]
        weakref.finalize(buffer, self._free, start, size).atexit = False
        return start, buffer

    def _free(self, start: int, size: int) -> None:
        if sys.platform == "linux" and self.is_shared and self._process == os.getpid():
            with suppress(OSError):  # some file systems cannot punch holes
                self._mapping.madvise(mmap.MADV_REMOVE, start, round_up(size, mmap.PAGESIZE))


def forbid_writes() -> None:
    """For a forked process, which shares every file with its parent."""
    for each in _live:
        make_read_only(each._mapping)
