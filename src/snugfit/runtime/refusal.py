"""The error raised instead of exceeding a limit."""

from typing import Any

import torch


class BudgetError(torch.OutOfMemoryError):
    """The limit cannot be met. `needed` is a lower bound, in bytes, on a limit that can."""

    def __init__(self, message: str, needed: int) -> None:
        super().__init__(message)
        self.needed = needed

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.needed)


BudgetError.__module__ = "snugfit"
