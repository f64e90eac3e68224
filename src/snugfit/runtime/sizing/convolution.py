"""Workspace of convolutions, which often exceeds their input and output together."""

import math

import torch
from torch import Tensor

from snugfit.runtime import internals
from snugfit.runtime.sizing.call import Call, compact_copies, wide
from snugfit.runtime.tensors import size_in_bytes

_BLOCK = 16  # oneDNN pads channels to a multiple of at most this
_OPTIONS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def convolution(call: Call) -> int:
    source, weight = call["input"], call["weight"]
    result = call["grad_output"] if call.is_backward else call.outputs[0]
    plain = 2 * (wide(source) + wide(result) + wide(weight))
    if call.device.type != "cpu" or not source.numel():
        return plain
    # One image unfolded: a copy of its channels for each place of the kernel.
    places = math.prod((source if call["transposed"] else result).shape[2:])
    unfolded = places * math.prod(weight.shape[1:]) * max(4, source.element_size())
    if internals.convolution_backend(source, weight, None, *(call[name] for name in _OPTIONS)) in (
        "Mkldnn",
        "???",
    ):
        return max(
            0, _onednn_peak(call, source, weight, result, unfolded) - call.output_bytes
        ) + compact_copies(call)
    return (
        (plain if call["groups"] > 1 or call.is_half else compact_copies(call))
        + source.shape[0] * unfolded
        + wide(result)
    )


def _onednn_peak(call: Call, source: Tensor, weight: Tensor, result: Tensor, unfolded: int) -> int:
    """oneDNN copies each tensor into a blocked layout, computes, and copies the result back."""
    groups, is_transposed = call["groups"], call["transposed"]
    is_depthwise = groups == source.shape[1] == result.shape[1]

    def padding(channels: int) -> float:
        channels //= 1 if is_depthwise else groups
        return -(-channels // _BLOCK) * _BLOCK / channels

    x, y, w = map(size_in_bytes, (source, result, weight))
    x_padding, y_padding = padding(source.shape[1]), padding(result.shape[1])
    blocked_x, blocked_y = x * x_padding, y * y_padding
    blocked_w = wide(weight) * x_padding * (1 if is_depthwise else y_padding)
    # The few channels of a picture are read where they lie.
    read_x = (
        x if source.shape[1] <= 3 and groups == 1 and not is_transposed and _is_ordinary(call) else blocked_x
    )
    threads, batch = torch.get_num_threads(), source.shape[0]
    per_image = max(blocked_x, blocked_y) / batch * (4 if call.is_half else 1)
    scratch = threads * (
        2**16 + per_image + (0 if _is_ordinary(call) and (groups == 1 or is_depthwise) else unfolded)
    )
    if not call.is_backward:
        return int(max(read_x + blocked_w + blocked_y + scratch, blocked_y + y * (2 if is_transposed else 1)))
    wants_x = call["output_mask"][0]
    of_source = max(blocked_y + 2 * blocked_w + blocked_x + scratch, blocked_x + 2 * x) if wants_x else 0
    # Each thread sums a weight gradient of its own.
    of_weight = (
        (x if wants_x else 0) + blocked_y + read_x + blocked_w * (1 + min(threads, batch)) + w + scratch
    )
    return int(max(of_source, of_weight))


def _is_ordinary(call: Call) -> bool:
    """Whether oneDNN has a direct kernel for it. The others unfold the image."""
    kernel = call["weight"].shape[2:]
    return (
        max(call["dilation"]) == 1
        and 2 * max(call["padding"]) <= max(kernel) <= 16
        and not call["transposed"]
    )
