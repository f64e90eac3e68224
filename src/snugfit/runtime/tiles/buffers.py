"""The wide matrices that custom Functions hold whole, such as the tile of a loss that is chunked by hand.

Such a matrix has its memory already. A chain that begins at it spares the copies that the Function's
arithmetic would make, and never repeats the product that filled it.
"""

from torch import Tensor, UntypedStorage

from snugfit.runtime.capture.custom_functions import may_write_unseen
from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.tensors import has_own_dispatch, is_dense
from snugfit.runtime.pytorch.weak import WeakList
from snugfit.runtime.tiles.context import TileContext


class WideBuffers:
    """One budget's buffers, by storage. A tensor counts as one only while a custom Function runs."""

    def __init__(self, context: TileContext) -> None:
        self._interceptor = context.interceptor
        self._storages: WeakList[UntypedStorage] = WeakList()

    def is_in_function(self) -> bool:
        is_forward = self._interceptor.phase.function_call is not None
        return is_forward or may_write_unseen(internals.function_in_backward())

    def add(self, tensor: Tensor) -> None:
        if not self.has(tensor.untyped_storage()):
            self._storages.append(tensor.untyped_storage())

    def has(self, storage: UntypedStorage | None) -> bool:
        return any(each is storage for each in self._storages)

    def __contains__(self, tensor: Tensor) -> bool:
        if next(iter(self._storages), None) is None or has_own_dispatch(type(tensor)) or not is_dense(tensor):
            return False
        return self.has(tensor.untyped_storage()) and self.is_in_function()
