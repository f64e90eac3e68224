"""The records that the ledger and the tape keep. They refer to each other, so they are in one module."""

import enum
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.checksums import Checksum
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import Geometry
from snugfit.runtime.pytorch.weak import WeakList, nothing
from snugfit.runtime.sizing.footprint import Footprint
from snugfit.runtime.tape.witness import Witness


class Kind(enum.IntEnum):
    WEIGHTS = 0
    GRADIENTS = 1
    OPTIMIZER_STATE = 2
    ACTIVATIONS = 3
    INPUTS = 4
    WORKSPACE = 5

    @property
    def label(self) -> str:
        return self.name.lower()


class Origin(NamedTuple):
    """The tensor that a storage was made for, and where that was."""

    shape: tuple[int, ...] | None
    dtype: torch.dtype | None
    module: str | None
    line: str | None


class Entry(weakref.ref[UntypedStorage]):
    """One live storage. Calling it gives the storage, or None once that is freed."""

    __slots__ = (
        "block",
        "has_aliases",
        "is_parameter",
        "is_shared",
        "key",
        "kind",
        "origin",
        "size",
        "value",
        "why_kept",
    )

    key: int
    size: int  # zero on another device
    kind: Kind
    block: int  # the block that first saw it
    is_parameter: bool
    is_shared: bool  # its bytes were handed to code that may write them unseen
    has_aliases: bool  # when the block began, more than one tensor was on it
    origin: Origin | None  # if it is large, or the user asked
    why_kept: str | None  # why it cannot be dropped, where that is known
    value: "Value | None"  # what the tape knows of its present contents


class Value:
    __slots__ = (
        "__weakref__",
        "checksum",
        "error",
        "leaf_pin",
        "node",
        "saved_value",
        "size",
        "storage",
        "users",
        "witness",
    )

    def __init__(
        self, node: "Node | None", entry: Entry, storage: UntypedStorage, version: int | None = None
    ) -> None:
        self.node = node
        self.size = entry.size
        self.storage: Callable[[], UntypedStorage | None] = weakref.ref(storage)
        self.saved_value: Callable[[], SavedValue | None] = nothing
        self.leaf_pin: Callable[[], LeafPin | None] = nothing
        self.users: WeakList[Node] = WeakList()
        self.witness = Witness(version)  # of the storage that holds it now
        self.checksum: Checksum | None = None  # what a replay must give, where that is checked
        self.error: Callable[[], Exception] | None = None  # for a reader, once it cannot be restored
        entry.value = self


class SavedValue:
    """Autograd's need for the latest contents of a storage, shared by the handles that were given for it."""

    __slots__ = ("__weakref__", "block", "module", "positions", "storage", "value")

    def __init__(self, value: Value, storage: UntypedStorage, block: int, module: str) -> None:
        self.value = value
        self.storage: UntypedStorage | None = storage  # None while dropped
        self.block = block
        self.module = module
        self.positions: list[int] = []  # where on the tape it was saved
        value.saved_value = weakref.ref(self)

    def evict(self) -> bool:
        """Drop the storage. False if something else holds it, in which case it is taken back."""
        self.storage = None
        self.storage = self.value.storage()
        return self.storage is None


class LeafPin:
    """Keeps a leaf alive for the nodes that read it."""

    __slots__ = ("__weakref__", "discardable", "is_considered", "storage", "value", "verified_in")

    def __init__(self, value: Value, storage: UntypedStorage) -> None:
        self.value = value
        self.storage = storage
        self.verified_in = -1  # the call of backward that last compared its checksum
        self.is_considered = False
        self.discardable: Any = None  # a copy of the bytes, which the pool may give up
        value.leaf_pin = weakref.ref(self)


class Operand(NamedTuple):
    """Stands for a tensor in a node's arguments."""

    value: Value
    geometry: Geometry

    def on(self, storages: "dict[Value, UntypedStorage]") -> Tensor:
        return self.geometry.on(storages[self.value])


class SparseOperand(NamedTuple):
    """Stands for a sparse tensor in a node's arguments."""

    parts: list[Operand]
    layout: torch.layout
    size: torch.Size
    is_coalesced: bool

    def on(self, storages: "dict[Value, UntypedStorage]") -> Tensor:
        parts: list[Any] = [part.on(storages) for part in self.parts]
        options: dict[str, Any] = {"size": self.size, "check_invariants": False}
        if self.layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(*parts, is_coalesced=self.is_coalesced, **options)
        return torch.sparse_compressed_tensor(*parts, layout=self.layout, **options)


@dataclass(slots=True, weakref_slot=True, eq=False)
class Node:
    operator: Operator
    args: Args
    kwargs: Kwargs
    inputs: list[Value]
    overwritten: list[Value]
    # A value for each returned tensor, then one for each overwritten input.
    results: list[Callable[[], Value | None]]
    leaf_pins: list[LeafPin]
    footprint: Footprint
    position: int
    switches: list[Any]
    random_state: torch.Generator | None
    cost_so_far: float = 0.0  # of the tape up to and including this node

    def live_results(self) -> Iterator[Value]:
        for result in self.results:
            value = result()
            if value is not None and value.node is self:
                yield value


class Handle:
    __slots__ = (
        "__weakref__",
        "cost_so_far",
        "geometry",
        "input",
        "position",
        "saved_value",
        "tensor",
        "version",
        "watcher",
    )

    def __init__(self, tensor: Tensor, position: int, cost_so_far: float) -> None:
        self.tensor: Tensor | None = tensor  # None once a claim stands in for it
        self.saved_value: SavedValue | None = None
        self.input: Callable[[], Tensor | None] = nothing  # the saved object, if autograd would have kept it
        self.geometry: Geometry | None = None
        self.position = position
        self.cost_so_far = cost_so_far
        # Hooks switch off autograd's own check for in-place changes, so the handle repeats it.
        self.watcher = tensor
        self.version = internals.version(tensor)
