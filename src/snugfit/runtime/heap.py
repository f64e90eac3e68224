"""Keeps the process near its limit where tensors come from the GNU C library's `malloc`.

That allocator seldom reuses the place of a freed tensor and does not give it back, so a process that drops
tensors grows to several times its limit. Free pages are returned whenever the next call could take it past.
Fetching them again costs a fault for each, so from then on blocks put tensors on huge pages. So they do from
the first large tensor, which `malloc` would map afresh at each step.
"""

import ctypes
import functools
import mmap
import platform
from pathlib import Path

import psutil

from snugfit.runtime.ledger import Kind, Ledger

_MiB = 2**20
# Freed memory may stay resident up to a share of the room above the weights, less what a first step loads.
_SLACK, _LOADED_CODE, _LEAST_SLACK = 1 / 8, 40 * _MiB, 4 * _MiB
# malloc reuses sizes up to 32 MiB. This is twice that, since a call's size includes a bound on workspace.
_LARGE = 64 * _MiB
_MOST_GROWTH = 1.5  # over the most that tensors have needed, however distant the limit
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# Only the heap can be marked for huge pages ahead of use, so tensors come from it and it does not shrink.
_ALL_FROM_THE_HEAP = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
_AS_USUAL = {_M_MMAP_MAX: 65_536, _M_TRIM_THRESHOLD: 64 * _MiB}
_MADV_HUGEPAGE = 14
_PROCESS = Path("/proc/self")
_SIZES = _PROCESS / "statm"


@functools.cache
def glibc() -> ctypes.CDLL | None:
    if platform.system() != "Linux" or platform.libc_ver()[0] != "glibc" or not _PROCESS.exists():
        return None
    library = ctypes.PyDLL(None)
    library.malloc.restype = library.sbrk.restype = ctypes.c_void_p
    library.malloc.argtypes = library.sbrk.argtypes = library.malloc_trim.argtypes = [ctypes.c_size_t]
    library.free.argtypes = [ctypes.c_void_p]
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return library


def _resident() -> int:
    with _SIZES.open("rb", buffering=0) as file:  # under a tight limit, this runs for most operators
        return int(file.read(64).split()[1]) * mmap.PAGESIZE


class Heap:
    def __init__(self, library: ctypes.CDLL, ledger: Ledger, limit: int) -> None:
        self._library = library
        self._ledger = ledger
        room = limit - ledger.by_kind[Kind.WEIGHTS] - ledger.by_kind[Kind.OPTIMIZER_STATE]
        self._allowed = limit + max(_LEAST_SLACK, int(room * _SLACK) - _LOADED_CODE)
        self._besides_tensors = _resident() - ledger.total
        self._unchecked = 0  # bytes that may be requested before the next look
        self._is_tending = False
        self._most_needed = 0
        self._options = _AS_USUAL
        self._start = int((_PROCESS / "stat").read_bytes().rpartition(b")")[2].split()[44])
        self._marked_end = 0
        # Linux refuses to fork a process with a mapping larger than the memory, however little is resident.
        self._widest = psutil.virtual_memory().total // 2

    def expect(self, size: int) -> None:
        """Called before `size` bytes are allocated."""
        self._unchecked -= size
        if self._unchecked >= 0 and size < _LARGE:
            return
        self._is_tending |= size >= _LARGE
        allowed = self._allowed
        if self._is_tending:
            self._most_needed = max(self._most_needed, self._ledger.total + size)
            allowed = min(allowed, int(self._most_needed * _MOST_GROWTH))
        resident = _resident()
        self._besides_tensors = min(self._besides_tensors, resident - self._ledger.total)
        if resident + size > self._besides_tensors + allowed:
            self._library.malloc_trim(0)
            self._is_tending, self._marked_end, resident = True, 0, _resident()
            self._besides_tensors = resident - self._ledger.total
        self._unchecked = self._besides_tensors + allowed - resident - size
        if self._is_tending:
            self._unchecked = min(self._unchecked, _MiB)
            self._ask_for_huge_pages(size)

    def _ask_for_huge_pages(self, size: int) -> None:
        library = self._library
        if library.sbrk(0) - self._start + size > self._widest:
            self._set(_AS_USUAL)
            return
        self._set(_ALL_FROM_THE_HEAP)
        library.free(library.malloc(size))  # grows the heap, without touching it, if the call would
        if (end := library.sbrk(0)) != self._marked_end:
            library.madvise(self._start, end - self._start, _MADV_HUGEPAGE)
            self._marked_end = end

    def _set(self, options: dict[int, int]) -> None:
        if options is not self._options:
            self._options = options
            for option, value in options.items():
                self._library.mallopt(option, value)

    def end_block(self) -> None:
        self._set(_AS_USUAL)
        self._unchecked = self._marked_end = 0
