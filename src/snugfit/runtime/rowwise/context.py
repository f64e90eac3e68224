"""What all the deferred logits of one budget share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol

import torch

from snugfit.runtime.capture.dispatch_mode import Interceptor
from snugfit.runtime.capture.saved_tensors import SavedTensorHooks
from snugfit.runtime.errors import users_line
from snugfit.runtime.memory.overwrites import OverwriteGuard
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.pytorch import internals
from snugfit.sizes import format_size

# Tiles take this share of what weights, gradients and state leave. Taller ones than this are no faster.
_TILE_SHARE = 1 / 4
_TALLEST_TILE = 1024


class Readable(Protocol):
    """What tiles are computed from."""

    def check_readable(self) -> None:
        """Raise if its values are no longer those that the user's code read."""


class TileContext:
    def __init__(
        self, pool: Pool, overwrites: OverwriteGuard, handles: SavedTensorHooks, interceptor: Interceptor
    ) -> None:
        self.pool = pool
        self.overwrites = overwrites
        self.handles = handles
        self.interceptor = interceptor
        self.room = 0  # what weights, gradients and state leave of the limit
        self.forced_at: dict[str, None] = {}  # the lines of this block that needed logits whole
        self._hidden_layer_lines: set[str | None] = set()  # those of them that read no logits after all
        self.tiled_below = math.inf  # the limit that would tile what this block only just left whole
        self.reading: list[Readable] = []
        self.projection_count = 0
        self.shared_shapes: set[tuple[int, int]] = set()  # of a teacher's logits, or of those that wait

    def begin_block(self, room: int) -> None:
        self.room, self.forced_at, self.tiled_below, self.shared_shapes = room, {}, math.inf, set()

    def remedies(self) -> list[str]:
        lines = (line for line in self.forced_at if line not in self._hidden_layer_lines)
        found = [f"not using the logits whole, as {line} does" for line in lines]
        if self.tiled_below < math.inf:
            found.append(
                f"a limit under {format_size(int(self.tiled_below))}, at which the logits are tiled: under "
                "this one they seemed to fit, but the loss makes unusually many copies of them"
            )
        return found

    def owns_saved_tensors(self) -> bool:
        """False inside a user's checkpoint, whose second run would not take the same path."""
        return internals.top_pack_hook() in (None, self.handles.pack) and not internals.inside_transform()

    def may_wait(self) -> bool:
        """Whether a result may stay pending: only inside a block is every write to its sources seen."""
        return self.pool.block.is_open and internals.backward_id() < 0 and self.interceptor.is_active()

    def tile_height(self, classes: int, copies: int) -> int:
        height = min(_TALLEST_TILE, int(self.room * _TILE_SHARE) // (4 * classes * copies))
        return height // 16 * 16 if height >= 16 else max(2, height)

    def note_forced(self) -> None:
        # What backward needs whole, an earlier line asked for.
        if (line := users_line()) and not (self.forced_at and internals.backward_id() >= 0):
            self.forced_at[line] = None

    def note_hidden_layer(self) -> None:
        """The running line shows that what looked like a head is a wide layer inside the model."""
        self._hidden_layer_lines.add(users_line())

    @contextmanager
    def reads(self, sources: Sequence[Readable]) -> Iterator[None]:
        with self.pool.lock:
            previous, self.reading = self.reading, [*self.reading, *sources]
            try:
                for source in sources:
                    source.check_readable()
                with internals.no_autocast():
                    yield
            finally:
                self.reading = previous

    @contextmanager
    def internal_ops(self) -> Iterator[None]:
        """For the head's own operators: counted, but with no history and none of the caller's modes."""
        with self.pool.lock, ExitStack() as stack:
            if self.pool.block.is_open and not self.interceptor.is_active():  # an operator is about to write
                stack.enter_context(self.interceptor)
            if torch.is_inference_mode_enabled():  # what is made here may be filled after it
                stack.enter_context(torch.inference_mode(False))
            previous, self.interceptor.phase.is_recording = self.interceptor.phase.is_recording, False
            stack.callback(setattr, self.interceptor.phase, "is_recording", previous)
            with internals.no_torch_function(), internals.no_autocast(), torch.no_grad():
                yield
