"""Steps in front of the few PyTorch functions that no mode or hook hears of, only for as long as needed."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from snugfit.runtime import internals

# It is given the function that it stands in for, then the call's arguments.
Handler = Callable[..., Any]

_lock = threading.RLock()
_patches: dict[tuple[Any, str], "_Patch"] = {}


class _Patch:
    """Replaces one attribute. A property has two lists of handlers, for reading and for assigning."""

    def __init__(self, owner: Any, name: str) -> None:
        self.uses: list[tuple[Handler, ...]] = []
        original: Any = inspect.getattr_static(owner, name)
        self.undo = (
            functools.partial(setattr, owner, name, original)
            if name in vars(owner)
            else functools.partial(delattr, owner, name)
        )
        replacement: Any
        if hasattr(original, "__set__"):
            replacement = property(
                self._through_handlers(original.__get__, 0), self._through_handlers(original.__set__, 1)
            )
        else:
            replacement = self._through_handlers(getattr(owner, name), 0)
        setattr(owner, name, replacement)

    def _through_handlers(self, original: Callable[..., Any], place: int) -> Callable[..., Any]:
        @functools.wraps(original, assigned=("__name__", "__qualname__", "__doc__"), updated=())
        @internals.hidden_from_compiler
        def replacement(*args: Any, **kwargs: Any) -> Any:
            call = original
            for handlers in self.uses:
                call = functools.partial(handlers[place], call)
            return call(*args, **kwargs)

        return replacement


@contextmanager
def patched(owner: Any, name: str, *handlers: Handler) -> Iterator[None]:
    """Takes one handler for a function, or two for a property. Each hears the calls of every thread.

    Uses may overlap and end in any order.
    """
    with _lock:
        patch = _patches[owner, name] = _patches.get((owner, name)) or _Patch(owner, name)
        patch.uses = [*patch.uses, handlers]
    try:
        yield
    finally:
        with _lock:
            patch.uses = [other for other in patch.uses if other is not handlers]
            if not patch.uses:
                _patches.pop((owner, name)).undo()
