"""Computes terms, and gives lazy storages their memory."""

import math
from collections import ChainMap
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from snugfit.runtime.errors import users_line
from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.tensors import Geometry, map_items, tensors_in
from snugfit.runtime.pytorch.weak import WeakList
from snugfit.runtime.tape.records import Handle
from snugfit.runtime.tiles import tiling
from snugfit.runtime.tiles.context import TileContext, is_differentiating
from snugfit.runtime.tiles.inputs import KeptInput
from snugfit.runtime.tiles.lazy_tensor import LazyStorage, LazyTensor, as_array
from snugfit.runtime.tiles.partial import Reduced
from snugfit.runtime.tiles.passes import TilePass
from snugfit.runtime.tiles.results import WaitingResults
from snugfit.runtime.tiles.runner import PassRunner
from snugfit.runtime.tiles.spaces import NonzeroRows
from snugfit.runtime.tiles.steps import Target, view_of
from snugfit.runtime.tiles.terms import Mask, Operand, Slot, Term, with_ancestors

Inputs = dict[Slot, KeptInput]
_LIGHT = 4  # a pass whose inputs fit in the room this many times has large tiles


def _products(terms: list[Term]) -> set[Term]:
    return {term for term in with_ancestors(terms) if term.product is not None}


class Evaluator:
    """Groups what is wanted into passes, and notes which of the user's lines needed a wide tensor whole."""

    def __init__(self, context: TileContext, runner: PassRunner, results: WaitingResults) -> None:
        self._context, self._runner, self._results = context, runner, results
        self._pool = context.pool
        self._waiting: WeakList[LazyStorage] = WeakList()
        self.forced_at: dict[
            str, bool
        ] = {}  # this block's lines, each with whether it needed a head's logits

    def tile_bytes(self) -> int:
        return min(tiling.largest_tile(self._pool.ledger.device.type), self._context.tile_bytes())

    def _pass(self, picks: bool, targets: list[Target]) -> TilePass:
        device, terms = self._pool.ledger.device, [each.term for each in targets]
        given = (each for term in with_ancestors(terms) for each in term.operands if each.output is None)
        is_light = (
            _LIGHT * sum(each.view.extent * each.view.dtype.itemsize for each in given) <= self._context.room
        )
        size = self._context.tile_bytes(is_large=is_light or any(term.is_of_head for term in terms))
        largest = tiling.largest_tile(device.type)
        tiles = (
            tiling.picked_tiles(targets, size, largest)
            if picks
            else tiling.ranged_tiles(targets, min(size, largest))
        )
        return TilePass(terms, targets, tiles, device, picks)

    def compute(
        self,
        targets: list[Target],
        inputs: Inputs,
        is_saved: bool = False,
        fills: Sequence[tuple[Reduced, Mask]] = (),
        are_gradients: bool = False,
        is_alone: bool = False,
    ) -> list[Tensor]:
        """The targets as ordinary tensors. The same passes give `fills`, which are elements of reductions.

        A pass that is not recorded also gives other waiting reductions what it can, unless it `is_alone`.
        """
        found: dict[tuple[Term, int], Tensor] = {}
        with self._pool.lock, internals.no_torch_function(), self._context.counted_ops():
            needed = self._nonzero(targets, inputs) if are_gradients else targets
            filled = [reduced.target(wanted) for reduced, wanted in fills]
            for picks, group in tiling.in_passes([*needed, *filled]):
                own = dict(
                    each
                    for each, target in zip(fills, filled, strict=True)
                    if any(target is t for t in group)
                )
                if picks and not is_alone and (are_gradients or fills):
                    own |= self._bystanders(group, own)
                whole = [target for target in group if target.destination is None]
                parts = [reduced.target(wanted) for reduced, wanted in own.items()]
                tile_pass = self._pass(picks, [*whole, *parts])
                known = ChainMap(inputs, *(reduced.inputs for reduced in own))
                kept = [known[slot] for slot in tile_pass.slots]
                with self._context.reads(kept):
                    results = self._runner.run(tile_pass, [each.read() for each in kept], is_saved)
                found |= {target[:2]: result for target, result in zip(whole, results, strict=False)}
                for reduced, part in zip(own, parts, strict=True):
                    reduced.note_filled(part)
        return [found[target[:2]] for target in targets]

    def _nonzero(self, targets: list[Target], inputs: Inputs) -> list[Target]:
        """The targets without the rows in which the gradient of a head's logits is zero."""

        def read(slot: Slot, view: Geometry) -> Mask | None:
            with self._context.internal_ops():
                found = as_array(view_of(inputs[slot].read(), view) != 0)
            if found is None and (count := math.prod(view.size)) > 2:
                # An estimate that does not know the labels skips one row, since gathered rows take more room.
                return np.asarray(np.arange(count) != 1)
            return found

        nonzero = NonzeroRows(read)
        masks = (
            nonzero.of(t.term, t.term.spaces[0]) if t.term.spaces and t.term.is_of_head else None
            for t in targets
        )
        return [
            t if mask is None else t._replace(rows=np.flatnonzero(mask))
            for t, mask in zip(targets, masks, strict=True)
        ]

    def _bystanders(self, group: list[Target], planned: dict[Reduced, Mask]) -> list[tuple[Reduced, Mask]]:
        """The waiting reductions with rows that this pass can give without another product."""
        spaces, found = [each.term.spaces[0] for each in group], []
        rows = np.concatenate(
            [
                s.lead_rows[slice(None) if t.rows is None else t.rows]
                for t, s in zip(group, spaces, strict=True)
            ]
        )
        products = _products([each.term for each in group])
        for reduced in self._results.reductions:
            if not reduced.inputs or reduced.term.spaces[0].lead.root is not spaces[0].lead.root:
                continue
            if _products([reduced.term]) <= products and (wanted := reduced.from_lead(rows[rows >= 0])).any():
                found.append((reduced, wanted | planned.get(reduced, False)))
        return found

    def write(self, term: Term, inputs: Inputs, destination: Tensor) -> bool:
        """Copies the term into a tensor that it may read, tile by tile. False if that would be wrong."""
        with self._pool.lock, internals.no_torch_function(), self._context.counted_ops():
            tile_pass = self._pass(False, [Target(term, 0, destination=destination)])
            tensors = [inputs[slot].read() for slot in tile_pass.slots]
            if not tile_pass.may_write_to(destination, tensors):
                return False
            # Other lazy tensors that read the destination move to a copy now, if one fits beside the tiles.
            self._context.overwrites.before_writes([destination.untyped_storage()], self.tile_bytes())
            self._runner.run(tile_pass, tensors)
        return True

    def wait(self, storage: LazyStorage) -> None:
        storage.is_waiting = True
        self._waiting.append(storage)

    def finish_waiting(self) -> None:
        if storages := [storage for storage in self._waiting if storage.dense is None]:
            self._fill(storages)
            self._results.finish_free()
        self._waiting = WeakList()

    def force(self, storage: LazyStorage) -> Tensor:
        """The whole storage, which its lazy tensors read and write from now on. Any `partial` is complete."""
        with self._pool.lock:
            if storage.dense is None and storage.partial is not None:
                with self._context.internal_ops():  # results that derive from it must see no later write
                    self._give_memory(storage, storage.partial.buffer.clone())
            elif storage.dense is None and storage.is_waiting:
                self.finish_waiting()
            elif storage.dense is None and storage.term is not None:
                # In backward, an earlier line that forced a tensor is the cause, so no line is added.
                is_cause = storage.width > 1 and not (self.forced_at and internals.backward_id() >= 0)
                if is_cause and (line := users_line()):
                    self.forced_at[line] = storage.term.is_of_head
                self._fill([storage])
        assert storage.dense is not None
        return storage.dense

    def as_gradient(self, tensor: LazyTensor) -> Tensor:
        """The values in memory that no other gradient shares, since autograd may keep it as a `.grad`."""
        storage = tensor.lazy_storage
        with self._pool.lock, internals.no_torch_function():
            if storage.partial is None and (origin := storage.origin) is not None:
                [dense] = self.compute([Target(*origin)], storage.inputs, are_gradients=True)
            else:
                dense = storage.owner.force(storage)
                dense = dense if storage.is_waiting else dense.clone()
                storage.is_waiting = False
            with internals.no_dispatch_modes():
                return Geometry.of(tensor).on(dense.untyped_storage())

    def _fill(self, storages: list[LazyStorage]) -> None:
        inputs = {slot: kept for storage in storages for slot, kept in storage.inputs.items()}
        targets = [Target(storage.term, storage.index) for storage in storages if storage.term is not None]
        is_saved = any(any(storage.handles) for storage in storages)
        results = self.compute(targets, inputs, is_saved, are_gradients=is_differentiating())
        for storage, dense in zip(storages, results, strict=True):
            self._give_memory(storage, dense)

    def _give_memory(self, storage: LazyStorage, dense: Tensor) -> None:
        storage.dense, storage.inputs, storage.partial, storage.gradients = dense, {}, None, None
        for handle in storage.handles:
            self._make_real(handle, dense)

    def run_untiled(self, last: LazyStorage, storages: list[LazyStorage]) -> None:
        """Runs the terms that lead to `last` as ordinary calls, and fills the storages that they make."""
        inputs, made = last.inputs, dict[Term, list[Tensor]]()
        assert last.term is not None

        def tensor_for(operand: Operand) -> Tensor:
            origin = operand.origin
            return view_of(
                made[origin][operand.index] if isinstance(origin, Term) else inputs[origin].read(),
                operand.view,
            )

        with self._context.eager_ops(), self._context.reads([*inputs.values()]):
            for term in with_ancestors([last.term]):
                args, kwargs = map_items((term.args, term.kwargs), Operand, tensor_for)
                made[term] = tensors_in(term.operator.func(*args, **kwargs))
        for storage in (last, *storages):
            if storage.dense is None and storage.term in made:
                self._give_memory(storage, made[storage.term][storage.index])

    def note_saved(self, tensor: LazyTensor, handle: Handle) -> None:
        """Has the handle follow the lazy storage, so that the pool can drop that once it is evaluated."""
        storage, handle.version_counter = tensor.lazy_storage, tensor.detach()
        del handle.version_counter.lazy_storage  # type: ignore[attr-defined]
        if storage.dense is not None:
            self._make_real(handle, storage.dense)
        elif storage.partial is not None and storage.term is not None and storage.term.rule.selects:
            # Backward compares a maximum with the elements of its own tile, so it computes it there again.
            handle.tensor = LazyTensor.on(storage.twin(), tensor)
        else:
            storage.handles.append(handle)

    def _make_real(self, handle: Handle, dense: Tensor) -> None:
        assert handle.tensor is not None
        with internals.no_torch_function(), internals.no_dispatch_modes():
            handle.tensor = Geometry.of(handle.tensor).on(dense.untyped_storage())
            self._context.handles.hand_to_pool(handle, handle.tensor)
