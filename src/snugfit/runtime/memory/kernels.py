"""Runs every kernel, first runs and replays alike: makes room, calls, retries, and measures where it can.

On a device whose allocator has counters, a prediction is never a reason to refuse. If a predicted workspace
does not fit, all that can be dropped is dropped and the call runs. The counters then correct the prediction,
and if they show that the limit was passed, that is a `BudgetError`. Reading them waits for no kernel and
resets nothing of the user's.
"""

import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from snugfit.runtime.memory import oom
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.pytorch import devices
from snugfit.runtime.pytorch.devices import Counters
from snugfit.runtime.pytorch.operators import Operator
from snugfit.runtime.pytorch.tensors import unobserved
from snugfit.runtime.sizing.footprint import Footprint
from snugfit.runtime.tape.records import Kind, Node, Value
from snugfit.sizes import format_size


class Start(NamedTuple):
    """The state just before a call that is to be measured."""

    counters: Counters
    held: int  # by the ledger


def _kept_by_a_product(device: torch.device) -> int:
    """The bytes that stay allocated after a tiny matrix product, which are cuBLAS's workspace."""
    before = devices.allocator_counters(device)
    with unobserved():
        matrix = torch.zeros(8, 8, device=device)
        torch.addmm(matrix[0], torch.mm(matrix, matrix), matrix)  # a bias takes it through cuBLASLt
        del matrix
    after = devices.allocator_counters(device)
    return max(0, after.now - before.now) if before and after else 0


class KernelRunner:
    """Makes room for kernels and runs them. It corrects footprints, and counts cuBLAS's workspace."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._ledger = pool.ledger
        self._footprints = pool.backend.footprints
        self._has_counters = devices.allocator_counters(pool.ledger.device) is not None
        self._blas_users: set[tuple[int, object]] = set()  # threads, each with a stream

    def make_room(self, operator: Operator, footprint: Footprint) -> int:
        """Make room for a call's first run, and return how many bytes that is.

        That may be less than the footprint, if the footprint is in doubt and the device can measure the call.
        """
        pool, size = self._pool, footprint.outputs + footprint.workspace
        if not self._has_counters:
            pool.make_room(size, operator.name)
            return size
        if operator.uses_blas:
            self._count_blas_workspace(())
        if not footprint.is_in_doubt:
            pool.make_room(size, operator.name)
        elif not pool.try_to_make_room(size):
            pool.make_room(footprint.sure_outputs, operator.name)
            return min(size, max(0, pool.free_bytes))
        return size

    def make_room_to_replay(self, node: Node, copied: int, needed_soon: Collection[Value]) -> None:
        """Make room for the node's whole footprint, and for `copied` bytes of copies of its inputs."""
        if self._has_counters and node.operator.uses_blas:
            self._count_blas_workspace(needed_soon)
        footprint = node.footprint
        self._pool.make_room(footprint.total + copied, f"replaying {node.operator.name}", needed_soon)
        self._ledger.note_peak(Kind.ACTIVATIONS, footprint.outputs + copied, footprint.workspace)

    def run_kernel(
        self,
        call: Callable[[], Any],
        footprint: Footprint,
        may_retry: bool,
        needed_soon: Collection[Value] = (),
    ) -> tuple[Any, Start | None]:
        """Make the call, and again with more dropped if the device runs out. The `Start` is for `learn`."""
        self._pool.work += footprint.cost
        while True:
            start = self._start(footprint) if self._has_counters else None
            try:
                return call(), start
            except RuntimeError as error:
                if not (may_retry and oom.free_for_retry(self._pool, error, footprint.total, needed_soon)):
                    raise

    def count_first_blas_workspaces(self) -> None:
        """Count those of this thread and of autograd's before a first block, so every step starts alike."""
        if not self._has_counters or self._blas_users:
            return
        counted = self._ledger.by_kind[Kind.WORKSPACE]
        with unobserved(), torch.inference_mode(False), torch.enable_grad():
            self._count_blas_workspace(())
            probe = torch.zeros((), device=self._ledger.device, requires_grad=True)
            result = probe.clone()
            result.grad_fn.register_prehook(lambda _: self._count_blas_workspace(()))  # type: ignore[union-attr]
            torch.autograd.grad(result, probe)
        self._pool.first_blas_bytes = self._ledger.by_kind[Kind.WORKSPACE] - counted

    def _count_blas_workspace(self, needed_soon: Collection[Value]) -> None:
        """cuBLAS takes its workspace for good, at the first product of each thread on each stream.

        A tiny product brings that about and shows its size, which is zero if it was there before the block.
        An estimate counts the whole bound, as a new process would need.
        """
        pool, device = self._pool, self._ledger.device
        if (user := (threading.get_ident(), devices.current_stream(device))) in self._blas_users:
            return
        size = devices.most_blas_workspace(device)
        if size <= pool.limit or pool.block.offloader is None:  # or offload would move everything in vain
            pool.try_to_make_room(size, needed_soon)
        if self._footprints.are_of_real_calls:
            size = min(size, _kept_by_a_product(device))
        self._blas_users.add(user)
        self._ledger.add(Kind.WORKSPACE, size)
        self._ledger.note_peak()
        pool.make_room(0, "the workspace of cuBLAS", needed_soon)

    def _start(self, footprint: Footprint) -> Start | None:
        if not (footprint.is_in_doubt and self._footprints.are_of_real_calls):
            return None
        counters = devices.allocator_counters(self._ledger.device)
        return None if counters is None else Start(counters, self._ledger.total)

    def learn(self, operator: Operator, footprint: Footprint, made: int, start: Start | None) -> None:
        """Correct a prediction from a real run, whose results came to `made` bytes."""
        footprint.outputs = max(footprint.outputs, made)
        if start is None or (after := devices.allocator_counters(self._ledger.device)) is None:
            footprint.is_measured = True
            return
        before = start.counters
        # The call's peak has two bounds: the device's peak over the start, which is exact if this call set
        # that peak, and all that the call allocated.
        taken = after.peak - before.now
        if after.ever:
            taken = min(taken, after.ever - before.ever)
        elif after.peak == before.peak and taken > footprint.total:
            footprint.is_measured = True  # an earlier peak hides this call's, so the prediction stands
            return
        # Memory that outlives the call is no workspace: it is results, or a library's or another thread's.
        workspace = max(0, taken - max(0, after.now - before.now))
        self._footprints.correct(footprint, made, workspace)
        self._ledger.note_peak(workspace=workspace)
        # Take the lower of two overestimates: the ledger rounds each tensor up, and the counters include
        # tensors that the limit does not cover.
        reached = min(start.held + made, after.now) + workspace
        if reached > self._pool.limit:
            problem = (
                f"The limit of {format_size(self._pool.limit)} was passed: {operator.name} took "
                f"{format_size(workspace)} of workspace, which could not be foreseen, and memory reached "
                f"{format_size(reached)}. The Budget now knows this, and makes room for it where it can."
            )
            raise self._pool.explained(problem, self._pool.limit + 1)
