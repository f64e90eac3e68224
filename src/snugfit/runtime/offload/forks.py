"""Keeps a forked process away from the CPU's homes.

Its parent goes on changing them, and would see the child's writes. Copying them at every fork, as of a data
loader's workers, would take minutes.
"""

import os
import sys
import weakref

from torch import UntypedStorage

from snugfit.runtime.offload import mapped_files
from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.pages import pages_of, set_pages

_REFUSAL = (
    "A forked process cannot use a tensor that its parent has offloaded: the two would share its file. Give "
    "the child a clone that was made outside any block, or start it with 'spawn'."
)
_homed: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def note_home(storage: UntypedStorage) -> None:
    _homed.add(storage)


def _guard_child() -> None:
    """An operator is stopped by the storage, and a write through a NumPy array by the pages' protection."""
    for storage in [storage for storage in _homed if pages_of(storage)]:
        set_pages(storage, None)
        internals.forbid_access(storage, _REFUSAL)
    _homed.clear()
    mapped_files.forbid_writes()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_guard_child)
