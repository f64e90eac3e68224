"""What the planner is given: values with sizes, and operators with costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Op(NamedTuple):
    inputs: tuple[int, ...]  # values, each named once
    outputs: tuple[int, ...]
    cost: float
    workspace: int = 0
    is_repeatable: bool = True


class Surroundings(NamedTuple):
    """An operator's first run in a program that the planner cannot reorder."""

    during: int  # memory that is not in the graph, in place of the operator's workspace
    before: int | None  # the same for repeats placed just before it, or None if there may be none


@dataclass(frozen=True)
class Graph:
    """Values are numbered from zero and each has one maker, which `ops` lists before all its readers."""

    sizes: Sequence[int]
    ops: Sequence[Op]
    targets: Sequence[int] = ()  # values that must be live at the end
    # One for each operator. With these, first runs keep the order of `ops`.
    surroundings: Sequence[Surroundings] | None = None

    def makers(self) -> list[int]:
        """The operator that makes each value."""
        makers = [0] * len(self.sizes)
        for number, op in enumerate(self.ops):
            for value in op.outputs:
                makers[value] = number
        return makers

    def least_peak(self) -> int:
        """No schedule can go below this."""
        around = [place.during for place in self.surroundings or ()] or [op.workspace for op in self.ops]
        own = (sum(self.sizes[value] for value in (*op.inputs, *op.outputs)) for op in self.ops)
        at_end = sum(self.sizes[value] for value in self.targets)
        return max([at_end, *map(sum, zip(own, around, strict=True))])
