"""Joins tiled chains to a block.

A chain begins with a product that widens its rows, or with a mask. It goes on through any row-wise operators,
and ends in a product, an attention kernel or a reduction that narrows it again. All that lies between is
lazy, beneath autograd, so gradients come from PyTorch's own formulas, and the user's hooks and Functions.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from snugfit.runtime.capture.composite import Composites
from snugfit.runtime.memory.block import Extension
from snugfit.runtime.rowwise.chains.build import ChainBuilder
from snugfit.runtime.rowwise.chains.detect import Detector
from snugfit.runtime.rowwise.chains.evaluate import Evaluator
from snugfit.runtime.rowwise.chains.lazy_rows import LazyRows
from snugfit.runtime.rowwise.context import TileContext
from snugfit.runtime.tape.records import Handle


class TiledChains(Extension):
    """Is offered a block's large calls. It is installed after the tiled loss, which sets the room."""

    def __init__(self, context: TileContext, composites: Composites) -> None:
        self._context = context
        self._detector = Detector(context)
        self._evaluator = Evaluator(context, composites)
        self._builder = ChainBuilder(context, self._detector, self._evaluator)

    @contextmanager
    def installed(self) -> Iterator[None]:
        interceptor, builder = self._context.interceptor, self._builder
        self._evaluator.forced_at = {}
        self._forget_finished_chains()
        try:
            interceptor.offer_calls_to(builder.begin, self._detector.smallest_result(), builder.may_begin)
            self._context.chains = builder
            yield
        finally:
            self._context.chains = None
            interceptor.offer_calls_to(None)
            builder.nodes.undo_all()

    def _forget_finished_chains(self) -> None:
        if not self._builder.inputs:
            self._builder.inputs.forget()
            self._builder.nodes.forget()

    def before_forward(self) -> None:
        self._forget_finished_chains()

    def after_save(self, tensor: Tensor, handle: Handle) -> None:
        if type(tensor) is LazyRows:
            self._evaluator.note_saved(tensor, handle)

    def remedies(self, needed: int) -> list[str]:
        return [f"not using a wide intermediate whole, as {line} does" for line in self._evaluator.forced_at]
