"""Finds the Python hooks that would run during backward, and puts one of ours before them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.hooks import RemovableHandle

Hooks = dict[Any, Callable[..., Any]]  # a tensor's or a node's, in the order in which they run

_own = 0


def registered_so_far() -> int:
    """Counts every hook that the process has put on a tensor, a node or a module, apart from `uncounted`."""
    return RemovableHandle.next_id - _own


@contextmanager
def uncounted() -> Iterator[None]:
    global _own
    before = registered_so_far()
    try:
        yield
    finally:
        _own = RemovableHandle.next_id - before


def node_has_hooks(node: Any) -> bool:
    """A node shows its hooks only to the handle of another."""
    with uncounted(), node.register_prehook(print) as before, node.register_hook(print) as after:
        return len(before.hooks_dict_ref()) + len(after.hooks_dict_ref()) > 2


def put_first(hooks: Hooks, hook: Callable[..., Any]) -> Callable[[], Any]:
    """Have `hook` run before the others, and give a function that removes it again."""
    others = dict(hooks)
    hooks.clear()
    hooks.update({-1: hook} | others)
    return partial(hooks.pop, -1, None)


def prehooks_of(node: Any) -> Hooks:
    with node.register_prehook(print) as handle:
        found: Hooks = handle.hooks_dict_ref()
        return found
