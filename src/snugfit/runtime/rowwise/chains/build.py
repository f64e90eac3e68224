"""Turns calls into terms, and decides whether each stays lazy, runs in tiles, or needs tensors whole."""

import math
from typing import Any

import torch
from torch import Tensor

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator, describe
from snugfit.runtime.pytorch.tensors import (
    Geometry,
    device_of_call,
    has_own_dispatch,
    is_dense,
    map_items,
    tensors_in,
)
from snugfit.runtime.rowwise.chains import rules
from snugfit.runtime.rowwise.chains.backward import ChainNodes
from snugfit.runtime.rowwise.chains.buffers import WideBuffers
from snugfit.runtime.rowwise.chains.calls import RuledCall
from snugfit.runtime.rowwise.chains.detect import Detector, WholeUse
from snugfit.runtime.rowwise.chains.evaluate import Evaluator
from snugfit.runtime.rowwise.chains.inputs import KeptInput, KeptInputs
from snugfit.runtime.rowwise.chains.lazy_rows import LazyRows, LazyStorage
from snugfit.runtime.rowwise.chains.short import ShortChains
from snugfit.runtime.rowwise.chains.terms import (
    Operand,
    Row,
    Slot,
    Term,
    cuts_finely,
    is_compact,
    repeats_its_bits,
    rows_of,
)
from snugfit.runtime.rowwise.context import TileContext
from snugfit.runtime.rowwise.lazy_tensor import evaluated, layout_of, out_of_place

_FEWEST_PARTS = 8
_DEEPEST_TERM = 100
_MOST_WIDE_INPUTS = 2  # a chain with more would hold more than the untiled calls do
_TILE_BYTES_PER_ROW_ELEMENT = 64  # a tile has some rows of some intermediates, in float32
_CLONE, _MM, _ADDMM = (describe(getattr(torch.ops.aten, name).default) for name in ("clone", "mm", "addmm"))


def _is_lazy(tensor: Tensor) -> bool:
    return isinstance(tensor, LazyRows) and tensor.lazy_storage.is_lazy


def _is_read_alone(tensor: LazyRows) -> bool:
    """Whether it is a small part of its storage, or one number for each row."""
    return tensor.lazy_storage.width == 1 or 4 * tensor.numel() <= tensor.lazy_storage.numel


class ChainBuilder:
    """The owner of one budget's `LazyRows`.

    A row-wise call on a lazy tensor stays lazy. A call that narrows it runs at once in forward, a tile at a
    time, and in backward waits to share a pass. Any other call has its arguments evaluated whole.
    """

    def __init__(self, context: TileContext, detector: Detector, evaluator: Evaluator) -> None:
        self._context, self._detector, self._evaluator = context, detector, evaluator
        self._pool, self._interceptor = context.pool, context.interceptor
        self.inputs = KeptInputs(context)
        self.nodes = ChainNodes(evaluator)
        self._buffers = WideBuffers(context)
        self._short = ShortChains(evaluator, self.nodes)

    def begin(self, operator: Operator, args: Args, kwargs: Kwargs, size: int) -> Any:
        """A lazy result for a call on ordinary tensors that would make `size` bytes, or None to run it."""
        if "out" in kwargs:
            self._note_filled(operator, args, kwargs["out"])
            return None
        is_possible = self.may_begin(operator, args, size) and self.may_postpone()
        if not (is_possible and self._is_eligible(operator, args, kwargs)):
            return None
        if (call := RuledCall.of(operator, args, kwargs)) is None or len(call.likes) != 1:
            return None
        begins = not call.rule.narrows if self._reads_buffer(args) else self._begins_chain(call)
        if not (begins and (rows := next(filter(None, call.outputs)).rows)):
            return None
        room = self._detector.whole_use(operator, args, call.first)
        if room and self._short.is_known(call, room):
            return None
        with self._context.counted_ops():
            result = self._lazy_result(call, *self._term(call, rows))
        if room:
            self._short.watch(call, result, room)
        return result

    def _reads_buffer(self, args: Args) -> bool:
        return any(each in self._buffers for each in args if isinstance(each, Tensor))

    def may_begin(self, operator: Operator, args: Args, size: int) -> bool:
        """A quick test of whether a call could begin a chain."""
        if (reads_buffer := self._reads_buffer(args)) or not self._detector.may_expand(operator, args, size):
            return reads_buffer
        node = internals.running_node()
        return not _is_differentiating() or (node is not None and self.nodes.touches_chain(node))

    def _note_filled(self, operator: Operator, args: Args, out: Tensor) -> None:
        if self._buffers.is_in_function() and self._detector.fills_wide_buffer(operator, args, out):
            self._buffers.add(out)

    def lazy_product(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        operator, args = (_MM, (left, right)) if bias is None else (_ADDMM, (bias, left, right))
        call = RuledCall.of(operator, args, {})
        assert call is not None and call.outputs[0] is not None
        with self._pool.lock:
            result: Tensor = self._lazy_result(call, *self._term(call, call.outputs[0].rows))
        return result

    def note_nodes_from(self, first: int) -> None:
        self.nodes.note_from(first)

    def _begins_chain(self, call: RuledCall) -> bool:
        test = self._detector.expands if _is_differentiating() else self._detector.begins_chain
        return len(call.likes) == 1 and test(call.operator, call.args, call.kwargs, call.first)

    def may_postpone(self) -> bool:
        phase = self._interceptor.phase
        if not (self._pool.block.is_open and phase.is_recording and phase.output_kind is None):
            return False
        if internals.backward_id() >= 0:
            # A node without successors may be a leaf's, which would keep a lazy result as its `.grad`.
            node = internals.running_node()
            if node is None or not node.next_functions:
                return False
        return not internals.inside_transform()

    def _is_eligible(self, operator: Operator, args: Args, kwargs: Kwargs) -> bool:
        tensors, device = tensors_in((args, kwargs)), self._pool.ledger.device
        where = device_of_call(tensors, kwargs)
        return (
            rules.has_rule(operator)
            and where.type == device.type
            and where.index in (None, device.index)
            and not kwargs.get("pin_memory")
            and all(
                is_dense(each)
                and each.numel()
                and not (each.is_complex() or each.is_neg())
                and (each.device == device or (each.is_cpu and not each.dim()))
                for each in tensors
            )
        )

    def apply(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        tensors = tensors_in((args, kwargs))
        if any(not isinstance(each, LazyRows) and has_own_dispatch(type(each)) for each in tensors):
            return NotImplemented  # lazy logits, or a quantized weight that unwraps itself
        if not (self._interceptor.is_active() and self.may_postpone()):
            return None
        with self._pool.lock:
            for tensor in tensors:
                if isinstance(tensor, LazyRows) and tensor.lazy_storage.owner is not self:
                    tensor.lazy_storage.owner.force(tensor.lazy_storage)
            for tensor in tensors:
                self._end_short_chain_at_part(tensor)
            if not any(map(_is_lazy, tensors)):
                return None
            if operator.writes:
                return self._in_place(operator, args, kwargs)
            if operator.name in rules.BUFFERS:
                return self._buffer(operator, args, kwargs) if _is_differentiating() else None
            call = RuledCall.of(operator, args, kwargs) if self._is_eligible(operator, args, kwargs) else None
            return None if call is None else self._applied(call)

    def _end_short_chain_at_part(self, tensor: Tensor) -> None:
        """A loop over small parts would pay for a pass at each of them."""
        if isinstance(tensor, LazyRows) and tensor.lazy_storage.is_lazy and internals.backward_id() < 0:
            storage = tensor.lazy_storage
            if _FEWEST_PARTS * tensor.numel() <= storage.numel:
                self._short.end(storage, WholeUse.PARTS)

    def _applied(self, call: RuledCall) -> Any:
        if call.rule.narrows and self._begins_chain(call):
            return None  # as for scores from lazy queries: the chain begins here, on evaluated factors
        if call.rule.selects and not self._may_select(call.tensors[0]):
            return None
        if (rows := self._rows_if_lazy(call)) is not None:
            result = self._lazy_result(call, *self._term(call, rows))
            self._short.note_step(result)
            return result
        if internals.backward_id() < 0 and self._short.end_at(call):
            return None
        if (rows := self._rows_of_pass(call)) is None:
            return None
        term, inputs = self._term(call, rows)
        may_wait = not any(each.is_buffer for each in inputs.values())
        if may_wait and _is_differentiating() and self.nodes.touches_chain(internals.running_node()):
            return self._lazy_result(call, term, inputs, waits=True)
        return call.packed(self._evaluator.compute([(term, index) for index in call.indices], inputs))

    def _may_select(self, tensor: Tensor) -> bool:
        """Whether a pass may pick elements of the tensor. A later pass must then give them the same bits.

        If not, it is evaluated. Inside a Function, that makes it a buffer from which the chain goes on.
        """
        if not isinstance(tensor, LazyRows) or not (storage := tensor.lazy_storage).is_lazy:
            return True
        if repeats_its_bits(storage.term):
            return True
        if self._buffers.is_in_function() and not _is_read_alone(tensor):
            self._buffers.add(self.force(storage))
        return False

    def _rows_if_lazy(self, call: RuledCall) -> list[Row] | None:
        """The rows of the call's result, if that can stay lazy."""
        first, operands = call.outputs[0], call.lazy_operands()
        if call.rule.narrows or first is None or not first.rows:
            return None
        if any(
            each.term.depth >= _DEEPEST_TERM or not self._cuts_finely(op, first.rows) for each, op in operands
        ):
            return None
        kept = {each: None for storage, _ in operands for each in storage.inputs.values()}
        sizes = [each.numel for each in kept] + [each.numel() for each in call.tensors if not _is_lazy(each)]
        widest = max(first.numel, *(storage.numel for storage, _ in operands))
        return first.rows if sum(size >= widest for size in sizes) <= _MOST_WIDE_INPUTS else None

    def _rows_of_pass(self, call: RuledCall) -> list[Row] | None:
        """The rows of the largest lazy operand that can be cut. Others that cannot follow are evaluated."""
        operands = sorted(call.lazy_operands(), key=lambda each: -each[0].numel)
        for storage, operand in operands:
            rows = rows_of(operand.view, operand.labels, storage.width)
            if self._cuts_finely(operand, rows):
                for other, each in operands:
                    if not self._cuts_finely(each, rows):
                        self._evaluator.force(other)
                return rows if storage.is_lazy else None
        return None

    def _cuts_finely(self, operand: Operand, rows: list[Row]) -> bool:
        return cuts_finely(operand, rows, self._evaluator.tile_bytes() // _TILE_BYTES_PER_ROW_ELEMENT)

    def _term(self, call: RuledCall, rows: list[Row]) -> tuple[Term, dict[Slot, KeptInput]]:
        operands, inputs = [], {}
        for tensor, labels in zip(call.tensors, call.rule.inputs, strict=True):
            if isinstance(tensor, LazyRows) and (storage := tensor.lazy_storage).is_lazy:
                operands.append(Operand(storage.term, storage.index, Geometry.of(tensor), labels))
                inputs.update(storage.inputs)
            else:
                tensor, slot = evaluated(tensor), Slot()
                operands.append(Operand(slot, 0, Geometry.of(tensor)._replace(offset=0), labels))
                inputs[slot] = self.inputs.keep(tensor, tensor in self._buffers)
        given = iter(operands)
        args, kwargs = map_items((call.args, call.kwargs), Tensor, lambda _: next(given))
        depth = 1 + max((each.origin.depth for each in operands if isinstance(each.origin, Term)), default=0)
        return Term(call.operator, args, kwargs, operands, call.outputs, call.rule, rows, depth), inputs

    def _lazy_result(
        self, call: RuledCall, term: Term, inputs: dict[Slot, KeptInput], waits: bool = False
    ) -> Any:
        results = []
        for index, like in zip(call.indices, tensors_in(call.likes), strict=True):
            storage = LazyStorage(self, term, index, inputs, self._pool.ledger.device)
            if waits or not term.is_row_wise(index):
                self._evaluator.wait(storage)
            results.append(LazyRows.on(storage, like))
        self.note_result(call.operator, call.args, results)
        return call.packed(results)

    def _buffer(self, operator: Operator, args: Args, kwargs: Kwargs) -> LazyRows | None:
        """Lazy zeros as large as a lazy gradient, for autograd to copy that gradient into."""
        like = layout_of(operator, args, kwargs)
        if like is None or (like.numel(), like.dtype) != (args[0].numel(), args[0].dtype):
            return None
        zeros = torch.zeros_like(args[0]) if is_compact(Geometry.of(like)) else None
        return LazyRows.on(zeros.lazy_storage, like) if isinstance(zeros, LazyRows) else None

    def _in_place(self, operator: Operator, args: Args, kwargs: Kwargs) -> Tensor | None:
        """Gives a lazy storage a new term, which all its views then see, if the call writes all of it."""
        target, functional = args[0], out_of_place(operator)
        if operator.name == "copy_" and _is_lazy(args[1]):
            if target in self._buffers:
                return self._copied_to_buffer(target, args[1])
            functional, args, kwargs = _CLONE, args[1:2], {}
        if functional is None or not (_is_lazy(target) and self._is_eligible(functional, args, kwargs)):
            return None
        storage, view = target.lazy_storage, Geometry.of(target)
        if not is_compact(view) or math.prod(view.size) != storage.numel:
            return None
        call = RuledCall.of(functional, args, kwargs, like=target)
        if call is None or (rows := self._rows_if_lazy(call)) is None:
            return None
        self._short.note_write(storage)
        storage.replace(*self._term(call, rows))
        self.note_result(operator, (target, *args), target)
        return target  # type: ignore[no-any-return]

    def _copied_to_buffer(self, buffer: Tensor, source: Tensor) -> Tensor | None:
        """Writes a lazy tensor into a buffer tile by tile, as a loss overwrites logits with gradients."""
        is_plain = buffer.shape == source.shape and 0 not in buffer.stride()
        if not (is_plain and self._is_eligible(_CLONE, (buffer, source), {})):
            return None
        call = RuledCall.of(_CLONE, (source,), {})
        if call is None or (rows := self._rows_of_pass(call)) is None:
            return None
        term, inputs = self._term(call, rows)
        return buffer if self._evaluator.write((term, 0), inputs, buffer) else None

    def note_result(self, operator: Operator, args: Args, result: Any) -> None:
        if _is_differentiating():
            if not operator.is_view and (node := internals.running_node()) is not None:
                self.nodes.guard_exits(node)
            return
        if not any(_is_lazy(each) and each.is_floating_point() for each in tensors_in(result)):
            return
        if self._interceptor.phase.function_call is not None:
            self.nodes.note_latest()
        elif (
            torch.is_grad_enabled()
            and operator.name != "detach"
            and any(t.requires_grad for t in tensors_in(args))
        ):
            # After a write to a view, autograd makes one node for its base and then one for the view.
            self.nodes.note_latest(following=2 * bool(operator.writes and internals.is_view(args[0])))

    def force(self, storage: LazyStorage) -> Tensor:
        return self._evaluator.force(storage)

    def read(self, tensor: LazyRows) -> Tensor:
        """A small part is computed alone. So is one number for each row, which later terms compute anew."""
        storage = tensor.lazy_storage
        if storage.is_lazy and _is_read_alone(tensor):
            with self._pool.lock, self._context.counted_ops():
                call = RuledCall.of(_CLONE, (tensor,), {})
                if call is not None and (rows := self._rows_of_pass(call)) is not None:
                    term, inputs = self._term(call, rows)
                    return self._evaluator.compute([(term, 0)], inputs)[0]
        dense = self.force(storage)
        with internals.no_dispatch_modes():
            return Geometry.of(tensor).on(dense.untyped_storage())


def _is_differentiating() -> bool:
    """Whether this is a backward that builds no graph. A checkpoint's second forward is not."""
    return internals.backward_id() >= 0 and not torch.is_grad_enabled() and internals.outside_custom_forward()
