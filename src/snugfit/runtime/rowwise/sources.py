"""The tensors that lazy logits are computed from, kept readable after the weights change."""

import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from snugfit.runtime.errors import BudgetError
from snugfit.runtime.memory.protocols import DiscardCost
from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.operators import describe
from snugfit.runtime.pytorch.tensors import Geometry, size_in_bytes, unobserved
from snugfit.runtime.rowwise.context import TileContext
from snugfit.runtime.tape.records import Kind
from snugfit.runtime.tape.witness import Witness
from snugfit.sizes import format_size

_aten = torch.ops.aten
_MAX_PRODUCT_HEIGHT = 256  # in rows. `Projection.rows` computes a whole product even for one row.


class Source:
    """Some tensors, with the values that they had when the user's code read them.

    `factors` alias the originals until something may write those. From then on they are copies, if those fit.
    If neither holds the old values any more, `check_readable` raises.
    """

    def __init__(
        self, context: TileContext, originals: list[Tensor], copies: list[Tensor] | None = None
    ) -> None:
        self.context = context
        self.factors = copies or [tensor.detach() for tensor in originals]
        self.wanted = [tensor.requires_grad and torch.is_grad_enabled() for tensor in originals]
        self._originals = list(originals)  # emptied by a write
        self._storages = [weakref.ref(storage_of(tensor)) for tensor in originals]
        self._witnesses = [self._witness_for(tensor, copies is None) for tensor in originals]
        self._aliased = set() if copies else set(range(len(originals)))
        self._released: set[int] = set()  # originals that FSDP has freed and will gather again
        self._shortfall = 0  # once the source is unreadable, the bytes that its copies needed
        if self._aliased:
            context.overwrites.readers.append(self)

    def _witness_for(self, tensor: Tensor, is_aliased: bool) -> Witness:
        witness = Witness()
        if is_aliased:
            entry = self.context.pool.ledger.enter(tensor.untyped_storage(), Kind.INPUTS)
            self.context.overwrites.take_evidence(witness, entry, tensor, size_in_bytes(tensor))
        else:
            witness.follow(tensor, None)
        return witness

    def _is_intact(self, index: int) -> bool:
        storage = self._storages[index]()
        return storage is not None and self._witnesses[index].is_intact(storage)

    def unchanged_originals(self) -> list[Tensor] | None:
        """The tensors with their autograd history, unless one has been written or given other `.data`."""
        for index, tensor in enumerate(self._originals):
            if storage_of(tensor) is not self._storages[index]() or not self._is_intact(index):
                return None
        return self._originals or None

    def check_readable(self) -> None:
        if self._shortfall:
            raise BudgetError(
                "These logits cannot be read any more: the weights that they come from have changed, and the "
                f"limit left no room to keep the old ones. Read them before the update, or allow "
                f"{format_size(self._shortfall)} more.",
                self.context.pool.limit + 1,
            )
        if not all(map(self._is_intact, self._aliased)):
            raise BudgetError(
                "These logits cannot be read any more: they are computed when they are needed, and the "
                "weights or hidden states that they come from have changed between blocks, on a thread or "
                "through a pointer, with no copy kept. Read them before the change, or use exact=True.",
                self.context.pool.limit + 1,
            )

    def _indices_on(self, storage: UntypedStorage) -> list[int]:
        return [index for index, own in enumerate(self._storages) if own() is storage]

    def _is_read(self, index: int) -> bool:
        return index not in self._released and (bool(self._originals) or index in self._aliased)

    def reads(self, storage: UntypedStorage) -> bool:
        """Whether a write to the storage would change a factor, or an original that a gradient needs."""
        return any(map(self._is_read, self._indices_on(storage)))

    def storages(self) -> list[UntypedStorage | None]:
        return [storage() for storage in self._storages]

    def before_write(self, storage: UntypedStorage, headroom: int) -> None:
        for index in self._indices_on(storage):
            if not self._is_read(index):
                continue
            self._originals = []
            if index in self._aliased and not self._preserve(index, headroom):
                self._mark_unreadable(size_in_bytes(self.factors[index]))

    def before_sharing(self, storage: UntypedStorage) -> None:
        for index in self._indices_on(storage):
            self._protect_from_unseen_writes(index)

    def before_release(self, storage: UntypedStorage) -> None:
        for index in self._indices_on(storage):
            self._protect_from_unseen_writes(index)
            self._released.add(index)

    def before_block_ends(self) -> None:
        for index in reversed(range(len(self._storages))):
            self._protect_from_unseen_writes(index)

    def _protect_from_unseen_writes(self, index: int) -> None:
        """Takes a checksum, and a copy if it fits, before writes that no dispatch mode will see."""
        storage = self._storages[index]()
        if storage is not None and (self._originals or index in self._aliased) and self._is_intact(index):
            self._witnesses[index].take_checksum(storage)
            if index in self._aliased:
                self._preserve(index, 0)

    def _preserve(self, index: int, headroom: int) -> bool:
        """Replaces an aliased factor with a copy. False if it has changed or the copy does not fit."""
        factor = self.factors[index]
        pool, storage = self.context.pool, factor.untyped_storage()
        if not self._is_intact(index):
            return False
        if pool.copies_away(storage, size_in_bytes(factor) + headroom) and (staging := pool.block.staging):
            with unobserved():
                self.factors[index] = Geometry.of(factor).on(staging.copy_away(storage))
        elif self._makes_room_for(_aten.clone.default, (factor,), headroom):
            with pool.backend.unobserved():
                self.factors[index] = self._register_copy(factor.clone())
        else:
            return False
        self._aliased.remove(index)
        return True

    def _makes_room_for(self, func: Any, args: tuple[Tensor, ...], headroom: int) -> bool:
        pool = self.context.pool
        with unobserved():
            footprint, _ = pool.backend.footprints.of(describe(func), args, {})
            if fits := pool.try_to_make_room(footprint.total + headroom):
                pool.ledger.note_peak(Kind.ACTIVATIONS, footprint.outputs, footprint.workspace)
        return fits

    def _register_copy(self, copy: Tensor) -> Tensor:
        self.context.pool.ledger.enter(copy.untyped_storage(), Kind.ACTIVATIONS)
        self.context.pool.discardables[DiscardCost.LATE_READ].append(self)
        return copy

    def as_factors(self, originals: list[Tensor]) -> list[Tensor]:
        """Converts the originals, or what autograd saved of them, to the layout of `factors`."""
        return originals

    def discard(self, needed_soon: Collection[Any]) -> None:
        """Frees the copies. Unless the originals are unchanged, the source becomes unreadable."""
        if self in self.context.reading:
            return
        with unobserved():
            if (originals := self.unchanged_originals()) is not None:  # the copies were only a precaution
                self.factors = self.as_factors([tensor.detach() for tensor in originals])
                self._aliased = set(range(len(originals)))
            elif not self._shortfall:
                self._mark_unreadable(sum(map(size_in_bytes, self.factors)))

    def _mark_unreadable(self, shortfall: int) -> None:
        self._originals, self.factors, self._aliased = [], [], set()
        self._shortfall = shortfall


class Projection(Source):
    """The logits `hidden @ weight.T + bias`.

    `factors` are those two or three tensors. Before a write, they may be replaced by the logits alone.
    """

    def __init__(self, context: TileContext, originals: list[Tensor], is_transposed: bool) -> None:
        """With `is_transposed`, the original weight has a column for each class."""
        super().__init__(context, originals)
        self.is_transposed = is_transposed
        self.factors = self.as_factors(self.factors)
        self.row_count, self.class_count = self.factors[0].shape[0], self.factors[1].shape[0]
        self.has_bias = len(originals) == 3
        self.number = context.projection_count
        self._height = min(
            self.row_count, _MAX_PRODUCT_HEIGHT, context.tile_height(self.class_count, copies=4)
        )

    def as_factors(self, originals: list[Tensor]) -> list[Tensor]:
        return [originals[0], originals[1].t(), *originals[2:]] if self.is_transposed else originals

    def whole_tiles(self, height: int) -> int:
        """Rounds a tile's height to a multiple of one product's, so that `rows` computes no padding."""
        return max(self._height, height // self._height * self._height)

    def rows(self, index: Tensor) -> Tensor:
        """A new tensor with these rows, each with the same bits whichever others are asked for.

        A matrix product's rounding depends on its shape, so every product here has one height. Otherwise a
        comparison of logits with their own maximum could find no entry equal to it.
        """
        hidden, *rest = self.factors
        if not rest:
            return hidden.index_select(0, index)
        count, height = len(index), self._height
        result = hidden.new_empty(count, self.class_count)
        for start in range(0, count, height):
            part = index[start : start + height]
            if len(part) == height:
                project(self.factors, part, result[start : start + height])
            else:
                padded = torch.cat([part, part[-1:].expand(height - len(part))])
                result[start:] = project(self.factors, padded)[: len(part)]
        return result

    def _preserve(self, index: int, headroom: int) -> bool:
        """Keeps a copy of the factor or the whole logits, whichever is smaller."""
        if self.row_count * self.class_count >= self.factors[index].numel():
            return super()._preserve(index, headroom)
        pool = self.context.pool
        if pool.block.staging is None:
            return self._keep_logits(headroom)
        is_any_away = any(pool.ledger.is_away(factor.untyped_storage()) for factor in self.factors)
        if not is_any_away or pool.try_to_make_room(sum(f.untyped_storage().nbytes() for f in self.factors)):
            with pool.block.staging.staged(self.factors, "keeping the logits"):
                if self._keep_logits(headroom):
                    return True
        return super()._preserve(index, headroom)

    def _keep_logits(self, headroom: int) -> bool:
        with self.context.pool.backend.unobserved():
            hidden, weight = self.factors[:2]
            # Beside the logits, `rows` holds one more product and its rows of the hidden states.
            headroom += self._height * sum(weight.shape) * weight.element_size() + 16 * self.row_count
            is_intact = all(map(self._is_intact, self._aliased))
            if not is_intact or not self._makes_room_for(_aten.mm.default, (hidden, weight.t()), headroom):
                return False
            logits = self.rows(torch.arange(self.row_count, device=hidden.device))
            self.factors, self._aliased = [self._register_copy(logits)], set()
        return True


def project(factors: list[Tensor], rows: Tensor, out: Tensor | None = None) -> Tensor:
    """Computes these rows of a projection with one matrix product."""
    first, *rest = factors
    if not rest:
        return first.index_select(0, rows)
    hidden = first.index_select(0, rows)
    if len(rest) == 1:
        return torch.mm(hidden, rest[0].t(), out=out)
    return torch.addmm(rest[1], hidden, rest[0].t(), out=out)


def storage_of(tensor: Tensor) -> UntypedStorage:
    """The tensor's storage. Unlike `untyped_storage()`, this does not evaluate a lazy tensor."""
    with internals.no_torch_function():
        return Tensor.untyped_storage(tensor)


class RowOperand(Source):
    """An ordinary tensor in an elementwise operator with logits: a scale, a bias, a mask, soft labels."""

    def __init__(
        self, context: TileContext, tensor: Tensor, copy: Tensor | None, rank: int, axis: int, is_saved: bool
    ) -> None:
        """`is_saved` says that autograd's own backward would read the tensor, as it is by then."""
        super().__init__(context, [tensor], None if copy is None else [copy])
        self.is_saved = is_saved
        if is_saved and copy is not None:
            context.overwrites.readers.append(self)
        self._shape, self._axis = tensor.shape, axis
        self._padded = (1,) * (rank - tensor.dim()) + tuple(tensor.shape)
        self.row_shape = self._padded[:axis] + self._padded[axis + 1 :]

    def classes_last(self, tensor: Tensor) -> Tensor:
        # A scalar stays one, since scalars promote types differently and may be on the CPU.
        return tensor.view(self._padded).movedim(self._axis, -1) if self._shape else tensor

    def as_given(self, gradient: Tensor) -> Tensor:
        """Undoes `classes_last`, for the operand's gradient."""
        return gradient.movedim(-1, self._axis).reshape(self._shape) if self._shape else gradient
