"""What deferred logits are computed from, and what keeps it readable after the weights change."""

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
    from snugfit.runtime.head.context import Head


class Source:
    """Some tensors as they were when the user's code read them."""

    def __init__(self, head: "Head", originals: list[Tensor], copies: list[Tensor] | None = None) -> None:
        self.head = head
        self.factors = copies or [tensor.detach() for tensor in originals]
        self.wanted = [tensor.requires_grad and torch.is_grad_enabled() for tensor in originals]
        self._originals = [(tensor, internals.version(tensor)) for tensor in originals]
        self._shared = set() if copies else set(range(len(originals)))  # those that someone else can write
        self._fingerprints: dict[int, Tensor] = {}
        self._shortfall = 0  # once the values are lost, the bytes that would have kept them
        if self._shared:
            head.leaves.readers.append(self)

    def unchanged_originals(self) -> list[Tensor] | None:
        """The tensors with their autograd history, unless one has been written."""
        if self._originals and all(internals.version(tensor) == was for tensor, was in self._originals):
            return [tensor for tensor, _ in self._originals]
        return None

    def check_readable(self) -> None:
        for index, expected in self._fingerprints.items():
            if not self.head.leaves.matches(self.factors[index].untyped_storage(), expected):
                self._lose(size_in_bytes(self.factors[index]))
                break
        if self._shortfall:
            raise BudgetError(
                "These logits cannot be read any more: the weights that they come from have changed, and the "
                f"limit left no room to keep the old ones. Read them before the update, or allow "
                f"{format_size(self._shortfall)} more.",
                self.head.pool.limit + 1,
            )

    def before_write(self, storage: UntypedStorage, headroom: int) -> None:
        for index in [i for i in self._shared if self.factors[i].untyped_storage() is storage]:
            self.head.finish_results()
            self._originals = []
            if index in self._shared and not self._preserve(index, headroom):
                self._lose(size_in_bytes(self.factors[index]))

    def before_block_ends(self) -> None:
        """No write is seen between blocks, so take copies now, or failing that, notice a change later."""
        for index in sorted(self._shared, reverse=True):
            if index in self._shared and index not in self._fingerprints and not self._preserve(index, 0):
                self._fingerprints[index] = self.head.leaves.fingerprint(
                    self.factors[index].untyped_storage()
                )

    def _preserve(self, index: int, headroom: int) -> bool:
        if index in self._fingerprints:
            return False  # it may have changed already
        factor = self.factors[index]
        if not self._makes_room_for(torch.ops.aten.clone.default, (factor,), headroom):
            return False
        with unobserved():
            self.factors[index] = self._kept(factor.clone())
        self._shared.remove(index)
        return True

    def _makes_room_for(self, func: Any, args: tuple[Tensor, ...], headroom: int) -> bool:
        pool = self.head.pool
        with unobserved():
            footprint, _ = self.head.interceptor.footprints.of(describe(func), args, {})
            if fits := pool.try_to_make_room(footprint.total + headroom):
                pool.ledger.note_peak(Kind.ACTIVATIONS, footprint.outputs, footprint.workspace)
        return fits

    def _kept(self, copy: Tensor) -> Tensor:
        self.head.pool.ledger.enter(copy.untyped_storage(), Kind.ACTIVATIONS)
        self.head.pool.spares[Worth.LATE_READ].append(self)
        return copy

    def give_up(self, needed_soon: Collection[Any]) -> None:
        if self in self.head.reading:
            return
        with unobserved():
            if (originals := self.unchanged_originals()) is not None:  # the copies were only a precaution
                self.factors = [tensor.detach() for tensor in originals]
                self._shared = set(range(len(originals)))
            elif not self._shortfall:
                self._lose(sum(map(size_in_bytes, self.factors)))

    def _lose(self, shortfall: int) -> None:
        self._originals, self.factors, self._shared, self._fingerprints = [], [], set(), {}
        self._shortfall = shortfall


class Projection(Source):
    """`hidden @ weight.T + bias`. Its factors are those, or once preserved, may be the logits alone."""

    def __init__(self, head: "Head", factors: list[Tensor]) -> None:
        super().__init__(head, factors)
        self.row_count, self.class_count = factors[0].shape[0], factors[1].shape[0]
        self.has_bias = len(factors) == 3
        self.number = head.projection_count

    def _preserve(self, index: int, headroom: int) -> bool:
        """Keep the factor or the logits, whichever is smaller."""
        if self._fingerprints or self.row_count * self.class_count >= self.factors[index].numel():
            return super()._preserve(index, headroom)
        with unobserved():
            hidden, weight = self.factors[:2]
            if not self._makes_room_for(torch.ops.aten.mm.default, (hidden, weight.t()), headroom):
                return False
            self.factors, self._shared = [self._kept(project(self.factors, None))], set()
        return True


def project(factors: list[Tensor], rows: Tensor | None, out: Tensor | None = None) -> Tensor:
    """A new tensor with these rows of a projection, or with all of them."""
    first, *rest = factors
    if not rest:
        return first.clone() if rows is None else first.index_select(0, rows)
    hidden = first if rows is None else first.index_select(0, rows)
    if len(rest) == 1:
        return torch.mm(hidden, rest[0].t(), out=out)
    return torch.addmm(rest[1], hidden, rest[0].t(), out=out)


class Operand(Source):
    """An ordinary tensor that meets logits in an operator: a scale, a bias, a mask, soft labels."""

    def __init__(self, head: "Head", tensor: Tensor, copy: Tensor | None, rank: int, axis: int) -> None:
        super().__init__(head, [tensor], None if copy is None else [copy])
        self._shape, self._axis = tensor.shape, axis
        self._padded = (1,) * (rank - tensor.dim()) + tuple(tensor.shape)
        self.row_shape = self._padded[:axis] + self._padded[axis + 1 :]

    def classes_last(self, tensor: Tensor) -> Tensor:
        # A scalar stays one, since scalars promote types differently and may be on the CPU.
        return tensor.view(self._padded).movedim(self._axis, -1) if self._shape else tensor

    def as_given(self, gradient: Tensor) -> Tensor:
        return gradient.movedim(-1, self._axis).reshape(self._shape) if self._shape else gradient
