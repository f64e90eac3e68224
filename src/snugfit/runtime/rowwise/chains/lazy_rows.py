"""The lazy tensor for wide activations, scores, masks and their gradients."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import Geometry, tensors_in
from snugfit.runtime.pytorch.weak import WeakList
from snugfit.runtime.rowwise.chains.inputs import KeptInput
from snugfit.runtime.rowwise.chains.rules import BUFFERS, CONSTANTS_LIKE
from snugfit.runtime.rowwise.chains.terms import Slot, Term
from snugfit.runtime.rowwise.lazy_tensor import LazyTensor
from snugfit.runtime.tape.records import Handle

_WHOLE_MASK_SHARE = 1 / 2  # of the room, which leaves the other half to the rest of a layer
_MASK_ALIGNMENT = 16  # a fused kernel copies a mask whose rows are not a multiple of this


class Owner(Protocol):
    """What builds and evaluates one budget's lazy tensors."""

    def apply(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """The result of a call with lazy arguments, or None if they must be evaluated for it."""

    def note_result(self, operator: Operator, args: Args, result: Any) -> None:
        """A call has given a lazy result."""

    def read(self, tensor: "LazyRows") -> Tensor: ...

    def force(self, storage: "LazyStorage") -> Tensor: ...


class LazyStorage:
    """What a `LazyRows` and its views share: one output of a term until it is evaluated, then `dense`."""

    def __init__(
        self, owner: Owner, term: Term, index: int, inputs: dict[Slot, KeptInput], device: torch.device
    ) -> None:
        self.owner, self.device = owner, device
        self.replace(term, inputs, index)
        self.dense: Tensor | None = None
        self.is_waiting = False  # a total over rows, which shares a pass with the others that wait
        self.handles: WeakList[Handle] = WeakList()  # of its tensors that autograd has saved

    def replace(self, term: Term, inputs: dict[Slot, KeptInput], index: int = 0) -> None:
        """Sets the contents, for a new storage or after an in-place operator."""
        self.term, self.index, self.inputs = term, index, inputs
        output = term.outputs[index]
        assert output is not None
        self.numel, self.width = output.numel, output.width

    @property
    def is_lazy(self) -> bool:
        """Whether a term may read it a tile at a time."""
        return self.dense is None and not self.is_waiting


class LazyRows(LazyTensor):
    """A view of a `LazyStorage`."""

    lazy_storage: LazyStorage
    _postponed_factories = CONSTANTS_LIKE | BUFFERS

    @classmethod
    def on(cls, storage: LazyStorage, like: Tensor) -> Self:
        tensor: Self = internals.make_wrapper(cls, like, storage.device)
        tensor.lazy_storage = storage
        internals.forbid_pointers(tensor)
        return tensor

    @classmethod
    def _postpone(cls, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        if operator.is_view:
            views = args[0]._view(operator, args, kwargs, args[0].lazy_storage.numel)
            args[0].lazy_storage.owner.note_result(operator, args, views)
            return views
        first = next(each for each in tensors_in((args, kwargs)) if isinstance(each, cls))
        return first.lazy_storage.owner.apply(operator, args, kwargs)

    def _alias(self, like: Tensor, operator: Operator) -> Self:
        return self.on(self.lazy_storage, like)

    def _read(self) -> Tensor:
        return self.lazy_storage.owner.read(self)

    def _force(self) -> Tensor:
        dense = self.lazy_storage.owner.force(self.lazy_storage)
        with internals.no_dispatch_modes():
            return Geometry.of(self).on(dense.untyped_storage())


def around_attention(
    room: int,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *_: Any,
    **__: Any,
) -> AbstractContextManager[Any]:
    """Has an accelerator use plain products for a lazy mask that is too large to evaluate.

    Its fused kernels have no rule, so they need the mask whole, in the queries' type.
    """
    if query.is_cpu or dropout_p or not (isinstance(attn_mask, LazyRows) and attn_mask.lazy_storage.is_lazy):
        return nullcontext()
    is_padded = attn_mask.shape[-1] % _MASK_ALIGNMENT != 0
    whole = attn_mask.numel() * query.itemsize * (2 if is_padded else 1)
    fits = whole <= room * _WHOLE_MASK_SHARE and not attn_mask.requires_grad
    return nullcontext() if fits else sdpa_kernel(SDPBackend.MATH)
