"""Steps in front of the few PyTorch functions that no mode or hook hears of, only for as long as needed."""

import functools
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
    def __init__(self, owner: Any, name: str) -> None:
        self.handlers: list[Handler] = []
        original = getattr(owner, name)
        self.undo = (
            functools.partial(setattr, owner, name, original)
            if name in vars(owner)
            else functools.partial(delattr, owner, name)
        )

        @internals.hidden_from_compiler
        def replacement(*args: Any, **kwargs: Any) -> Any:
            call = original
            for handler in self.handlers:
                call = functools.partial(handler, call)
            return call(*args, **kwargs)

        setattr(owner, name, replacement)


@contextmanager
def patched(owner: Any, name: str, handler: Handler) -> Iterator[None]:
    """Uses may overlap and end in any order. A handler hears the calls of every thread."""
    with _lock:
        patch = _patches[owner, name] = _patches.get((owner, name)) or _Patch(owner, name)
        patch.handlers = [*patch.handlers, handler]
    try:
        yield
    finally:
        with _lock:
            patch.handlers = [other for other in patch.handlers if other is not handler]
            if not patch.handlers:
                _patches.pop((owner, name)).undo()
