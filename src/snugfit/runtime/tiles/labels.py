"""The terms in which a rule says how an operator can be cut up.

A rule labels the dimensions of a call's tensors, as `einsum` does. Cutting the same range from each dimension
with one label gives that range of the results. A result that lacks the label is a total over the ranges. A
dimension labelled None is never cut.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from snugfit.runtime.pytorch.operators import Args, Kwargs

Labels = tuple[int | None, ...]
Box = dict[int, tuple[int, int]]  # the start and length of a range, for each label that is cut
Kernel = Callable[..., Any]


class Window(NamedTuple):
    """A dimension of a result whose elements each read some neighbouring elements of the input.

    Cropping `input_step` elements from either end of the input crops `step` from that end of the result, and
    spoils at most `margin` more. So a slice is the same call on a cropped input, less its spoiled margins.
    """

    input_label: int
    input_size: int
    size: int
    input_step: int
    step: int
    margin: int
    padding: int = 0
    reach: int = 0  # of a convolution's kernel. Away from the edges it needs no padding, and spoils nothing.

    def inner_range(self, start: int, length: int) -> tuple[int, int] | None:
        """The input that a convolution reads for this range, unless it reads padding too."""
        first, count = start * self.input_step - self.padding, (length - 1) * self.input_step + self.reach
        return (first, count) if self.reach and 0 <= first <= self.input_size - count else None

    def ranges(self, start: int, length: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The input that gives this range of the result, and all of the result that it gives."""
        if (inner := self.inner_range(start, length)) is not None:
            return inner, (start, length)
        before = max(0, start - self.margin) // self.step
        cropped = before + max(0, self.size - start - length - self.margin) // self.step
        return (
            (before * self.input_step, self.input_size - cropped * self.input_step),
            (before * self.step, self.size - cropped * self.step),
        )


class Rule(NamedTuple):
    """The labels of one call's tensors, in the order of `tensors_in`, and what else a slice must know."""

    inputs: list[Labels]
    outputs: list[Labels]
    narrows: bool = False  # a product, attention or a reduction that drops a dimension: it ends a chain
    selects: bool = False  # it hands out some of its first tensor's elements, to be compared with them
    combine: Kernel = Tensor.add_  # adds a range's result to a total, in place
    averages: bool = False  # each range's result counts by its share of the rows
    # This takes a total and a slice's arguments, and adds the slice's result to the total without making it.
    accumulate: Kernel | None = None
    has_addend: bool = False  # the total starts as the first tensor, which `accumulate` ignores
    # This runs a slice in place of the kernel, for a call with arguments that are sizes or positions.
    run: Callable[[Kernel, Args, Kwargs, Box], Any] | None = None
    in_place: Kernel | None = None  # the same call, with its result written over its first tensor
    windows: Mapping[int, Window] = {}
    shortest: Mapping[int, int] = {}  # by label, the length below which a range takes no less workspace
    is_positional: bool = False  # a slice must be a range, and cannot be rows from here and there
    # The result is zero where any of the `factors` is, or where all the `addends` are. Both count tensors.
    factors: tuple[int, ...] = ()
    addends: tuple[int, ...] | None = None

    def widened(self, box: Box) -> Box:
        """The box, with the ranges of the input that its windows read."""
        cut = ((window, box[label]) for label, window in self.windows.items() if label in box)
        return box | {window.input_label: window.ranges(*own)[0] for window, own in cut}

    def without_windows(self) -> "Rule":
        """The rule with its windows' dimensions whole, as a chain needs it."""
        whole = {*self.windows, *(window.input_label for window in self.windows.values())}
        inputs, outputs = (
            [tuple(None if label in whole else label for label in labels) for labels in side]
            for side in (self.inputs, self.outputs)
        )
        return self._replace(inputs=inputs, outputs=outputs, windows={})


def labels_for(rank: int, *whole: int) -> Labels:
    """Each dimension's own number, or None for those that stay whole."""
    uncut = {dim % rank for dim in whole} if rank else ()
    return tuple(None if dim in uncut else dim for dim in range(rank))


def broadcast(labels: Labels, tensor: Tensor) -> Labels:
    return labels[len(labels) - tensor.dim() :]


def unlabelled(tensors: list[Tensor]) -> list[Labels]:
    return [(None,) * tensor.dim() for tensor in tensors]


def resized(place: int, first_label: int, kernel: Kernel, args: Args, kwargs: Kwargs, box: Box) -> Any:
    """A `Rule.run` for a call whose argument at `place` has the sizes of the labels from `first_label` on."""
    sizes = [box[label][1] if label in box else size for label, size in enumerate(args[place], first_label)]
    return kernel(*args[:place], sizes, *args[place + 1 :], **kwargs)
