"""Results and workspace of oneDNN's LSTM layer."""

import torch

from snugfit.runtime.sizing.call import Call, compact_copies, wide


def lstm(call: Call) -> tuple[int, int]:
    """oneDNN returns its gates and states for backward, which the meta kernel leaves out."""
    source, state, hidden = call["input"], call["hx_"], call["hidden_size"]
    rows = source.numel() // source.shape[-1] + state.numel() // hidden
    results = 4 * (rows * hidden + 4 * state.numel())
    states = 4 * rows * (5 * (hidden + 16) + 6 * (max(hidden, source.shape[-1]) + 16)) + 8 * 4096
    scratch = _scratch(call, rows)
    if torch.is_grad_enabled():
        return results + states + _gates(call, rows), scratch
    return results, scratch + states


def lstm_backward(call: Call) -> int:
    rows = call["output"].numel() // call["hidden_size"]
    return _scratch(call, rows) + _padded_weights(call) + 8 * wide(call["hx_"])


def _scratch(call: Call, rows: int) -> int:
    return _gates(call, rows) + _padded_weights(call) + compact_copies(call) + 2**15


def _gates(call: Call, rows: int) -> int:
    hidden: int = call["hidden_size"]
    return 4 * rows * (4 * hidden + 32)


def _padded_weights(call: Call) -> int:
    return sum(4 * (weight.shape[0] + 32) * (weight.shape[1] + 32) for weight in call.inputs[1:3])
