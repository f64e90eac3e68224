"""Runs collectives with offload. One may go on after it returns, and its storages must not move meanwhile."""

from typing import Any

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.operators import Operator


def can_be_awaited(operator: Operator) -> bool:
    """Every rank starts its collectives in the same order. Waiting for a send or a receive could deadlock."""
    return operator.name.startswith("c10d::") and not operator.name.startswith(("c10d::send", "c10d::recv"))


def awaited(result: Any) -> Any:
    if (work := internals.work_of(result)) is not None:
        work.wait()
    return result
