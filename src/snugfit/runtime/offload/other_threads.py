"""Waits for the operators that other threads are running, since one may be reading a weight that has moved.

An operator releases the GIL, and needs it back to return. So while this thread holds the GIL, no other begins
one, and all have ended once Linux shows every other thread of the process asleep.
"""

import ctypes
import functools
import os
import sys
import threading
import time
from contextlib import suppress

_LONGEST_WAIT = 10.0  # seconds. A library's own thread may never sleep.
_clocks_at_rest: dict[int, int] = {}  # each thread's processor time when it was last known to be idle


@functools.cache
def _libc_with_gil() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


def _is_awake(task: str) -> bool:
    """Python's own functions for files would release the GIL."""
    libc, text = _libc_with_gil(), ctypes.create_string_buffer(128)
    if (descriptor := libc.open(f"/proc/self/task/{task}/stat".encode(), os.O_RDONLY)) < 0:
        return False
    libc.read(descriptor, text, ctypes.c_size_t(len(text) - 1))
    libc.close(descriptor)
    return text.value.rpartition(b") ")[2][:1] in (b"R", b"D")


def _clocks() -> dict[int, int]:
    """Of the other threads that may be in an operator, which leaves out any in Python's own library."""
    if sys.platform != "linux":
        return {}
    frames, clocks = sys._current_frames(), {}
    del frames[threading.get_ident()]  # this frame would form a cycle, and keep its callers' variables
    for thread, frame in frames.items():
        if frame.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names:
            with suppress(OSError):  # it has ended
                clocks[thread] = time.clock_gettime_ns(time.pthread_getcpuclockid(thread))
    return clocks


def finish_their_operators() -> bool:
    """Return once those that had begun have ended. False at once if no other thread can have begun one."""
    global _clocks_at_rest
    if _clocks().items() <= _clocks_at_rest.items():
        return False
    tasks = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}  # noqa: PTH208
    deadline = time.monotonic() + _LONGEST_WAIT
    # One thread may wake another while they are being read, so they are read twice.
    while any(map(_is_awake, [*tasks, *tasks])) and time.monotonic() < deadline:
        _libc_with_gil().usleep(200)
    _clocks_at_rest = _clocks()
    return True
