"""Divides autograd's graph into a script's nodes and the later ones, such as those of a tiled loss.

Autograd runs the node with the highest number first, so all the later nodes run before any of the script's.
It restores the thread's state for each node, so a mode that a hook pushes lasts for that node alone.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from snugfit.runtime.fast_lane.script import NodePlace
from snugfit.runtime.fast_lane.smaller import layout_pattern
from snugfit.runtime.pytorch import hooks, internals

Gradients = tuple[Tensor | None, ...]


def nodes_from(starts: Iterable[Any], is_wanted: Callable[[Any], bool] = lambda _: True) -> list[Any]:
    """The wanted nodes among these, and those that they lead to through wanted nodes."""
    found = list(dict.fromkeys(filter(is_wanted, starts)))
    seen = set(found)
    for node in found:
        for successor, _ in internals.edges_of(node):
            if successor is not None and successor not in seen and is_wanted(successor):
                seen.add(successor)
                found.append(successor)
    return found


def place_of(node: Any, first_number: int) -> NodePlace:
    return node.name(), internals.node_number(node) - first_number


def leaves_of(nodes: Iterable[Any]) -> Iterator[Tensor]:
    return (node.variable for node in nodes if not node.next_functions and hasattr(node, "variable"))


def _described(gradient: Tensor | None) -> Hashable:
    if gradient is None:
        return None
    if type(gradient) is not Tensor or gradient.layout is not torch.strided:
        return "not plain"
    return gradient.dtype, layout_pattern(gradient.shape, gradient.stride())


class SplitGraph(ExitStack):
    """One call of backward. As a context, it removes its hooks.

    `flows` describes each gradient that has entered the script's part: its nodes, and its trained leaves.
    """

    def __init__(
        self, roots: tuple[Tensor, ...], gradients: Gradients, numbers: range, trained: list[Tensor]
    ) -> None:
        """`numbers` starts after the script's first node, and stops after its last."""
        super().__init__()
        self._numbers = numbers
        self._trained = {id(leaf): place for place, leaf in enumerate(trained)}
        self.later = nodes_from((root.grad_fn for root in roots), self._is_later)
        self.entrances: dict[Any, None] = {}  # the script's nodes that a later one or a root leads to
        self.flows: list[Hashable] = []
        self._exits = {node: self._exits_among(node.next_functions) for node in self.later}
        direct = self._exits_among([(root.grad_fn, root.output_nr) for root in roots])
        self._flow_count = len(direct) + sum(map(len, self._exits.values()))
        self._note_flows(direct, gradients)
        self._has_reached_script = False

    def _is_later(self, node: Any) -> bool:
        return internals.node_number(node) >= self._numbers.stop  # a leaf's node has the highest number

    def _exits_among(self, edges: Iterable[tuple[Any, int]]) -> list[tuple[int, Hashable]]:
        """The place of each edge that leads into the script's part, with where it leads."""
        exits: list[tuple[int, Hashable]] = []
        for place, (node, argument) in enumerate(edges):
            if node is None:
                continue
            if not self._is_later(node):
                self.entrances[node] = None
                exits.append((place, (place_of(node, self._numbers.start), argument)))
            exits += [
                (place, self._trained[id(leaf)]) for leaf in leaves_of([node]) if id(leaf) in self._trained
            ]
        return exits

    def _note_flows(self, exits: list[tuple[int, Hashable]], gradients: Gradients, *_: Any) -> None:
        with internals.no_torch_function():
            self.flows += [(target, _described(gradients[place])) for place, target in exits]

    @property
    def has_plain_flows(self) -> bool:
        """Whether every later node has handed on its gradients, as ordinary tensors."""
        return len(self.flows) == self._flow_count and all(flow[1] != "not plain" for flow in self.flows)  # type: ignore[index]

    def watch(self, on_reaching_script: Callable[[], None]) -> None:
        """Collect `flows`, and make the call just before the first of the script's nodes runs."""

        def before_entrance(_: Gradients) -> None:
            if not self._has_reached_script:
                self._has_reached_script = True
                on_reaching_script()

        with hooks.uncounted():
            for node, exits in self._exits.items():
                if exits:
                    self.enter_context(node.register_hook(functools.partial(self._note_flows, exits)))
            for node in self.entrances:
                self.enter_context(node.register_prehook(before_entrance))

    def run_under(self, mode: internals.DispatchMode, nodes: list[Any], and_this_node: bool = False) -> None:
        """Have these nodes run with the mode, in a backward that was started without it."""

        def push(_: Gradients) -> None:
            if mode not in internals.dispatch_modes():
                internals.push_dispatch_mode(mode)

        with hooks.uncounted():
            for node in nodes:
                self.enter_context(node.register_prehook(push))
        if and_this_node:
            push(())
