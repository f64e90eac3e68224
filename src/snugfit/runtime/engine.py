"""Wires the runtime's parts together for one device, and opens and closes their blocks."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch.nn import Module
from torch.optim import Optimizer

from snugfit.runtime import autograd_quirks, devices, distributed, holders, internals
from snugfit.runtime.compiled import Regions
from snugfit.runtime.handles import Handles
from snugfit.runtime.head.context import Head
from snugfit.runtime.head.mode import HeadMode, is_head_shaped
from snugfit.runtime.heap import Heap, glibc
from snugfit.runtime.in_backward import InBackward, Update, is_surely_suitable
from snugfit.runtime.interceptor import Interceptor
from snugfit.runtime.leaves import Leaves
from snugfit.runtime.ledger import SLICED, Kind, Ledger
from snugfit.runtime.loops import Loop
from snugfit.runtime.meter import Meter
from snugfit.runtime.patches import patched
from snugfit.runtime.pool import Pool
from snugfit.runtime.refusal import BudgetError
from snugfit.runtime.replay import Replayer
from snugfit.runtime.report import Report
from snugfit.runtime.sharing import Sharing
from snugfit.runtime.sizing.footprint import Footprints
from snugfit.runtime.step_hooks import listening_to_steps
from snugfit.runtime.tape import Tape
from snugfit.runtime.tensors import dense_gradient_bytes, local_part, size_in_bytes, storages_of
from snugfit.runtime.updates import Updates
from snugfit.sizes import DeviceShare


class Engine:
    def __init__(
        self,
        limit: int | DeviceShare,
        device: torch.device,
        models: list[Module],
        optimizers: list[Optimizer],
        exact: bool,
        update_in_backward: bool = False,
        footprints: Footprints | None = None,
        verify: bool = False,
    ) -> None:
        """Only a trial, which takes no real step, is given `footprints`: it shares them with other trials."""
        is_trial = footprints is not None
        self.device = device
        self._models = models
        self._optimizers = optimizers
        self._ledger = Ledger(device)
        self._pool = Pool(self._ledger, Tape(self._ledger), limit=0)
        self._pool.tape.verifies = verify
        self._leaves = Leaves(self._pool)
        footprints = footprints or Footprints(device)
        meter = Meter(self._pool, footprints)
        self._replayer = Replayer(self._pool, self._leaves, meter)
        self._interceptor = Interceptor(self._pool, self._leaves, footprints, meter)
        self._handles = Handles(self._pool, self._leaves, self._replayer, self._interceptor)
        self.updates = Updates(self._pool, self._interceptor, self._replayer, optimizers, is_trial)
        self._head = None if exact else Head(self._pool, self._leaves, self._handles, self._interceptor)
        if self._head is not None:
            self.updates.before_update = self._head.finish_results
        self._sharing = Sharing(self._pool, self._leaves, self._interceptor)
        self._loop = Loop(self._pool, self._leaves, self._replayer)
        self._regions = Regions(self._pool, self._leaves, self._interceptor)
        self._resizes = distributed.Resizes(self._pool, self._leaves, self._interceptor)
        self._wrappers = distributed.Wrappers(models)
        self._bucket_bytes = 0  # besides the gradients
        self._avoidable_bucket_bytes = 0  # with gradient_as_bucket_view
        self._unseen_bucket_bytes = 0  # on the ledger with no entry
        self.in_backward = None
        if update_in_backward:
            parts = self._pool, self._interceptor, self._handles
            self.in_backward = InBackward(*parts, optimizers, self._update_of_one())
        elif not is_trial:  # an update in backward cannot be refused whole, so its state must be sure of room
            self.updates.spare_unused_parameters()
        self.plans = self._pool.guide.plans
        self.last_report: Report | None = None
        autograd_quirks.calibrate()
        self._count_given_tensors()
        if isinstance(limit, DeviceShare):
            limit = devices.resolve_share(limit, device, self._ledger.total)
        self._pool.limit = limit
        self._pool.heap = self._heap()

    def _update_of_one(self) -> Update:
        return self.updates.step_one

    def _heap(self) -> Heap | None:
        library = glibc() if self.device.type == "cpu" else None
        return None if library is None else Heap(library, self._ledger, self._pool.limit)

    def _count_given_tensors(self) -> None:
        ledger = self._ledger
        ledger.collect()
        names = self._handles.module_names = {}
        for number, model in enumerate(self._models):
            ledger.count(model.buffers(), Kind.WEIGHTS)
            ledger.count_parameters(list(model.parameters()))
            prefix = str(number) if len(self._models) > 1 else ""
            for name, module in model.named_modules(prefix=prefix):
                names.setdefault(id(module), name or "(model)")
        for optimizer in self._optimizers:
            self.updates.count_tensors(optimizer)
        self._count_buckets()

    def _count_buckets(self) -> None:
        self._bucket_bytes = self._avoidable_bucket_bytes = unseen = 0
        for wrapper in self._wrappers.find():
            is_view = wrapper.gradient_as_bucket_view
            if (buckets := distributed.buckets_of(wrapper)) is None:
                size = dense_gradient_bytes(wrapper)
                unseen += size
            else:
                self._ledger.count(buckets, Kind.GRADIENTS)
                size = 0 if is_view else sum(map(size_in_bytes, buckets))
            self._bucket_bytes += size
            self._avoidable_bucket_bytes += 0 if is_view else size
        self._ledger.add(Kind.GRADIENTS, unseen - self._unseen_bucket_bytes)
        self._unseen_bucket_bytes = unseen

    def _gradient_bytes(self) -> int:
        """The most that backward is expected to hold in gradients of parameters."""
        parameters = {parameter for model in self._models for parameter in model.parameters()}
        trained = (p for p in parameters if p.requires_grad and not torch.nn.parameter.is_lazy(p))
        sizes = sorted(size_in_bytes(local_part(parameter)) for parameter in trained)
        return sum(sizes[-2:] if self.in_backward else sizes) + self._bucket_bytes

    def _held_gradient_bytes(self) -> int:
        gradients = (p.grad for model in self._models for p in model.parameters() if p.is_leaf)
        storages = {storage for each in gradients if each is not None for storage in storages_of(each)}
        return sum(map(self._ledger.size_of, storages)) + self._bucket_bytes

    @property
    def resident_bytes(self) -> int:
        """Weights, buffers, and the optimizers' state once it is complete."""
        return self._ledger.by_kind[Kind.WEIGHTS] + self.updates.full_state()

    @contextmanager
    def block(self) -> Iterator[None]:
        pool = self._pool
        started = self._clock()
        pool.stream = devices.current_stream(self.device)
        self._ledger.begin_block()
        pool.tape.cost_before_block = pool.tape.cost
        self._replayer.seconds = 0.0
        pool.dropped_by_module.clear()
        pool.set_aside = 0
        self._regions.largest = 0
        pool.in_block, pool.advice, pool.weight_gradient_bytes = True, self._advice, self._held_gradient_bytes
        has_failed = True
        try:
            self._count_given_tensors()
            pool.set_margin()
            self.updates.reserve()
            self._ledger.note_peak()
            self._leaves.after_block_begins()
            pool.make_room(0, "what is held before the block starts")
            self._loop.begin_block()
            self._interceptor.begin_block(self._loop.before_next_forward)
            with self._installed():
                yield
            has_failed = False
        except BudgetError as error:
            self.updates.note_partial_update(error)  # for a compiled step, whose failure nothing hears of
            raise
        except RuntimeError as error:
            if "saved tensor hooks" in str(error):
                error.add_note(
                    "A snugfit Budget uses those hooks: call torch.func transforms outside its block."
                )
            if "no rule registered for HigherOrderOperator" in str(error):
                error.add_note("A snugfit Budget can count this operator only inside torch.compile.")
            raise
        finally:
            try:
                self._loop.end_step(has_failed)
            finally:
                self._close(started)

    def _clock(self) -> float:
        """Seconds. On an accelerator, the sum of the operators' costs, since timing would wait for it."""
        return time.perf_counter() if self.device.type == "cpu" else self._pool.work

    @contextmanager
    def _installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(devices.without_convolution_trials(self.device))
            stack.enter_context(listening_to_steps(self.updates, self._sharing.before_outside_step))
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(self._handles.pack, self._handles.unpack)
            )
            stack.enter_context(self._sharing.installed(self._handles.before_rebinding))
            stack.enter_context(patched(torch.UntypedStorage, "resize_", self._resizes))
            stack.enter_context(patched(internals.compiled_graph_class(), "__call__", self._regions))
            if self.in_backward is not None:
                stack.enter_context(self.in_backward.installed(self._models))
                self.updates.on_failure = self.in_backward.after_failed_step
                stack.callback(setattr, self.updates, "on_failure", None)
            stack.enter_context(self._interceptor)
            if self._head is not None:
                stack.enter_context(
                    HeadMode(self._head, self._models, self.resident_bytes, self._gradient_bytes())
                )
            yield
            if self._head is not None:
                self._head.finish_results()

    def _close(self, started: float) -> None:
        pool = self._pool
        pool.in_block, pool.advice, pool.weight_gradient_bytes = False, list, int
        self._interceptor.end_block()
        if pool.heap is not None:
            pool.heap.end_block()
        self.updates.end_block()
        if self._head is not None:
            self._head.debts.clear()  # left by a backward that failed, or stopped short of the head
        self._handles.before_block_ends()
        self._leaves.before_block_ends()
        self._leaves.forget_inputs()
        self._ledger.note_peak()
        self.last_report = Report(
            limit=pool.limit,
            peak=self._ledger.peak,
            recompute_share=self._replayer.seconds / (self._clock() - started or 1),
            by_kind={kind.label: self._ledger.by_kind_at_peak[kind] for kind in Kind},
            dropped_by_module=dict(pool.dropped_by_module),
        )._with_details(self._ledger.history, () if self._head is None else tuple(self._head.forced_at))

    def _may_update_in_backward(self) -> bool:
        return not self.in_backward and is_surely_suitable(self._models, self._optimizers)

    def _weight_matrices(self) -> list[torch.Tensor]:
        weights = (p for model in self._models for p in model.parameters())
        return [p for p in weights if not torch.nn.parameter.is_lazy(p) and p.dim() == 2]

    def _holds_key_value_cache(self) -> bool:
        """Goes by what is in memory, since a call's own `use_cache` overrules the model's configuration."""
        has_option = any(hasattr(getattr(model, "config", None), "use_cache") for model in self._models)
        found = holders.holders(self._ledger)
        return has_option and any("cache" in Path(holder.line).name for holder in found if holder.line)

    def _advice(self) -> list[str]:
        held, limit = self._ledger.by_kind, self._pool.limit
        gradients = self._held_gradient_bytes()
        fixed = held[Kind.WEIGHTS] + held[Kind.OPTIMIZER_STATE] + self._pool.reserved
        remedies = self.updates.remedies()
        if max(fixed, self.resident_bytes) + gradients > limit * 3 // 4:
            has_state = held[Kind.OPTIMIZER_STATE] + self.updates.full_state() > limit // 100
            remedies.append("fewer trainable weights" + ", or an optimizer with less state" * has_state)
        if self._avoidable_bucket_bytes > limit // 10:
            remedies.append("gradient_as_bucket_view=True for DistributedDataParallel")
        elif gradients > limit // 10 and fixed < limit and self._may_update_in_backward():
            remedies.append("update_in_backward=True, which keeps few gradients at a time")
        if fixed >= limit or self.updates.updating is not None:
            return remedies
        if self._regions.is_running or self._regions.largest > limit // 10:
            remedies.append(
                "compiling smaller parts: a compiled region is recomputed whole, with no tiled loss"
            )
        if self._head is not None:
            remedies += self._head.remedies()
        elif any(is_head_shaped(max(p.shape), min(p.shape)) for p in self._weight_matrices()):
            remedies.append("dropping exact=True, which lets a loss over many classes be computed in tiles")
        if self._holds_key_value_cache():
            remedies.append("use_cache=False while training: a key-value cache cannot be dropped")
        if (
            sum(holder.size for holder in holders.holders(self._ledger) if holder.reason == SLICED)
            > limit // 10
        ):
            remedies.append(
                "cloning batches outside the block: a slice counts as the whole tensor that it is cut from"
            )
        return [*remedies, "smaller or shorter batches, with gradient accumulation"]
