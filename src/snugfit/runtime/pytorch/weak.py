"""A weak collection that runs no Python when an item dies, since such callbacks swallow Ctrl-C."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakList(Generic[T]):
    """A list of weak references. Iteration skips dead items, and `append` removes them from time to time."""

    __slots__ = ("_compact_at", "_refs")

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._refs = [weakref.ref(item) for item in items]
        self._compact_at = 32 + 2 * len(self._refs)

    def append(self, item: T) -> None:
        self._refs.append(weakref.ref(item))
        if len(self._refs) > self._compact_at:
            self._refs = [ref for ref in self._refs if ref() is not None]
            self._compact_at = 32 + 2 * len(self._refs)

    def __iter__(self) -> Iterator[T]:
        for ref in self._refs:
            item = ref()
            if item is not None:
                yield item


def nothing() -> None:
    """Acts as a dead weak reference, in a field that has no target."""
