"""The interfaces through which the pool and the replayer call the folders that import this one."""

import enum
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, UntypedStorage

from snugfit.runtime.pytorch.operators import Operator
from snugfit.runtime.pytorch.tensors import Geometry
from snugfit.runtime.sizing.footprint import Footprint
from snugfit.runtime.tape.records import Entry, Node, Request, SavedValue, Value


class EvictionPolicy(Protocol):
    """Decides the order of evictions. A bad order costs time, and never changes a result."""

    def choose(self, needed_soon: Container[Value]) -> SavedValue | None:
        """The next to drop, or None if nothing outside `needed_soon` would free memory."""

    def release_holds(self) -> None:
        """Let go of whatever the policy itself keeps in memory."""


class Offloader(Protocol):
    """Frees memory by sending storages to slower memory, until `size` bytes are free or none can go."""

    def free_idle(self, size: int) -> None:
        """Send only what should go before any saved value is dropped."""

    def move_if_cheaper(self, value: Value) -> bool:
        """Send a saved value away, if that costs less time than dropping it."""

    def free_any(self, size: int) -> None: ...


class Staging(Protocol):
    """Brings storages back from slower memory for a kernel that the dispatch mode does not see."""

    def staged(
        self,
        items: Iterable[Tensor | UntypedStorage],
        purpose: str,
        written: Iterable[Tensor | UntypedStorage] = (),
        results: int = 0,
        needed_soon: Collection[Value] = (),
    ) -> AbstractContextManager[None]:
        """A context in which they are in fast memory, with room for `results` bytes more if possible."""

    def is_needless(self, operator: Operator, inputs: list[Tensor], size: int) -> bool:
        """Whether a call that allocates `size` bytes can run as it would without offload."""

    def note_results(self, results: Iterable[Tensor]) -> None: ...

    def in_parts(self, tensors: list[Tensor]) -> AbstractContextManager[None]:
        """A context for calls on slices of these tensors, in which no storage is fetched for one slice."""

    def compacted(self, tensor: Tensor) -> Tensor:
        """A copy of a slice that a kernel should not read where it lies, or else the slice itself."""

    def new_if_large(self, layout: Geometry, is_zeroed: bool) -> Tensor | None:
        """A tensor in slower memory, unless it is small enough to stay in fast memory while it is filled."""

    def copy_away(self, storage: UntypedStorage) -> UntypedStorage:
        """A copy that is made in slower memory, and so needs no room."""

    def lend(self, items: Iterable[Tensor | UntypedStorage]) -> None:
        """Stage what the running custom Function was given, and keep its address until the call returns."""

    def loan(self, entry: Entry) -> None:
        """A library is about to get the storage's address, and will not use it after the next step begins."""

    def take_loaded(self, storage: UntypedStorage) -> None:
        """Count a storage that has come from a file, and that may move."""

    def give_back(self, entry: Entry) -> None:
        """Bring a storage out of its home for good, with no room made for it."""

    def expect_unseen_writes(self, are_expected: bool) -> None:
        """Say whether any storage may be written unseen from now on, as by an optimizer's C++ kernels."""

    def before_pointer(self, entry: Entry, is_exported: bool) -> None:
        """Python is about to get the storage's address, or with `is_exported`, an array on its memory."""


class Slicer(Protocol):
    """Runs a call a slice at a time."""

    @property
    def smallest_workspace(self) -> float: ...

    def __call__(self, request: Request, footprint: Footprint) -> Any:
        """The call's result, or NotImplemented if slices do not help."""


class Observer(Protocol):
    """Is told what the pool and the replayer do."""

    @property
    def on_request(self) -> Callable[[int], None] | None:
        """If set, it is called with the bytes of each request for which room was made."""

    def on_replay(self, node: Node) -> None:
        """The node is about to run again."""

    def on_restored(self, node: Node, result: int, entry: Entry) -> None:
        """A replay has brought back the node's result with this index."""


class DiscardCost(enum.Enum):
    """What discarding something costs, cheapest first."""

    TIME = enum.auto()  # it can be computed again
    LATE_READ = enum.auto()  # reading old logits becomes an error
    LATE_BACKWARD = enum.auto()  # backward through an old graph becomes an error


class Discardable(Protocol):
    """Memory that is kept as a precaution, and discarded only when the alternative is a refusal."""

    def discard(self, needed_soon: Collection[Value]) -> None: ...
