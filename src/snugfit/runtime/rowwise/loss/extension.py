"""Joins the tiled loss to a block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.nn import Module

from snugfit.runtime.memory.block import Extension
from snugfit.runtime.rowwise.context import TileContext
from snugfit.runtime.rowwise.loss.detect import HeadMode
from snugfit.runtime.rowwise.loss.lazy_matrix import note_saved
from snugfit.runtime.rowwise.loss.pending import PendingResults
from snugfit.runtime.tape.records import Handle


class TiledLoss(Extension):
    """Looks for loss heads during a block, and leaves no result waiting past an update or the block's end."""

    def __init__(
        self,
        context: TileContext,
        models: list[Module],
        resident_bytes: Callable[[], int],
        gradient_bytes: Callable[[], int],
    ) -> None:
        self.context = context
        self._results = PendingResults(context)
        self._models = models
        self._resident_bytes = resident_bytes
        self._gradient_bytes = gradient_bytes

    @contextmanager
    def installed(self) -> Iterator[None]:
        with HeadMode(self._results, self._models, self._resident_bytes(), self._gradient_bytes()):
            yield
            self._results.finish()

    def after_save(self, tensor: Tensor, handle: Handle) -> None:
        note_saved(tensor, handle)

    def before_update(self) -> None:
        self._results.finish()

    def remedies(self, needed: int) -> list[str]:
        return self.context.remedies(needed)
