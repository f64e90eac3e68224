"""What one recorded step did, in the form that later steps are checked against and replayed from.

A *slot* numbers a storage of the step, in the order of first use. A *value* numbers one version of a slot's
bytes, between two writes. A script holds no tensor, so each step fills the slots with its own.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from snugfit.runtime.pytorch.internals import OpOverload
from snugfit.runtime.pytorch.operators import Args, Kwargs, Operator
from snugfit.runtime.pytorch.tensors import Geometry, tensors_in
from snugfit.runtime.sizing.footprint import Footprint

NodePlace = tuple[str, int]  # the name of an autograd node, and its number counted from the script's first


class Nesting(NamedTuple):
    """How a call's arguments are laid out as one list of items, in which each tensor has a place."""

    lists: tuple[int, ...]  # the positions of the lists that hold tensors. Each becomes its length and items.
    named: int  # how many arguments are. Each becomes its name and its value, at the end.

    @staticmethod
    def of(args: Args, kwargs: Kwargs) -> "Nesting | None":
        """None for arguments that are their own items."""
        lists = tuple(place for place, item in enumerate(args) if type(item) is list and tensors_in(item))
        return Nesting(lists, len(kwargs)) if lists or kwargs else None

    def flatten(self, args: Args, kwargs: Kwargs) -> list[Any]:
        items = list(args)
        for place in reversed(self.lists):
            items[place : place + 1] = len(args[place]), *args[place]
        for pair in kwargs.items():
            items += pair
        return items

    def unflatten(self, items: list[Any]) -> tuple[list[Any], Kwargs]:
        end = len(items) - 2 * self.named
        args, kwargs = items[:end], dict(zip(items[end::2], items[end + 1 :: 2], strict=True))
        for place in self.lists:
            stop = place + 1 + args[place]
            args[place:stop] = [args[place + 1 : stop]]
        return args, kwargs


class Outside(NamedTuple):
    """What must hold of an input that no call of the script made, such as a weight or the batch."""

    is_first_read: bool
    device: torch.device
    is_shareable: bool  # NumPy or another process may write it
    trained_numel: int  # of the leaf that gets its gradient, or 0
    copied_bytes: int  # of the copy that a replay reads in its place, or 0


@dataclass(slots=True)
class Input:
    """One tensor argument of a call."""

    place: int  # among the call's items
    slot: int
    value: int
    geometry: Geometry
    requires_grad: bool
    is_leaf: bool
    version: int
    outside: Outside | None
    is_replayed: bool  # False for running statistics, which a replay leaves out
    keeps: bool = False  # the step holds the value from here on, for replays to start from


@dataclass(slots=True)
class Result:
    """A storage that a call makes."""

    place: int  # among the tensors that it returns
    value: int
    size: int


class Write(NamedTuple):
    """A storage that a call writes."""

    slot: int
    old: int
    new: int
    is_replayed: bool


class Viewed(NamedTuple):
    """A tensor that requires a gradient, and of which a view is taken."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    is_leaf: bool


@dataclass(slots=True, eq=False)
class View:
    """A call that allocates nothing in forward. Its result is checked by the lines that read it."""

    func: OpOverload | None
    kernel: Callable[..., Any]
    first_type: Any
    noticed_by: Operator | None  # set if the dispatch mode has to hear of it
    viewed: Viewed | None = None
    # The fields of each `Viewed` that is known to need no more. Lines with equal `viewed` share the set.
    accepted: set[tuple[Any, ...]] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class Call:
    """A call of forward that is no view."""

    func: OpOverload
    operator: Operator
    footprint: Footprint
    nesting: Nesting | None
    types: list[type]  # of the items
    arguments: "Arguments"
    has_zero: bool  # a float among the items, which equals one of the other sign
    is_random: bool
    inputs: list[Input]
    read_switches: Callable[[], Any]
    switches: Any
    nodes_before: int  # autograd's, counted from the script's first call
    saves_before: int
    position: int  # on the tape, counted from the script's start
    node_switches: list[Any] | None  # as its node has them, or None if it cannot be replayed
    copied_bytes: int
    writes_outside: bool
    returned: int = 0  # tensors
    results: list[Result] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)


class Arguments(NamedTuple):
    """A call's arguments in one step, without the tensors."""

    items: list[Any]  # with None in place of each tensor
    geometries: list[Geometry]
    footprint: Footprint
    random_state: torch.Generator | None = None


@dataclass(slots=True, eq=False)
class Save:
    """A tensor that autograd saves."""

    kind: type
    slot: int | None  # None if it comes from outside the script
    is_input: bool  # and not an output, of the call that saves it
    position: int
    cost_so_far: float
    module: str | None  # None if its bytes cannot be replayed
    is_dropped: bool = False  # backward reads a replay of it, so forward keeps nothing
    is_read: bool = False  # by a node of the script


@dataclass(slots=True)
class Replay:
    """One call that backward runs again."""

    call: int  # among `Script.calls`
    held_bytes: int  # by the recorded step at this point
    keeps: set[int]  # the values among its results that are read later
    copies: list[int] = field(default_factory=list)  # values that it overwrites, and that are read later
    frees: list[int] = field(default_factory=list)  # values that it is the last to read


@dataclass(slots=True)
class Stretch:
    """The recorded step's memory from one read of a saved tensor until a later one."""

    held_bytes: int  # at its start
    highest: list[int]  # bytes by kind
    requested: int = 0  # in all, apart from replays


@dataclass(slots=True)
class Read:
    """Backward unpacks a saved tensor."""

    save: Save
    value: int | None
    replays: list[Replay]
    stretch: Stretch | None  # that begins here
    frees: bool = False  # nothing holds the value after this read


class Memory(NamedTuple):
    """The bytes that exist when the script's backward begins, beside those that its calls made."""

    gradients: int
    other: int


@dataclass(eq=False)
class Backward:
    """How the recorded backward began, and what it then read, replayed and allocated."""

    settings: list[Any]
    has_gradient: list[bool]  # for each trained leaf, beforehand
    flows: list[Hashable]  # the gradients that entered the script's part of the graph
    memory: Memory
    first_stretch: Stretch
    reads: list[Read]
    sources: set[int]  # the values of forward that replays start from
    lasting_slots: set[int]  # those that the peak counts throughout
    peak: list[int]  # bytes by kind
    nodes_that_sum_in_place: set[NodePlace]  # the peak has no room for their sums in new tensors
    cost: float  # estimated seconds, replays included
    replay_cost: float


@dataclass(eq=False)
class Script:
    """A step's forward, up to the first thing that a script cannot follow, and that part's backward."""

    start_state: Hashable
    lines: list[View | Call]  # the last matches no operator
    calls: list[Call]
    saves: list[Save]
    slot_of_value: list[int]
    made_slots: list[int]
    unwritten_values: set[int]  # those with bytes that are still as `torch.empty` left them
    length: int  # on the tape
    cost: float
    backward: Backward
    most_bytes: int  # that a step may reach: the recorded one's peak, or the limit less a margin
    had_plan: bool
    takes_smaller: bool  # whether its peak also bounds that of a step with smaller tensors
    misses: int = 0  # steps in a row that left it
    replay_seconds: float = 0.0  # of all the steps that it has served
    has_asked_for_plan: bool = False
    # Whether a call of the first footprint leaves room for one of the second, and for its backward.
    verdicts: dict[tuple[Footprint, Footprint], bool] = field(default_factory=dict)
