"""Decides whether a call that differs from the script's needs no more memory, in forward and in backward."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Generator

from snugfit.runtime.fast_lane.script import Call, View, Viewed
from snugfit.runtime.pytorch.tensors import Geometry
from snugfit.runtime.sizing.footprint import Footprint


def layout_pattern(size: Sequence[int], stride: Sequence[int]) -> Hashable:
    """What decides whether autograd's formulas copy or sum a tensor, whatever its sizes.

    That is the order of its dimensions in memory, and which are single, broadcast or follow a gap.
    """
    order = sorted((dim for dim in range(len(size)) if size[dim] > 1), key=stride.__getitem__)
    pattern, expected = [], 1
    for dim in order:
        pattern.append((dim, stride[dim] == expected, stride[dim] == 0))
        expected = stride[dim] * size[dim] or expected
    return len(size), 0 in size, *pattern


def _is_within(ours: Geometry | Viewed, scripted: Geometry | Viewed) -> bool:
    return layout_pattern(ours.size, ours.stride) == layout_pattern(scripted.size, scripted.stride) and all(
        mine <= theirs for mine, theirs in zip(ours.size, scripted.size, strict=True)
    )


def takes_view_of(line: View, viewed: Viewed) -> bool:
    """Whether a view's backward needs no more than the script's. It makes a gradient like what was viewed."""
    scripted = line.viewed
    return scripted is not None and viewed.is_leaf == scripted.is_leaf and _is_within(viewed, scripted)


def _are_alike(ours: Any, scripted: Any, may_be_sizes: bool) -> bool:
    """Whether arguments differ only in numbers, of which those that may be sizes are no larger."""
    if isinstance(ours, list | tuple):
        return (
            isinstance(scripted, list | tuple)
            and len(ours) == len(scripted)
            and all(_are_alike(*pair, may_be_sizes) for pair in zip(ours, scripted, strict=True))
        )
    if type(ours) is not type(scripted):
        return False
    if type(ours) is int:
        return not may_be_sizes or ours == scripted or 0 <= ours <= scripted
    if type(ours) is float:
        return not may_be_sizes or (ours == 0) == (scripted == 0)
    return isinstance(ours, Generator) or bool(ours == scripted)


def has_same_formula(call: Call, items: list[Any]) -> bool:
    """For a call with other numbers than the script's: whether autograd differentiates it in the same way.

    Its formulas have shortcuts for a `Scalar` of 0 or 1, and a norm has several formulas for its orders.
    """
    operator, scripted = call.operator, call.arguments.items
    if not operator.is_random and ("ord" in operator.positions or "p" in operator.positions):
        return False
    return not operator.takes_scalars or _shortcuts(items) == _shortcuts(scripted)


def _shortcuts(items: list[Any]) -> list[Any]:
    return [item if type(item) in (int, float) and item in (0, 1) else None for item in items]


def needs_no_more(call: Call, items: list[Any], footprint: Footprint) -> bool:
    """For a call of the same operator. The answer depends only on the two footprints' signatures."""
    scripted, operator = call.footprint, call.operator
    if not (footprint.is_dense and len(footprint.geometries) == len(scripted.geometries)):
        return False
    pairs = list(zip(footprint.geometries, scripted.geometries, strict=True))
    if operator.is_unsteady and any(a[:3] != b[:3] for a, b in pairs):
        return False
    # An accelerator's guess for a smaller call may be above what was measured for the script's.
    is_unmeasured = footprint.device.type != "cpu" and footprint.is_in_doubt
    return (
        footprint.outputs <= scripted.outputs
        and (footprint.total <= scripted.total or is_unmeasured)
        and footprint.device == scripted.device
        and footprint.repeats_itself == scripted.repeats_itself
        and not footprint.has_lazy_signs
        and all(ours.dtype is theirs.dtype and _is_within(ours, theirs) for ours, theirs in pairs)
        and _are_alike(items, call.arguments.items, operator.is_sized_by_numbers)
    )
