"""Says, for a refusal, which tensors could not be dropped, where they were made and why they stay."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from snugfit.runtime import internals
from snugfit.runtime.ledger import Entry, Kind, Ledger
from snugfit.runtime.refusal import calling_line
from snugfit.runtime.tensors import is_dense
from snugfit.sizes import format_size

_MOST_NAMED = 3
_SMALLEST_NAMED, _SMALLEST_NOTED = 1 / 20, 1 / 1024  # shares of the limit
_IN_USE = "in use, or held by your code"


class Holder(NamedTuple):
    """Tensors that one line made, and that stay for one reason."""

    size: int
    tensors: int
    reason: str
    line: str | None

    def __str__(self) -> str:
        what = f"{format_size(self.size)} in {self.tensors} tensor{'s' * (self.tensors > 1)}"
        return f"{what} made at {self.line}: {self.reason}" if self.line else f"{what}: {self.reason}"


def is_large(size: int, limit: int) -> bool:
    """Whether a tensor is worth the time that it takes to note where it was made."""
    return size >= limit * _SMALLEST_NOTED


def note_origin(ledger: Ledger, limit: int, outputs: list[Tensor], pin: str | None) -> None:
    """Remember the running line for each large output, and `pin`, the reason why it cannot be dropped."""
    for tensor in filter(is_dense, outputs):
        entry = ledger.find(tensor.untyped_storage())
        if entry is not None and is_large(entry.size, limit):
            entry.line, entry.pin = calling_line(), pin


def holders(ledger: Ledger) -> list[Holder]:
    """The largest first."""
    sizes: Counter[tuple[str, str | None]] = Counter()
    counts: Counter[tuple[str, str | None]] = Counter()
    for entry in list(ledger.entries.values()):
        if entry.size and (reason := _reason(entry)) is not None:
            sizes[reason, entry.line] += entry.size
            counts[reason, entry.line] += 1
    return [Holder(size, counts[key], *key) for key, size in sizes.most_common()]


def worth_naming(ledger: Ledger, limit: int) -> list[Holder]:
    return [holder for holder in holders(ledger)[:_MOST_NAMED] if holder.size >= limit * _SMALLEST_NAMED]


def _reason(entry: Entry) -> str | None:
    if entry.kind in (Kind.GRADIENTS, Kind.INPUTS):
        return entry.pin
    if (storage := entry()) is None or entry.kind is not Kind.ACTIVATIONS:
        return None
    value = entry.value
    is_replayable = value is not None and value.node is not None
    if entry.pin is not None and (not is_replayable or internals.tensors_on(storage)):
        return entry.pin
    return _IN_USE if internals.tensors_on(storage) else "needed to recompute other tensors"
