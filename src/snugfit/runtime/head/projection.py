"""The matrix product behind deferred logits, and what keeps it readable after the weights change."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, UntypedStorage

from snugfit.runtime import internals
from snugfit.runtime.ledger import Kind
from snugfit.runtime.operators import describe
from snugfit.runtime.pool import Worth
from snugfit.runtime.refusal import BudgetError
from snugfit.runtime.tensors import size_in_bytes, unobserved
from snugfit.sizes import format_size

if TYPE_CHECKING:
    from snugfit.runtime.head.mode import HeadMode


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    if bias is None:
        return torch.mm(hidden, weight.t(), out=out)
    return torch.addmm(bias, hidden, weight.t(), out=out)


class Projection:
    """`hidden @ weight.T + bias` as it was when the model asked for it."""

    def __init__(self, head: "HeadMode", factors: list[Tensor]) -> None:
        self.head = head
        self.row_count = factors[0].shape[0]
        self.class_count = factors[1].shape[0]
        self._originals = [(factor, internals.version(factor)) for factor in factors]
        self._factors = [factor.detach() for factor in factors]
        self._shared = set(range(len(factors)))  # those that someone else can write
        self._fingerprints: dict[int, Tensor] = {}
        self._logits: Tensor | None = None
        self._shortfall = 0  # once the values are lost, the bytes that would have kept them
        head.leaves.readers.append(self)

    def unchanged_factors(self) -> list[Tensor] | None:
        """Hidden state, weight and any bias with their autograd history, unless one has been written."""
        if self._originals and all(
            internals.version(factor) == version for factor, version in self._originals
        ):
            return [factor for factor, _ in self._originals]
        return None

    def check_readable(self) -> None:
        for index, expected in self._fingerprints.items():
            if not self.head.leaves.matches(self._factors[index].untyped_storage(), expected):
                self._lose(size_in_bytes(self._factors[index]))
                break
        if self._shortfall:
            raise BudgetError(
                "These logits cannot be read any more: the weights that they come from have changed, and the "
                f"limit left no room to keep the old ones. Read them before the update, or allow "
                f"{format_size(self._shortfall)} more.",
                self.head.pool.limit + 1,
            )

    def rows(self, index: Tensor | None) -> Tensor:
        """A new tensor with these rows of the logits, or with all of them."""
        if self._logits is not None:
            return self._logits.clone() if index is None else self._logits.index_select(0, index)
        hidden, *rest = self._factors
        return project(hidden if index is None else hidden.index_select(0, index), *rest)

    def before_write(self, storage: UntypedStorage, headroom: int) -> None:
        for index in [i for i in self._shared if self._factors[i].untyped_storage() is storage]:
            self._originals = []
            if index in self._shared and not self._preserve(index, headroom):
                self._lose(size_in_bytes(self._factors[index]))

    def before_block_ends(self) -> None:
        """No write is seen between blocks, so take copies now, or failing that, notice a change later."""
        for index in sorted(self._shared, reverse=True):
            if index in self._shared and index not in self._fingerprints and not self._preserve(index, 0):
                self._fingerprints[index] = self.head.leaves.fingerprint(
                    self._factors[index].untyped_storage()
                )

    def _preserve(self, index: int, headroom: int) -> bool:
        """Keep the factor or the logits, whichever is smaller."""
        pool, factor = self.head.pool, self._factors[index]
        if self._fingerprints.get(index) is not None:
            return False  # it may have changed already
        hidden, weight = self._factors[:2]
        keep_logits = not self._fingerprints and self.row_count * self.class_count < factor.numel()
        with unobserved():
            call: tuple[Any, ...] = (hidden, weight.t()) if keep_logits else (factor,)
            operator = describe(torch.ops.aten.mm.default if keep_logits else torch.ops.aten.clone.default)
            footprint, _ = self.head.interceptor.footprints.of(operator, call, {})
            if not pool.try_to_make_room(footprint.total + headroom):
                return False
            pool.ledger.note_peak(Kind.ACTIVATIONS, footprint.outputs, footprint.workspace)
            kept = self.rows(None) if keep_logits else factor.clone()
            pool.ledger.enter(kept.untyped_storage(), Kind.ACTIVATIONS)
        if keep_logits:
            self._logits, self._factors, self._shared = kept, [], set()
        else:
            self._factors[index] = kept
            self._shared.remove(index)
        pool.spares[Worth.LATE_READ].append(self)
        return True

    def give_up(self, needed_soon: Collection[Any]) -> None:
        if self.head.reading is self:
            return
        with unobserved():
            originals = self.unchanged_factors()
            if originals is not None:  # the copies were only a precaution
                self._logits, self._factors = None, [factor.detach() for factor in originals]
                self._shared = set(range(len(originals)))
            elif not self._shortfall:
                self._lose(sum(map(size_in_bytes, self._factors if self._logits is None else [self._logits])))

    def _lose(self, shortfall: int) -> None:
        self._originals, self._factors, self._shared, self._fingerprints = [], [], set(), {}
        self._logits, self._shortfall = None, shortfall
