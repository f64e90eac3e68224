"""What all the tiles and slices of one budget share."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from snugfit.runtime.capture.dispatch_mode import Interceptor
from snugfit.runtime.capture.saved_tensors import SavedTensorHooks
from snugfit.runtime.memory.overwrites import OverwriteGuard
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.pytorch import internals

# A tile's intermediates take the first share of `TileContext.room`. They take the second if little else is in
# memory, or if they are a head's, whose rows are so wide that few fit.
_TILE_SHARE, _LARGE_SHARE = 1 / 8, 1 / 4
_OFFLOADED_SHARE = 1 / 6  # of the limit, at least, since with offload all else can make way


class TileContext:
    """Sets the sizes of tiles, and runs their operators."""

    def __init__(
        self,
        pool: Pool,
        overwrites: OverwriteGuard,
        handles: SavedTensorHooks,
        interceptor: Interceptor,
        most_logits: int,
    ) -> None:
        self.most_logits = most_logits  # bytes in fp32 that are left whole
        self.pool = pool
        self.overwrites = overwrites
        self.handles = handles
        self.interceptor = interceptor
        self.above_state = 0  # what weights and state leave of the limit
        self.room = 0  # what gradients leave of that
        self.reading: list[object] = []  # the kept inputs of the running pass

    def tile_bytes(self, is_large: bool = False) -> int:
        size = self.room * (_LARGE_SHARE if is_large else _TILE_SHARE)
        size = min(size, self.most_logits)
        return int(size if self.pool.block.staging is None else max(size, self.pool.limit * _OFFLOADED_SHARE))

    def owns_saved_tensors(self) -> bool:
        """False under a transform or other saved-tensor hooks: a checkpoint's rerun could differ."""
        return internals.top_pack_hook() in (None, self.handles.pack) and not internals.inside_transform()

    @contextmanager
    def reads(self, inputs: Sequence[object]) -> Iterator[None]:
        """Keeps the copies of these inputs from being discarded meanwhile."""
        with self.pool.lock:
            previous, self.reading = self.reading, [*self.reading, *inputs]
            try:
                with internals.no_autocast():
                    yield
            finally:
                self.reading = previous

    def counted_ops(self) -> AbstractContextManager[Any]:
        """Sends operators through the dispatch mode, also from inside it, as before a write."""
        is_unseen = self.pool.block.is_open and not self.interceptor.is_active()
        return self.interceptor if is_unseen else nullcontext()

    @contextmanager
    def eager_ops(self) -> Iterator[None]:
        """For calls that are counted and recorded as the user's are, but must give ordinary tensors."""
        postpone, self.interceptor.postpone = self.interceptor.postpone, None
        try:
            with self.counted_ops(), internals.no_torch_function(), internals.no_autocast():
                yield
        finally:
            self.interceptor.postpone = postpone

    @contextmanager
    def internal_ops(self) -> Iterator[None]:
        """For the tiles' operators: counted, but with no tape, autograd, autocast or function mode."""
        with self.pool.lock, ExitStack() as stack:
            stack.enter_context(self.counted_ops())
            if torch.is_inference_mode_enabled():  # these buffers may be filled outside inference mode
                stack.enter_context(torch.inference_mode(False))
            previous, self.interceptor.phase.is_recording = self.interceptor.phase.is_recording, False
            stack.callback(setattr, self.interceptor.phase, "is_recording", previous)
            with internals.no_torch_function(), internals.no_autocast(), torch.no_grad():
                yield


def is_differentiating() -> bool:
    """Whether this is a backward that builds no graph. A checkpoint's second forward is not."""
    return internals.backward_id() >= 0 and not torch.is_grad_enabled() and internals.outside_custom_forward()
