"""Answers a real out-of-memory error inside an operator by dropping more, so that it can be tried again.

The allocator may fail below the limit: its free blocks may be in pieces, or another process may have come.
"""

import warnings
from collections.abc import Collection

import torch

from snugfit.runtime.errors import BudgetError
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.tape.records import Value
from snugfit.sizes import format_size

_LEAST_SHARE = 1 / 32  # of what is held, to free at each attempt


def _is_out_of_memory(error: RuntimeError) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        return not isinstance(error, BudgetError)
    return "DefaultCPUAllocator" in str(error) or "MPS backend out of memory" in str(error)


def free_for_retry(pool: Pool, error: RuntimeError, size: int, needed_soon: Collection[Value] = ()) -> bool:
    """Free memory after a call that wanted `size` bytes raised `error`. True if a retry may succeed."""
    if not (pool.block.is_open and _is_out_of_memory(error)):
        return False
    room, held = pool.free_bytes, pool.ledger.total
    pool.free_at_any_price(room + max(1, size, int(held * _LEAST_SHARE)), needed_soon)
    if pool.free_bytes <= room:
        pool.oom_headroom = 0
        error.add_note(
            f"The device ran out with {format_size(held)} in use, below the Budget's limit of "
            f"{format_size(pool.limit)}, and nothing more could be dropped."
        )
        return False
    pool.keep_headroom(pool.free_bytes - size)
    warnings.warn(
        "The device ran out of memory below the Budget's limit. snugfit drops more and goes on, with the "
        "same results. A lower limit avoids the failed attempts.",
        stacklevel=1,
    )
    return True
