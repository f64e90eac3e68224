"""What all the lazy tensors of one budget share."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from snugfit.runtime.capture.dispatch_mode import Interceptor
from snugfit.runtime.capture.saved_tensors import SavedTensorHooks
from snugfit.runtime.errors import users_line
from snugfit.runtime.memory.overwrites import OverwriteGuard
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.pytorch import internals
from snugfit.runtime.tape.records import Kind
from snugfit.sizes import format_size

# Tiles take this share of `TileContext.room`. Tiles with more rows than the maximum are no faster.
_TILE_SHARE = 1 / 4
_MAX_TILE_HEIGHT = 1024


class _NearMiss(NamedTuple):
    """Logits that a block only just left whole."""

    size: int
    tiled_below: int


class Readable(Protocol):
    """A source that tiles are computed from."""

    def check_readable(self) -> None:
        """Raise if its values are no longer those that the user's code read."""


class Chains(Protocol):
    """What the tiled loss asks of tiled chains."""

    def may_postpone(self) -> bool: ...

    def lazy_product(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        """Begins a chain, whatever the sizes."""

    def note_nodes_from(self, first: int) -> None:
        """Autograd's nodes from this number through the running operator's may be given lazy gradients."""


class TileContext:
    """Sets the heights of tiles, runs their operators, and notes which lines needed the whole logits."""

    def __init__(
        self, pool: Pool, overwrites: OverwriteGuard, handles: SavedTensorHooks, interceptor: Interceptor
    ) -> None:
        self.pool = pool
        self.overwrites = overwrites
        self.handles = handles
        self.interceptor = interceptor
        self.room = 0  # what weights, gradients and state leave of the limit
        self.forced_at: dict[str, None] = {}  # the lines of this block that needed logits whole
        self._hidden_layer_lines: set[str | None] = set()  # lines that read a hidden layer, not logits
        self._near_miss: _NearMiss | None = None
        self.reading: list[Readable] = []
        self.projection_count = 0
        self.shared_shapes: set[tuple[int, int]] = set()  # (rows, classes) whose losses wait, to share tiles
        self.whole_head: tuple[int, int] | None = None  # (rows, classes) of the latest head to be left whole
        self.chains: Chains | None = None  # set during a block

    def begin_block(self, room: int) -> None:
        self.room, self.forced_at, self._near_miss, self.shared_shapes = room, {}, None, set()
        self.whole_head = None

    def note_left_whole(self, size: int, tiled_below: float) -> None:
        """Logits of `size` bytes only just seemed to fit: a limit under `tiled_below` would tile them."""
        if self._near_miss is None or tiled_below < self._near_miss.tiled_below:
            self._near_miss = _NearMiss(size, int(tiled_below))

    def remedies(self, needed: int) -> list[str]:
        lines = (line for line in self.forced_at if line not in self._hidden_layer_lines)
        found = [f"not using the logits whole, as {line} does" for line in lines]
        if (miss := self._near_miss) is not None and self._would_fit_tiled(miss, needed):
            found.append(
                f"a limit under {format_size(miss.tiled_below)}, at which the logits are tiled: under this "
                "one they seemed to fit, but the loss makes unusually many copies of them"
            )
        return found

    def _would_fit_tiled(self, miss: _NearMiss, needed: int) -> bool:
        """Whether the step is short of room for copies of the logits, and the rest leaves room for tiles."""
        pool = self.pool
        made = (Kind.ACTIVATIONS, Kind.GRADIENTS)
        sizes = [entry.size for entry in list(pool.ledger.entries.values()) if entry.kind in made]
        sizes.append(pool.refused_bytes(needed))
        copies = sum(size for size in sizes if miss.size / 2 <= size <= 3 * miss.size)
        return needed - copies + self.room * _TILE_SHARE <= miss.tiled_below

    def owns_saved_tensors(self) -> bool:
        """False under a transform or other saved-tensor hooks: a checkpoint's rerun could differ."""
        return internals.top_pack_hook() in (None, self.handles.pack) and not internals.inside_transform()

    def may_wait(self) -> bool:
        """Whether a result may stay lazy: only in a block's forward, where writes to its sources are seen."""
        return self.pool.block.is_open and internals.backward_id() < 0 and self.interceptor.is_active()

    def tile_height(self, classes: int, copies: int) -> int:
        """The rows of a tile, such that `copies` of it in float32 fit in the tiles' share of the room."""
        height = min(_MAX_TILE_HEIGHT, int(self.room * _TILE_SHARE) // (4 * classes * copies))
        return height // 16 * 16 if height >= 16 else max(2, height)

    def note_forced(self) -> None:
        """Notes that the user's running line needs the whole logits."""
        # In backward, an earlier line that forced the logits is the cause, so no line is added.
        if (line := users_line()) and not (self.forced_at and internals.backward_id() >= 0):
            self.forced_at[line] = None

    def note_hidden_layer(self) -> None:
        """Notes that the running line treats the supposed logits as a wide layer inside the model."""
        self._hidden_layer_lines.add(users_line())

    @contextmanager
    def reads(self, sources: Sequence[Readable]) -> Iterator[None]:
        """Checks that the sources are readable, and keeps their copies from being discarded meanwhile."""
        with self.pool.lock:
            previous, self.reading = self.reading, [*self.reading, *sources]
            try:
                for source in sources:
                    source.check_readable()
                with internals.no_autocast():
                    yield
            finally:
                self.reading = previous

    def counted_ops(self) -> AbstractContextManager[Any]:
        """Sends operators through the dispatch mode, also from inside it, as before a write."""
        is_unseen = self.pool.block.is_open and not self.interceptor.is_active()
        return self.interceptor if is_unseen else nullcontext()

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
