"""Turns the recordings of one step into a script.

The script replays what the recorded backward replayed, in the same order, and holds each value only until its
last use. So at every point it holds no more than the recorded step did, and that step kept the limit.
"""

from collections.abc import Hashable
from typing import Any

from snugfit.runtime.fast_lane.backward_recording import BackwardRecording
from snugfit.runtime.fast_lane.forward_recording import ForwardRecording
from snugfit.runtime.fast_lane.script import Backward, Call, Read, Script, View
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.pytorch import internals
from snugfit.runtime.tape.records import Kind

# A script never drops what its backward does not read, so such tensors may take only this share of the limit.
_MOST_LEFT_OVER = 1 / 16
_END = View(None, print, type(None), None)


class NoScript(Exception):
    """The step cannot be scripted. The message completes "the step took the general path, since ..."."""


def _mark_dropped_saves(reads: list[Read]) -> None:
    replayed: set[int | None] = set()
    for read in reads:
        for replay in read.replays:
            replayed |= replay.keeps
        read.save.is_read = True
        read.save.is_dropped |= read.value in replayed


def _free_after_last_uses(reads: list[Read], calls: list[Call]) -> set[int]:
    """Go through backward in reverse, and give the values that it needs from forward."""
    needed: set[int] = set()
    for read in reversed(reads):
        if read.save.is_dropped and read.value is not None:
            read.frees = read.value not in needed
            needed.add(read.value)
        for replay in reversed(read.replays):
            replay.keeps &= needed
            if replay.keeps:
                call = calls[replay.call]
                inputs = {each.value for each in call.inputs if each.is_replayed}
                needed -= replay.keeps
                replay.copies = [
                    write.old for write in call.writes if write.is_replayed and write.old in needed
                ]
                replay.frees = list(inputs - needed)
                needed |= inputs
        read.replays = [replay for replay in read.replays if replay.keeps]
    return needed


def _mark_kept_inputs(forward: ForwardRecording, sources: set[int], live_slots: set[int]) -> None:
    """Keep the sources. Keep the tape's leaves too, so that a step that leaves the script can replay."""
    for value in sources:
        slot = forward.slot_of_value[value]
        if value not in forward.first_reads or (slot >= 0 and forward.current[slot] != value):
            raise NoScript("backward recomputes from a tensor that forward overwrites")
    for value, given in forward.first_reads.items():
        is_leaf = value not in forward.replayable
        given.keeps = value in sources or (is_leaf and given.slot in live_slots)


def _with_unread_saves(
    pool: Pool, forward: ForwardRecording, backward: BackwardRecording
) -> tuple[set[int], list[int]]:
    """The slots that are held throughout backward, and its peak if saves that it does not read are kept."""
    lasting = {slot for slot in forward.made_slots if forward.entries[slot]() is not None}
    peak, left_over = list(backward.peak), set()
    for place in backward.live_saves:
        save = forward.saves[place]
        if save.is_read or save.slot is None:
            continue
        storage = forward.entries[save.slot]()
        if forward.handles[place]() is not None and (storage is None or not internals.tensor_count(storage)):
            left_over.add(save.slot)
        if save.slot not in lasting:
            lasting.add(save.slot)
            peak[Kind.ACTIVATIONS] += forward.made_slots[save.slot]
    if sum(forward.made_slots[slot] for slot in left_over) > pool.limit * _MOST_LEFT_OVER:
        raise NoScript("much of the graph is left for another backward")
    return lasting, peak


def make_script(
    pool: Pool,
    forward: ForwardRecording,
    backward: BackwardRecording,
    start_state: Hashable,
    live_slots: set[int],
    beginning: tuple[list[Any], list[bool], list[Hashable]],
    had_plan: bool,
) -> Script:
    """`live_slots` had storages when backward was called, and `beginning` starts the fields of `Backward`."""
    if backward.obstacle is not None:
        raise NoScript(backward.obstacle)
    if pool.block.needed_measured_blocks:
        raise NoScript("the limit leaves no room for the allocator's rounding")
    operators = backward.operators | {call.footprint: call.operator for call in forward.calls}
    for footprint, operator in operators.items():
        if footprint.device.type != "cpu" and footprint.is_in_doubt:
            raise NoScript(f"the workspace of {operator.name} is not certain")
    recorded = [call for call in forward.calls if call.node_switches is not None]
    if any(call.node_switches[1:] != internals.read_kernel_switches()[1:] for call in recorded):  # type: ignore[index]
        raise NoScript("the step changes a setting of PyTorch's kernels")
    _mark_dropped_saves(backward.reads)
    sources = _free_after_last_uses(backward.reads, forward.calls)
    _mark_kept_inputs(forward, sources, live_slots)
    lasting, peak = _with_unread_saves(pool, forward, backward)
    most_bytes = max(pool.highest_request, pool.limit - pool.checksum_workspace - pool.margin // 2)
    if sum(peak) > most_bytes or backward.nodes_that_sum_in_place & backward.nodes_that_sum_anew:
        raise NoScript("the limit leaves no room for the extra tensors of a scripted backward")
    replayed = (forward.calls[replay.call] for read in backward.reads for replay in read.replays)
    return Script(
        start_state,
        [*forward.lines, _END],
        forward.calls,
        forward.saves,
        forward.slot_of_value,
        list(forward.made_slots),
        forward.unwritten_values,
        length=len(recorded),
        cost=sum(call.footprint.cost for call in recorded),
        backward=Backward(
            *beginning,
            backward.memory,
            backward.first_stretch,
            backward.reads,
            sources,
            lasting,
            peak,
            backward.nodes_that_sum_in_place,
            cost=pool.work - backward.work_before,
            replay_cost=sum(call.footprint.cost for call in replayed),
        ),
        most_bytes=most_bytes,
        had_plan=had_plan,
        takes_smaller=all(own.is_unsteady or not each.is_below_rule for each, own in operators.items()),
    )
