"""Runs an LSTM, a GRU or a plain RNN over spans of time, if its whole sequence would not fit.

Time is carried: each span hands its state to the next. The cut is made above autograd, where the sequence is
still one call. Beneath it a GRU is thousands of small ones, and an LSTM one whose record cannot be divided.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.patches import patched
from snugfit.runtime.tiles.context import TileContext

# The floats that one layer's backward holds for a step of one sequence: for each unit, and for each input.
_FLOATS = {"lstm": (16, 7), "gru": (12, 2), "rnn_tanh": (6, 2), "rnn_relu": (6, 2)}
_SHORTEST_SPAN = 4
State = list[Tensor]  # the hidden states of some layers, and for an LSTM also their cells


@contextmanager
def in_spans(context: TileContext) -> Iterator[None]:
    with ExitStack() as stack:
        for name in _FLOATS:
            stack.enter_context(
                patched(internals.RECURRENT_FUNCTIONS, name, functools.partial(_run, context, name))
            )
        yield


def _over_time(run: Callable[..., Any], source: Tensor, state: State, span: int) -> tuple[Tensor, State]:
    outputs = []
    for part in source.split(span):
        # cuDNN's kernel is never replayed, so its spans are recomputed by a checkpoint.
        output, *state = (
            run(part, state) if source.is_cpu else checkpoint(run, part, state, use_reentrant=False)
        )
        outputs.append(output)
    return torch.cat(outputs), state


def _run(context: TileContext, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_packed = kwargs or len(args) != 9 or not isinstance(args[3], bool)
    if is_packed or not context.interceptor.is_active() or internals.inside_transform():
        return function(*args, **kwargs)
    source, given, weights, has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = args
    state: State = list(given) if name == "lstm" else [given]
    directions, units, (for_unit, for_input) = 1 + is_bidirectional, state[-1].shape[-1], _FLOATS[name]
    by_time = source.transpose(0, 1) if is_batch_first else source
    step_bytes = 4 * by_time.shape[1] * (for_unit * units + for_input * max(units, source.shape[-1]))
    is_layered = is_bidirectional or (is_training and dropout and layers > 1)
    # cuDNN draws dropout by itself, and copies weights that are not all of one module's.
    if len(by_time) * step_bytes <= context.room or (is_layered and not source.is_cpu):
        return function(*args)

    def run(own: list[Tensor], count: int, part: Tensor, state: State) -> Any:
        return function(
            part,
            state if name == "lstm" else state[0],
            own,
            has_biases,
            count,
            0.0,
            is_training,
            False,
            False,
        )

    span = max(_SHORTEST_SPAN, context.tile_bytes() // (step_bytes * (1 if is_layered else layers)))
    if not is_layered:
        by_time, state = _over_time(functools.partial(run, weights, layers), by_time, state, span)
    finals, count = [], len(weights) // (layers * directions)
    for layer in range(layers if is_layered else 0):
        outputs = []
        for place in range(layer * directions, (layer + 1) * directions):
            turn = (lambda each: each.flip(0)) if place % directions else (lambda each: each)
            own = functools.partial(run, weights[place * count : (place + 1) * count], 1)
            output, final = _over_time(own, turn(by_time), [each[place : place + 1] for each in state], span)
            outputs.append(turn(output))
            finals.append(final)
        by_time = torch.cat(outputs, -1) if is_bidirectional else outputs.pop()
        by_time = functional.dropout(by_time, dropout, is_training and layer < layers - 1)
    state = [torch.cat(each) for each in zip(*finals, strict=True)] or state
    return by_time.transpose(0, 1) if is_batch_first else by_time, *state
