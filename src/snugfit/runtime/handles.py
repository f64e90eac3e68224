"""The saved-tensor hooks: autograd keeps a handle, and the pool may drop what is behind it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from snugfit.runtime import internals
from snugfit.runtime.interceptor import Interceptor
from snugfit.runtime.pool import Pool
from snugfit.runtime.replay import Replayer
from snugfit.runtime.tape import Claim
from snugfit.runtime.tensors import PLAIN_TYPES, Geometry, is_dense


class Handle:
    __slots__ = (
        "__weakref__",
        "claim",
        "cost_so_far",
        "geometry",
        "position",
        "tensor",
        "version",
        "watcher",
    )

    def __init__(self, tensor: Tensor, position: int, cost_so_far: float) -> None:
        self.tensor: Tensor | None = tensor  # None once a claim stands in for it
        self.claim: Claim | None = None
        self.geometry: Geometry | None = None
        self.position = position
        self.cost_so_far = cost_so_far
        # Hooks switch off autograd's own check for in-place changes, so the handle repeats it.
        self.watcher = tensor
        self.version = internals.version(tensor)


class Handles:
    def __init__(self, pool: Pool, replayer: Replayer, interceptor: Interceptor) -> None:
        self._pool = pool
        self._tape = pool.tape
        self._replayer = replayer
        self._interceptor = interceptor
        self.module_names: dict[int, str] = {}
        self.on_subclass: Callable[[Tensor, Handle], None] = lambda tensor, handle: None
        self.on_weight: Callable[[UntypedStorage, Handle], None] | None = None

    @internals.hidden_from_compiler
    def pack(self, tensor: Tensor) -> Handle:
        pool = self._pool
        with pool.lock, internals.no_torch_function():
            place = self._tape.length, self._tape.cost
            pool.policy.move_to(*place)
            # An output kept with its grad_fn would form a cycle. Anything else is kept as the same object,
            # as autograd does, so that assigning to its `.data` has the same effect.
            grad_fn = tensor.grad_fn
            if type(tensor) not in PLAIN_TYPES or not is_dense(tensor):
                handle = Handle(tensor if grad_fn is None else tensor.detach(), *place)
                self.on_subclass(tensor, handle)
                return handle
            self._interceptor.notice_saved(tensor)
            handle = Handle(tensor, *place)
            with internals.no_dispatch_modes():
                self.hand_to_pool(handle, tensor)
                if handle.claim is None and grad_fn is not None:
                    handle.tensor = handle.watcher = tensor.detach()
            return handle

    def hand_to_pool(self, handle: Handle, tensor: Tensor) -> None:
        """Swap the handle's tensor for a claim, if it can be replayed."""
        storage = tensor.untyped_storage()
        entry = self._pool.ledger.find(storage)
        if entry is None or entry.value is None or entry.value.node is None:
            if self.on_weight is not None and entry is not None and entry.is_parameter:
                self.on_weight(storage, handle)
            return
        claim = entry.value.claim()
        if claim is None:
            module = self.module_names.get(id(internals.running_module()), "(outside the model)")
            claim = Claim(entry.value, storage, self._pool.ledger.block, module)
            self._tape.claims.append(claim)
            self._pool.policy.note_resident(claim)
        claim.positions.append(handle.position)
        handle.claim, handle.geometry, handle.tensor = claim, Geometry.of(tensor), None
        if type(handle.watcher) in PLAIN_TYPES:
            # This shares the version counter and holds no memory.
            handle.watcher = tensor.detach()
            handle.watcher.data = _empty_on(tensor.device)

    @internals.hidden_from_compiler
    def unpack(self, handle: Handle) -> Tensor:
        pool = self._pool
        with pool.lock, internals.no_torch_function():
            if (present := internals.version(handle.watcher)) != handle.version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace "
                    f"operation: it is at version {present}; expected version {handle.version} instead. "
                    "torch.autograd.set_detect_anomaly(True) finds the operation that saved it."
                )
            pool.policy.move_to(handle.position, handle.cost_so_far)
            if handle.tensor is not None:
                return handle.tensor
            claim, geometry, restore = handle.claim, handle.geometry, self._replayer.restore
            assert claim is not None and geometry is not None
            if pool.in_block:
                storage = pool.guide.read(claim, handle.position, restore, pool.reserved + pool.set_aside)
            else:
                storage = claim.storage if claim.storage is not None else restore([claim.value])[0]
                self._tape.distrust(claim.value)  # nothing sees what the caller does to it
            with internals.no_dispatch_modes():
                return geometry.on(storage)


@functools.cache
def _empty_on(device: torch.device) -> Tensor:
    return torch.empty(0, device=device)
