"""The one answer to "does this storage still hold the bytes that were recorded?".

Writes by operators on a block's own threads need no witness: the dispatch mode sees them before they happen.
A `Witness` notices the others afterwards, from the cheapest evidence that can show each:

    writer                                      evidence
    an operator on another thread               the tensor's version counter
    anything that fills `torch.empty`           bytes that no operator has written
    a pointer, NumPy, DLPack, a custom kernel   a checksum, taken when the bytes are handed out
    an alias made before the block              a checksum, taken at the first read
"""

import weakref
from collections.abc import Callable

from torch import Tensor, UntypedStorage

from snugfit.runtime.pytorch import checksums, internals
from snugfit.runtime.pytorch.checksums import Checksum, Comparison
from snugfit.runtime.pytorch.tensors import version_counter_of
from snugfit.runtime.pytorch.weak import nothing


class Witness:
    """Evidence about one version of one storage. A full checksum overrules the version counters."""

    __slots__ = ("_alias", "_alias_version", "_reader", "_samples", "checksum", "unwritten", "version")

    def __init__(self, version: int | None = None) -> None:
        self.version = version  # the highest that the reading tensor's counter may show
        self.unwritten = 0  # bytes that are still as `torch.empty` left them
        self.checksum: Checksum | None = None
        self._samples: Checksum | None = None
        self._reader: Callable[[], Tensor | None] = nothing
        self._alias: Tensor | None = None
        self._alias_version = 0

    @property
    def is_following(self) -> bool:
        return self._reader() is not None

    def follow(self, tensor: Tensor, version: int | None) -> None:
        """Watch the version counter of a tensor that reads the bytes, without keeping the bytes alive."""
        base = internals.base_of(tensor)
        # A parameter is held strongly, because `torch.utils.swap_tensors` refuses one with a weak reference.
        self._reader = weakref.ref(base) if type(base) is Tensor or not base.is_leaf else lambda: base
        self.version = internals.version(base) if version is None else version

    def admits(self, tensor: Tensor) -> bool:
        """A quick test that a recorded result is intact, for a call that is about to read it as `tensor`."""
        if self.checksum is not None or self._alias is not None or self.unwritten > 0 or self.version is None:
            return False
        if (reader := self._reader()) is None:
            reader = internals.base_of(tensor)
            self._reader = weakref.ref(reader)
        return internals.version(reader) <= self.version

    def follow_alias(self, tensor: Tensor) -> None:
        """Watch the tensor's version counter even once the tensor is gone, since `detach` shares it."""
        if self._alias is None:
            self._alias, self._alias_version = version_counter_of(tensor), internals.version(tensor)

    def stop_following(self) -> None:
        """Stop watching version counters, as is needed when a tensor is given another storage."""
        self._reader, self._alias, self.version = nothing, None, None

    def take_checksum(self, storage: UntypedStorage) -> None:
        if self.checksum is None:
            self.checksum = checksums.of_all(storage)

    def take_samples(self, storage: UntypedStorage) -> None:
        """Checksum a sample of the bytes. That takes constant time, and may miss a small change."""
        if self.checksum is None and self._samples is None:
            self._samples = checksums.of_samples(storage)

    def is_intact(
        self, storage: UntypedStorage, reads_bytes: bool = True, compare: Comparison = checksums.are_equal
    ) -> bool:
        """Whether the bytes are unchanged. Without `reads_bytes`, they are read only if a counter moved."""
        if self.unwritten > 0:
            return False
        reader, alias = self._reader(), self._alias
        has_moved = (reader is not None and internals.version(reader) > (self.version or 0)) or (
            alias is not None and internals.version(alias) > self._alias_version
        )
        if self.checksum is None:
            if has_moved or not reads_bytes or self._samples is None:
                return not has_moved
            return checksums.are_equal(self._samples, checksums.of_samples(storage))
        if not (reads_bytes or has_moved):
            return True
        # A counter that has moved makes a change likely, so that comparison is made at once.
        if not (checksums.are_equal if has_moved else compare)(self.checksum, checksums.of_all(storage)):
            return False
        if reader is not None:
            self.version = internals.version(reader)
        if alias is not None:
            self._alias_version = internals.version(alias)
        return True
