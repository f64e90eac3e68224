"""The errors raised instead of exceeding a limit, or of giving a wrong gradient."""

import traceback
from pathlib import Path
from typing import Any

import torch

_OWN_CODE = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


class BudgetError(torch.OutOfMemoryError):
    """The limit cannot be met. `needed` is a lower bound, in bytes, on a limit that can."""

    def __init__(self, message: str, needed: int) -> None:
        super().__init__(message)
        self.needed = needed

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.needed)


BudgetError.__module__ = "snugfit"


class Lost(RuntimeError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "A saved tensor that backward needs was dropped and can no longer be recomputed: something that "
            "it was made from has been freed or overwritten, either outside a block or with no room for a "
            "copy. Call backward before changing inputs or weights, make the change inside a block, or raise "
            "the limit."
        )


def users_line() -> str | None:
    """The running line outside PyTorch and snugfit, for an error to name."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    frame = next((f for f in frames if not f.f_code.co_filename.startswith(_OWN_CODE)), None)
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
