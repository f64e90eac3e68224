"""Runs one call a slice at a time, if it does not fit whole.

That bounds its workspace. With offload its operands and results stay in slower memory too, and only the
slices are in fast memory. Slices depend on shapes and the limit alone.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from snugfit.runtime.offload import splitting
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator, as_operator
from snugfit.runtime.pytorch.tensors import Geometry, is_dense, map_items, meta_twin, tensors_in, unobserved
from snugfit.runtime.sizing.footprint import Footprint
from snugfit.runtime.tape.records import Kind, Request
from snugfit.runtime.tiles import rules, tiling
from snugfit.runtime.tiles.calls import RuledCall, likes_of
from snugfit.runtime.tiles.context import TileContext
from snugfit.runtime.tiles.labels import Box, Kernel, Rule, broadcast, labels_for
from snugfit.runtime.tiles.normalised import IN_TWO_PASSES
from snugfit.runtime.tiles.passes import TilePass
from snugfit.runtime.tiles.rewrites import REWRITES
from snugfit.runtime.tiles.runner import PassRunner
from snugfit.runtime.tiles.steps import Step, Target, Tile, view_of
from snugfit.runtime.tiles.terms import Row, Term, cut, storage_order

# A slice takes this share of what the limit leaves beside the step's inputs, or without offload of the room.
_OFFLOADED_SHARE, _SHARE = 1 / 3, 1 / 16
_LARGEST_SLICES = 8  # times the largest tile of a chain. Margins and short runs cost less in a large slice.
_PAGE = 4096  # each run of consecutive bytes costs about as much to move as this many more
_LEAST_GAIN = 0.95  # a cut that leaves more of a slice's bytes is not made
_MOST_SLICES = 2**12  # of one call, counting those of any slice that turns out not to fit and is cut again
_MOST_WASTE = 3  # of a norm's slices, in bytes moved for each one used. Beyond it two passes are faster.


class _Slices:
    """Chooses the ranges of one call's labels. It halves whichever leaves a slice cheapest to move."""

    def __init__(self, term: Term, workspace: int, counts_operands: bool, most: int, most_count: int) -> None:
        self._rule, self._workspace, self._counts_operands = term.rule, workspace, counts_operands
        self._operands = [(each.view, each.labels) for each in term.operands]
        self._sides = [*self._operands, *((each.layout, each.labels) for each in filter(None, term.outputs))]
        read = {window.input_label for window in term.rule.windows.values()}
        self.sizes: dict[int, int] = {}
        for view, labels in self._sides:
            for label, size in zip(labels, view.size, strict=True):
                if label is not None and label not in read:
                    self.sizes[label] = max(size, self.sizes.get(label, 0))
        self.lengths = dict(self.sizes)
        while (needed := self.needed(self.lengths)) > most:
            halves = ((label, -(-length // 2)) for label, length in self.lengths.items())
            halved = (self.lengths | {k: n} for k, n in halves if n >= self._rule.shortest.get(k, 1))
            options = [each for each in halved if self.needed(each) < _LEAST_GAIN * needed]
            if not options or 2 * self.count > most_count:
                break
            self.lengths = min(options, key=lambda each: self._bytes(self._sides, each, _PAGE))

    def _bytes(self, sides: list[Any], lengths: dict[int, int], per_run: int = 0) -> int:
        middle = {k: ((self.sizes[k] - n) // 2, n) for k, n in lengths.items() if n < self.sizes[k]}
        box, total = self._rule.widened(middle), 0
        for whole, labels in sides:
            view, run = cut(whole, labels, box), 1
            count = math.prod(view.size[dim] for dim in storage_order(view))
            for dim in reversed(storage_order(view)):
                run *= view.size[dim] if view.stride[dim] == run else 1
            total += count * view.dtype.itemsize + count // run * per_run
        return total

    def needed(self, lengths: dict[int, int]) -> float:
        """The workspace is taken to shrink with the tensors."""
        size = self._bytes(self._sides, lengths)
        resident = 0 if self._counts_operands else self._bytes(self._operands, lengths)
        return size - resident + self._workspace * size / self._bytes(self._sides, self.sizes)

    @property
    def count(self) -> int:
        return math.prod(-(-size // self.lengths[label]) for label, size in self.sizes.items())

    @property
    def waste(self) -> float:
        return self._bytes(self._sides, self.lengths, _PAGE) / (
            self._bytes(self._sides, self.lengths) + 8 * _PAGE
        )

    def boxes(self) -> list[Box]:
        ranges = {
            label: [(start, min(length, size - start)) for start in range(0, size, length)]
            for label, size in sorted(self.sizes.items())
            if (length := self.lengths[label]) < size
        }
        return [
            self._rule.widened(dict(zip(ranges, own, strict=True)))
            for own in itertools.product(*ranges.values())
        ]


def _steps(targets: list[Target], term: Term, box: Box) -> list[list[Step]]:
    steps = tiling.boxed_steps([term], [box])
    steps[0].targets = [(place, None) for place in range(len(targets))]
    return [steps]


class Slicer:
    """The dispatch mode's way to run a call in slices. With `exact`, only if that gives the same bits."""

    def __init__(self, context: TileContext, runner: PassRunner, exact: bool) -> None:
        self._context, self._pool, self._runner, self.is_exact = context, context.pool, runner, exact
        self._running = 1  # the slices of the calls that the running one is a slice of
        self._unsliced: str | None = None  # the latest operator that was too large, and could not be cut

    def _most_bytes(self) -> int:
        pool = self._pool
        if pool.block.staging is None:
            most = self._context.room * _SHARE
        else:
            most = (pool.limit - pool.ledger.by_kind[Kind.INPUTS]) * _OFFLOADED_SHARE
            most = 2 ** (
                math.floor(4 * math.log2(max(1, most))) / 4
            )  # so that a small input changes no slice
        return int(min(most, _LARGEST_SLICES * tiling.largest_tile(pool.ledger.device.type)))

    @property
    def smallest_workspace(self) -> float:
        """Without offload, slices gain nothing for a call whose workspace is no larger than this."""
        return max(self._most_bytes(), 2**16)

    def remedies(self) -> list[str]:
        name, self._unsliced = self._unsliced, None
        is_cause = name is not None and self._pool.block.staging is not None and not self.is_exact
        return [f"calling {name} on smaller tensors, since it cannot be cut into slices here"] * is_cause

    def __call__(self, request: Request, footprint: Footprint) -> Any:
        """The call's result, or NotImplemented if slices do not help."""
        with self._context.eager_ops():
            result = self._result(request.operator, request.args, request.kwargs, footprint)
        self._unsliced = request.operator.name if result is NotImplemented else None
        return result

    def _result(self, operator: Operator, args: Args, kwargs: Kwargs, footprint: Footprint) -> Any:
        tensors, offloads = tensors_in((args, kwargs)), self._pool.block.staging is not None
        if self._running > _MOST_SLICES // 2 or not _may_be_cut(
            operator, args, kwargs, tensors, self._pool.ledger.device
        ):
            return NotImplemented
        if offloads and splitting.is_one_run(operator, args, kwargs, tensors):
            return self._in_runs(operator, args, kwargs)
        if offloads and operator.name == "cat" and (joined := _joined(operator, args, kwargs)) is not None:
            return joined
        if self.is_exact and not (
            rules.treats_elements_alone(operator) and rules.is_exact(operator, args, kwargs)
        ):
            return NotImplemented
        if (
            offloads
            and operator.name in REWRITES
            and (result := REWRITES[operator.name](operator, args, kwargs)) is not None
        ):
            return result
        call = RuledCall.of(operator, args, kwargs) if rules.has_rule(operator) else None
        found = None if call is None else self._cut(call, footprint.workspace_by_rule)
        is_poor = (
            found is None
            or found[1].waste > _MOST_WASTE
            or found[1].needed(found[1].lengths) > 2 * self._most_bytes()
        )
        in_two_passes = IN_TWO_PASSES.get(operator.name) if offloads and is_poor and not kwargs else None
        if in_two_passes is not None and (result := in_two_passes(self._each, *args)) is not None:
            return result
        if call is None or found is None or found[1].lengths == found[1].sizes:
            return NotImplemented
        return self._run(call, found[0], found[1].boxes())

    def _cut(self, call: RuledCall, workspace: int) -> tuple[Term, _Slices]:
        term = call.term([None] * len(call.tensors))
        if call.operator.writes:
            term.outputs = []
        return term, _Slices(
            term,
            workspace,
            self._pool.block.staging is not None,
            self._most_bytes(),
            _MOST_SLICES // self._running,
        )

    def _run(self, call: RuledCall, term: Term, boxes: list[Box]) -> Any:
        operator, device = call.operator, self._pool.ledger.device
        sides = [(each.view, each.labels) for each in term.operands] + [
            (o.layout, o.labels) for o in term.outputs if o
        ]
        sizes = {k: max(view.size[own.index(k)] for view, own in sides if k in own) for k in boxes[0]}
        read = {window.input_label for window in call.rule.windows.values()}
        term.rows = [Row(label, size, 0) for label, size in sizes.items() if label not in read]
        targets = [
            Target(term, index) for index, output in enumerate(term.outputs) if output and output.numel
        ]
        tiles = [
            Tile(math.prod(n for _, n in box.values()), functools.partial(_steps, targets, term, box))
            for box in boxes
        ]
        # A replay would update running statistics again, and with offload it would need the operands whole.
        may_record = not operator.changes_arguments and self._pool.block.staging is None
        tile_pass, before = TilePass([term], targets, tiles, device, picks=False), self._running
        try:
            self._running *= max(2, len(boxes))
            made = iter(self._runner.run(tile_pass, call.tensors, may_record=may_record))
        finally:
            self._running = before
        if operator.writes:
            written = operator.written(call.args, call.kwargs)
            return (
                None
                if splitting.takes_lists(operator)
                else written[0]
                if len(written) == 1
                else tuple(written)
            )
        return call.packed(
            [
                next(made) if like.numel() else like.new_empty(like.shape, device=device)
                for like in tensors_in(call.likes)
            ]
        )

    def _in_runs(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Runs an elementwise call on runs of its storages, which gives the bits of the whole."""
        likes = [] if operator.writes else likes_of(operator, args, kwargs)
        sliced = splitting.sliced_among(tensors_in((args, kwargs)))
        if likes is None:
            return NotImplemented
        count, whole = sliced[0].numel(), tensors_in(likes)

        def flat(tensor: Tensor) -> Tensor:
            return (
                tensor
                if tensor.numel() == 1
                else view_of(tensor, Geometry.of(tensor)._replace(size=(count,), stride=(1,), offset=0))
            )

        flat_args, flat_kwargs = map_items(
            (args, {k: v for k, v in kwargs.items() if k != "memory_format"}), Tensor, flat
        )
        inputs = [labels_for(each.dim()) for each in tensors_in((flat_args, flat_kwargs))]
        call = RuledCall(
            operator, flat_args, flat_kwargs, list(map(flat, whole)), Rule(inputs, [(0,)] * len(whole))
        )
        longest = self._most_bytes() // (2 * sum(each.itemsize for each in (*sliced, *whole)))
        result = self._run(
            call,
            call.term([None] * len(inputs)),
            [{0: run} for run in splitting.runs(operator, count, longest)],
        )
        if operator.writes:
            written = operator.written(args, kwargs)
            return result if result is None else written[0] if len(written) == 1 else tuple(written)
        results = [
            view_of(each, Geometry.of(like)) for each, like in zip(tensors_in(result), whole, strict=True)
        ]
        return results if splitting.takes_lists(operator) else call.packed(results)

    def _each(self, function: Callable[..., Any], *tensors: Tensor, combine: Kernel = Tensor.add_) -> Any:
        """Applies a function to slices of tensors that are broadcast together. `normalised` says more."""
        with unobserved():
            likes = tensors_in(function(*map(meta_twin, tensors)))
        labels = labels_for(max(each.dim() for each in tensors))
        inputs, outputs = (
            [
                tuple(k if n > 1 else None for k, n in zip(broadcast(labels, t), t.shape, strict=True))
                for t in side
            ]
            for side in (tensors, likes)
        )
        call = RuledCall(
            as_operator(function, "a norm"), tensors, {}, list(likes), Rule(inputs, outputs, combine=combine)
        )
        term, slices = self._cut(call, 8 * max(each.numel() for each in tensors))
        return self._run(call, term, slices.boxes())


def _may_be_cut(operator: Operator, args: Args, kwargs: Kwargs, tensors: list[Tensor], device: Any) -> bool:
    if (
        kwargs.get("device") not in (None, device)
        or kwargs.get("pin_memory")
        or not (tensors and tensors[0].numel())
    ):
        return False
    if not all(
        is_dense(t) and not (t.is_conj() or t.is_neg()) and (t.device == device or not t.dim())
        for t in tensors
    ):
        return False
    # PyTorch refuses some overlaps with what is written, which slices could hide from it.
    written = {id(each.untyped_storage()): Geometry.of(each) for each in operator.written(args, kwargs)}
    is_apart = all(written.get(id(t.untyped_storage()), own := Geometry.of(t)) == own for t in tensors)
    return is_apart and not any(
        n > 1 and not s for each in written.values() for n, s in zip(each.size, each.stride, strict=True)
    )


def _joined(operator: Operator, args: Args, kwargs: Kwargs) -> Tensor | None:
    """`cat` as one copy for each tensor, each of which is sliced if it has to be."""
    [like] = likes_of(operator, args, kwargs) or [None]
    if like is None or "out" in kwargs:
        return None
    tensors, dim = [each for each in args[0] if each.numel()], operator.argument("dim", args, kwargs, 0)
    result: Tensor = args[0][0].new_empty_strided(like.shape, like.stride(), dtype=like.dtype)
    for part, tensor in zip(result.split([each.shape[dim] for each in tensors], dim), tensors, strict=True):
        part.copy_(tensor)
    return result
