"""CPU storages whose bytes are in a mapped file, and how to take their pages out of the process.

Released pages stay valid: the next read maps them again. A shared mapping can always be released. A private
one, such as safetensors gives a model's weights, loses what was written to it, so only its unwritten pages
are released.
"""

import ctypes
import functools
import mmap
import os
import sys
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import UntypedStorage

from snugfit.runtime.pytorch import internals

PIECE = 4 * 2**20  # what reads a storage that is away releases its pages after this many bytes
_ATTRIBUTE = "_snugfit_pages"
_MAPS, _PAGEMAP = Path("/proc/self/maps"), Path("/proc/self/pagemap")
_PRESENT, _SWAPPED, _OF_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))  # see proc_pid_pagemap(5)
_MADV_DONTNEED, _MADV_HUGEPAGE, _MADV_POPULATE_READ, _MAP_FIXED = 4, 14, 22, 0x10
_PROT_READ = 1
_PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 * 2**20  # one page fault may map this much of a file, around the page that was read


@functools.cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    library.mprotect.argtypes = library.madvise.argtypes
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    library.mmap.restype = ctypes.c_void_p
    return library


def _down(address: int, unit: int = _PAGE) -> int:
    return address // unit * unit


def _up(address: int, unit: int = _PAGE) -> int:
    return -_down(-address, unit)


@dataclass(eq=False)
class FilePages:
    """Where a storage lies in a mapping. It is kept on the storage, so it outlives any budget."""

    address: int
    size: int
    private_mapping: range | None = None  # the addresses of the whole mapping, if it is a private one
    is_away: bool = False  # no budget counts the pages, so whoever reads them should release them again

    def release(self, start: int = 0, stop: int | None = None) -> bool:
        """Release the pages of these bytes. False if some must stay, since their file lacks a write."""
        first, last = self.address + start, self.address + min(self.size, self.size if stop is None else stop)
        if self.private_mapping is None:
            _libc().madvise(_down(self.address), _up(last) - _down(self.address), _MADV_DONTNEED)
            return True
        # Reading these bytes also mapped some of their neighbours'.
        low = max(self.private_mapping.start, _down(first, _HUGE_PAGE))
        high = min(self.private_mapping.stop, _up(last, _HUGE_PAGE))
        is_written = _written_pages(low, high)
        for begin, end in np.flatnonzero(np.diff(is_written, prepend=True, append=True)).reshape(-1, 2):
            _libc().madvise(low + int(begin) * _PAGE, int(end - begin) * _PAGE, _MADV_DONTNEED)
        return not is_written[(_up(first) - low) // _PAGE : (_down(last) - low) // _PAGE].any()

    def discard_writes(self) -> None:
        """Free the written pages of a private mapping that the storage has left."""
        if (size := _down(self.address + self.size) - _up(self.address)) > 0:
            _libc().madvise(_up(self.address), size, _MADV_DONTNEED)

    def populate(self) -> None:
        """Read the pages in now, without the GIL. Linux before 5.14 leaves that to the first read."""
        start = _down(self.address)
        _libc().madvise(start, _up(self.address + self.size) - start, _MADV_POPULATE_READ)


def _written_pages(start: int, stop: int) -> NDArray[np.bool_]:
    """For each page of a private mapping, whether a write has replaced the file's page with a copy."""
    flags = np.fromfile(_PAGEMAP, np.uint64, count=(stop - start) // _PAGE, offset=start // _PAGE * 8)
    return np.asarray(np.logical_and(flags & (_PRESENT | _SWAPPED), ~flags & _OF_FILE))


def pages_of(storage: UntypedStorage) -> FilePages | None:
    """None if the storage is not known to be in a file, or has been resized or replaced since."""
    pages: FilePages | None = vars(storage).get(_ATTRIBUTE)
    if pages is not None and (
        pages.size != storage.nbytes() or pages.address != internals.address_of(storage)
    ):
        return set_pages(storage, None)
    return pages


def set_pages(storage: UntypedStorage, pages: FilePages | None) -> FilePages | None:
    vars(storage)[_ATTRIBUTE] = pages
    return pages


def find_private_mappings(storages: Iterable[UntypedStorage]) -> None:
    """Give `FilePages` to those of the CPU storages that lie in a private mapping of a file."""
    unknown = [each for each in storages if not each.resizable() and each.nbytes() and not pages_of(each)]
    if not (unknown and _PAGEMAP.exists()):
        return
    rows = (line.split() for line in _MAPS.read_bytes().splitlines())
    mappings = [
        range(*(int(bound, 16) for bound in bounds.split(b"-")))
        for bounds, permissions, _, _, inode, *_ in rows
        if permissions.endswith(b"p") and inode != b"0"
    ]
    for storage in unknown:
        address, size = internals.address_of(storage), storage.nbytes()
        place = bisect_right(mappings, address, key=lambda mapping: mapping.start) - 1
        if place >= 0 and address + size <= mappings[place].stop:
            set_pages(storage, FilePages(address, size, mappings[place]))


def map_shared(descriptor: int, size: int, wants_huge_pages: bool) -> mmap.mmap:
    """Map a file for writing. Unlike `mmap.mmap(descriptor, ...)`, the mapping keeps no descriptor open."""
    if sys.platform != "linux":
        raise NotImplementedError
    # The file replaces anonymous memory, which Linux aligns for huge pages if its size is a multiple of one.
    is_large = size >= _HUGE_PAGE
    mapping = mmap.mmap(-1, _up(size, _HUGE_PAGE) if is_large else size, flags=mmap.MAP_PRIVATE)
    address = _address_of(mapping)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if _libc().mmap(address, size, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if is_large and wants_huge_pages:
        _libc().madvise(address, size, _MADV_HUGEPAGE)
    return mapping


def _address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def make_read_only(mapping: mmap.mmap) -> None:
    _libc().mprotect(_address_of(mapping), len(mapping), _PROT_READ)


@functools.lru_cache(maxsize=1024)
def _array_type(size: int) -> "type[ctypes.Array[ctypes.c_ubyte]]":
    return ctypes.c_ubyte * size  # ctypes itself forgets a type once no array has it


def bytes_of(storage: UntypedStorage) -> memoryview:
    """Reads through the address, since `Tensor.numpy` would make the storage unresizable for good."""
    return memoryview(_array_type(storage.nbytes()).from_address(internals.address_of(storage)))
