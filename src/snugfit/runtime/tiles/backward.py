"""Lets one pass over the tiles give all the gradients of a chain.

Backward is PyTorch's own. Its formulas are given lazy tensors, so the gradients of wide activations are lazy
too. Those of the chain's weights and inputs are totals over rows, and each would need a pass of its own if it
were read at once. So the nodes that receive them are put off until the chain's own nodes have run. That
changes only the order of nodes that are ready. A hook then hands each of them ordinary tensors.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from snugfit.runtime.pytorch import internals
from snugfit.runtime.tiles.evaluate import Evaluator
from snugfit.runtime.tiles.lazy_tensor import LazyTensor

Gradients = tuple[Tensor | None, ...]


@dataclass
class _Changes:
    """What one call of backward has done to its graph."""

    visited: set[int] = field(default_factory=set)  # the numbers of chains' nodes
    numbers: dict[Any, int] = field(default_factory=dict)  # what renumbered nodes had before
    hooks: dict[Any, RemovableHandle] = field(default_factory=dict)

    def number_of(self, node: Any) -> int:
        return self.numbers[node] if node in self.numbers else internals.node_number(node)

    def renumber(self, node: Any, number: int) -> None:
        self.numbers[node] = self.number_of(node)
        internals.set_node_number(node, number)

    def undo(self, node: Any) -> None:
        if node in self.numbers:
            internals.set_node_number(node, self.numbers.pop(node))
        if node in self.hooks:
            self.hooks.pop(node).remove()


def _successors(node: Any) -> list[Any]:
    return [successor for successor, _ in internals.edges_of(node) if successor is not None]


class ChainNodes:
    """Knows which of autograd's nodes had lazy results, and guards the edges that leave them."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._numbers: set[int] = set()
        self._changes: dict[int, _Changes] = {}  # by call of backward

    def note_latest(self, following: int = 0) -> None:
        """The operator or Function that is running has a lazy result. Autograd has made its node already."""
        latest = internals.next_node_number() - 1
        self._numbers.update(range(latest, latest + 1 + following))

    def forget_from(self, first: int) -> None:
        self._numbers.difference_update(range(first, internals.next_node_number()))

    def forget(self) -> None:
        self._numbers.clear()

    def _is_in_chain(self, node: Any) -> bool:
        changes = self._changes.get(internals.backward_id())
        return (changes.number_of(node) if changes else internals.node_number(node)) in self._numbers

    def touches_chain(self, node: Any) -> bool:
        """Whether the node is in a chain, or hands a gradient to one."""
        return bool(self._numbers) and any(map(self._is_in_chain, (node, *_successors(node))))

    def guard_exits(self, running: Any) -> None:
        """Puts off and hooks each node outside the chain that a lazy gradient from `running` could reach."""
        backward_id = internals.backward_id()
        if backward_id not in self._changes:
            self._changes[backward_id] = _Changes()
            internals.after_backward(functools.partial(self._end, backward_id))
        changes = self._changes[backward_id]
        if changes.number_of(running) in changes.visited:
            return
        inside, exits = self._walk(running)
        changes.visited.update(map(changes.number_of, inside))
        # The exits take the earliest node's number, and it takes the next. So they run after the whole chain,
        # and still before any older node, such as FSDP's, which expects the weights' gradients to be there.
        earliest = min(inside, key=changes.number_of)
        number = changes.number_of(earliest)
        changes.renumber(earliest, number + 1)
        for node in exits:
            if internals.node_number(node) > number:
                changes.renumber(node, number)
            if node not in changes.hooks:
                changes.hooks[node] = node.register_prehook(functools.partial(self._on_exit, changes, node))

    def _walk(self, start: Any) -> tuple[list[Any], list[Any]]:
        """The start with the chain's nodes behind it, and the other nodes that those hand gradients to."""
        inside, seen = [start], {start}
        exits: list[Any] = []
        for node in inside:
            for successor in _successors(node):
                if successor not in seen:
                    seen.add(successor)
                    (inside if self._is_in_chain(successor) else exits).append(successor)
        return inside, exits

    def _on_exit(self, changes: _Changes, node: Any, gradients: Gradients) -> Gradients:
        changes.undo(node)
        return tuple(
            self._evaluator.as_gradient(each) if type(each) is LazyTensor else each for each in gradients
        )

    def _end(self, backward_id: int) -> None:
        self._undo(backward_id)
        self._evaluator.finish_waiting()

    def _undo(self, backward_id: int) -> None:
        changes = self._changes.pop(backward_id, _Changes())
        for node in {*changes.numbers, *changes.hooks}:
            changes.undo(node)

    def undo_all(self) -> None:
        """For a backward that failed."""
        for backward_id in list(self._changes):
            self._undo(backward_id)
