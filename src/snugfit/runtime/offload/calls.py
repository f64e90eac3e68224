"""Runs each of the dispatch mode's calls with offload: staged whole if it fits, and otherwise in parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.offload import collectives, splitting
from snugfit.runtime.offload.addresses import Addresses
from snugfit.runtime.offload.eviction import Evictor
from snugfit.runtime.offload.stager import Operands, Stager
from snugfit.runtime.offload.transfers import LASTING_KINDS, Transfers
from snugfit.runtime.pytorch import devices
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator, describe
from snugfit.runtime.pytorch.tensors import Geometry, is_dense, map_items, tensors_in, unobserved
from snugfit.runtime.sizing.footprint import Footprint
from snugfit.runtime.sizing.meta import meta_call, meta_result
from snugfit.runtime.tape.records import Kind, Request

Sized = tuple[Footprint, list[Tensor]]
Run = Callable[[Request, Sized | None], Any]  # the dispatch mode's own way to run one call

# Shares of the limit: for all the tensors of one part of a `foreach` call, and for one slice of each operand.
PART_SHARE, SLICE_SHARE = 1 / 8, 1 / 8
_COPY, _FILL = describe(torch.ops.aten.copy_.default), describe(torch.ops.aten.fill_.Scalar)
_FILLS = {name: kind for kind in ("zeros", "ones", "full") for name in (kind, f"new_{kind}", f"{kind}_like")}


def only_allocates(operator: Operator) -> bool:
    """Whether the operator gives memory that is empty or filled with one number, and reads no values."""
    return (operator.is_uninitialized or operator.name in _FILLS) and not operator.writes


class OffloadedCalls:
    """Surrounds the dispatch mode's run of a call with the transfers that it needs."""

    def __init__(
        self, pool: Pool, transfers: Transfers, evictor: Evictor, addresses: Addresses, stager: Stager
    ) -> None:
        self._pool = pool
        self._ledger = pool.ledger
        self._transfers = transfers
        self._evictor = evictor
        self._addresses = addresses
        self._stager = stager

    def run(self, run: Run, request: Request, sized: Sized | None = None) -> Any:
        operator, args, kwargs, kind, records = request
        sized = footprint, inputs = sized or self._pool.backend.footprints.of(operator, args, kwargs)
        if only_allocates(operator):
            return self._allocate(run, request, footprint)
        operands = self._stager.operands(inputs)
        if "c10d" in operator.name or self._is_on_other_stream():
            return self._run_unordered(run, request._replace(records=False), operands, footprint)
        if splitting.takes_lists(operator) and self._is_short_of(operands, footprint):
            parts = splitting.by_tensors(operator, args, kwargs, int(self._pool.limit * PART_SHARE))
            if len(parts) > 1:
                results = [self.run(run, Request(operator, *part, kind, records)) for part in parts]
                return None if results[0] is None else tensors_in(results)
        written = splitting.written_by(operator, args, kwargs)
        with self._stager.holding(operands):
            if (
                not self._is_short_of(operands, footprint)
                or not splitting.can_slice(operator, args, kwargs, inputs)
                or self._fits(operands, footprint)
            ):
                with self._stager.fetched(operands, operator.name, written, footprint.sure_outputs):
                    return self._noted(run(request, sized))
        return self._run_in_slices(run, request, inputs)

    def _allocate(self, run: Run, request: Request, footprint: Footprint) -> Any:
        """Run a call that only allocates. If there is no room, its result is made in slower memory."""
        operator, args, kwargs, kind, _ = request
        is_inside_kernel = self._stager.is_holding  # which would use the result where no mode sees it
        # C++ often takes its inputs' pointers and then allocates, so no recent input moves for this.
        with self._stager.holding({}, spares_recent=True):
            is_ordinary = is_inside_kernel or self._fits({}, footprint)
            if is_ordinary or (like := _dense_result(operator, args, kwargs)) is None:
                return self._noted(run(request, None))
        result, fill = self._new_at_home(like, kind), _FILLS.get(operator.name)
        is_filled = fill == "zeros" and self._transfers.store.maps_homes  # a new file reads as zeros
        if fill and not is_filled:
            number = operator.argument("fill_value", args, kwargs, int(fill == "ones"))
            self.run(run, Request(_FILL, (result, number), {}, kind))
        return result

    def _noted(self, result: Any) -> Any:
        self._stager.note_results(tensors_in(result))
        return result

    def _is_short_of(self, operands: Operands, footprint: Footprint) -> bool:
        return self._stager.missing_bytes(operands) + footprint.total > self._pool.free_bytes

    def _fits(self, operands: Operands, footprint: Footprint) -> bool:
        """Make room for a call on held operands, unless it plainly cannot fit."""
        size = self._stager.missing_bytes(operands) + footprint.total
        held = sum(entry.size for entry, _, _ in operands.values() if not entry.is_away)
        return not size or (held + size <= self._pool.limit and self._pool.try_to_make_room(size))

    def _new_at_home(self, like: Tensor, kind: Kind) -> Tensor:
        storage = self._transfers.store.new(like.untyped_storage().nbytes(), kind in LASTING_KINDS)
        self._ledger.set_away(self._ledger.enter(storage, kind), True)
        with unobserved():
            return Geometry.of(like).on(storage)

    def _run_in_place(self, run: Run, operator: Operator, args: Args, kwargs: Kwargs, kind: Kind) -> Any:
        """Run a call on storages in their homes."""
        operands = self._stager.operands(tensors_in((args, kwargs)))
        written = splitting.written_by(operator, args, kwargs)
        with (
            self._stager.holding(operands),
            self._stager.fetched(operands, operator.name, written, is_in_place=True),
        ):
            return self._noted(run(Request(operator, args, kwargs, kind), None))

    def _run_in_slices(self, run: Run, request: Request, inputs: list[Tensor]) -> Any:
        """Run an elementwise call a slice at a time, with its operands and results in their homes."""
        operator, args, kwargs, kind, _ = request
        written, sliced = operator.written(args, kwargs), splitting.sliced_among(inputs)
        for entry, _, _ in self._stager.operands(sliced).values():
            self._transfers.send_home(entry)
        with unobserved():
            shapes = None if written else meta_result(meta_call(operator, args, kwargs))
        result = map_items(shapes, Tensor, lambda like: self._new_at_home(like, kind))
        wholes = tensors_in(result)
        tensors = [*wholes, *splitting.sliced_among(written), *sliced]
        longest = int(self._pool.limit * SLICE_SHARE) // sum(t.element_size() for t in (*sliced, *wholes * 2))
        for slicer in splitting.slicers(operator, tensors, longest):
            made = self._run_in_place(run, operator, *splitting.on_slice(args, kwargs, slicer), kind)
            for whole, values in zip(wholes, tensors_in(made), strict=not written):
                self._run_in_place(run, _COPY, (slicer(whole), values), {}, kind)
        if written and not splitting.takes_lists(operator):
            return written[0] if len(written) == 1 else tuple(written)
        return result

    def _is_on_other_stream(self) -> bool:
        stream = self._pool.block.stream
        return stream is not None and devices.current_stream(self._ledger.device) != stream

    def _run_unordered(self, run: Run, request: Request, operands: Operands, footprint: Footprint) -> Any:
        """Run a call that may go on after it returns: a collective, or a kernel on another stream.

        If weights are being offloaded, a collective is waited for, so that DDP's buckets can go home again.
        Otherwise the call's storages stay where they are until the block ends.
        """
        stager, operator, call = self._stager, request.operator, partial(run, request, None)
        written = operator.written(request.args, request.kwargs)
        with stager.holding(operands):
            if self._evictor.is_tight and collectives.can_be_awaited(operator):
                if self._transfers.store.maps_homes and not self._fits(operands, footprint):
                    return collectives.run_on_mappings(call, operands, self._transfers)
                with stager.fetched(operands, operator.name, written):
                    return collectives.awaited(call())
            for entry, _, _ in operands.values():
                self._addresses.fix(entry)
            with stager.fetched(operands, operator.name, written):
                result = call()
            for entry, _, _ in stager.operands(tensors_in(result)).values():
                self._addresses.fix(entry)
            return result


def _dense_result(operator: Operator, args: Args, kwargs: Kwargs) -> Tensor | None:
    """A meta tensor like the result of a call that only allocates, if a home can hold that."""
    if kwargs.get("pin_memory") or not all(map(is_dense, tensors_in(args))):
        return None
    with unobserved():
        like: Tensor = meta_result(meta_call(operator, args, kwargs))
    return like if is_dense(like) and like.numel() else None
