"""The peak of oneDNN's single-precision convolutions on x86, followed stage by stage.

Each of forward, the input's gradient and the weight's gradient copies its operands into the layout that its
kernel wants, computes with some scratch for each thread, and copies the result back. Channels-last images are
used in place. Where oneDNN's choice of kernel is uncertain, the larger peak is taken. `is_modelled` says
which calls this covers.
"""

import math

import torch
from torch import Tensor

from snugfit.runtime.sizing.call import Call, convolution_format, copies_into, round_up
from snugfit.runtime.sizing.cpu.onednn_kernels import Shape, vector_length

_FLOAT = 4  # bytes
_PER_THREAD = 2**15  # descriptions of a thread's work, and padding to whole pages
_CACHE = 2**22  # the most that a thread unfolds at once, where it unfolds in pieces
_PRODUCT_BLOCK = 2**18  # of each thread, where a kernel that covers the image is one matrix product
_OPTIONS = ("stride", "padding", "dilation")


def is_modelled(call: Call) -> bool:
    """Whether `Stages` holds for a convolution that oneDNN is to run."""
    weight = call["weight"]
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and weight.dtype is torch.float32
        and torch.backends.mkldnn.conv.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
        and (weight.dim() > 3 or weight.stride(1) >= weight.shape[2])
    )


class _Images:
    """The bytes of a convolution's input or output: plain (`size`), in blocks, and of one pixel (`place`)."""

    def __init__(self, shape: torch.Size, is_padded: bool) -> None:
        self.size = _FLOAT * math.prod(shape)
        self.place = _FLOAT * (round_up(shape[1], vector_length()) if is_padded else shape[1])
        self.blocked = self.place * shape[0] * math.prod(shape[2:])


class Stages:
    """The bytes held at each stage of one convolution call. `x` and `y` are as in `Shape`."""

    def __init__(self, call: Call) -> None:
        self._call = call
        source, weight = call["input"], call["weight"]
        result = call["grad_output"] if call.is_backward else call.outputs[0]
        x, y = (result, source) if call["transposed"] else (source, result)
        rank = weight.dim() - 2
        stride, padding, dilation = ((list(call[name]) * rank)[:rank] for name in _OPTIONS)
        self._shape = shape = Shape(
            x.shape, y.shape, weight.shape[2:], stride, padding, dilation, call["groups"]
        )
        self._threads = torch.get_num_threads()
        self._is_channels_last = convolution_format(call) != torch.contiguous_format
        is_padded = shape.groups == 1 or shape.is_depthwise  # other groups fill their blocks, or unfold
        self._x, self._y = _Images(x.shape, is_padded), _Images(y.shape, is_padded)
        self._w: int = weight.nbytes
        self._places = math.prod(y.shape[2:][-2:])  # a volume is unfolded a slice at a time
        self._unfolded = _FLOAT * self._places * math.prod(weight.shape[1:])
        # With channels last, a kernel that unfolds also copies one group of one image to channels first.
        self._regrouped = self._x.size // len(x) // shape.groups if self._is_channels_last else 0

    def peak(self) -> int:
        """The most bytes that the call holds at once, its results included."""
        call = self._call
        source: Tensor = call["input"]
        given = [source, call["weight"], *([call["grad_output"]] if call.is_backward else [])]
        copies = copies_into(convolution_format(call), given)
        per_thread = _PER_THREAD + 256 * self._shape.taps + max(self._x.place, self._y.place)
        return int(
            copies
            + max(source.nbytes * bool(copies), self._largest_stage())
            + (self._threads + 2) * per_thread
        )

    def _largest_stage(self) -> int:
        is_transposed = self._call["transposed"]
        if not self._call.is_backward:
            return self._x_from_y() if is_transposed else self._y_from_x()
        wants_input, wants_weight, wants_bias = self._call["output_mask"]
        of_input = (self._y_from_x() if is_transposed else self._x_from_y()) if wants_input else 0
        held: int = self._call["input"].nbytes if wants_input else 0
        return max(of_input, held + self._weight_gradient() if wants_weight or wants_bias else 0)

    def _y_from_x(self) -> int:
        shape, threads, x, y = self._shape, self._threads, self._x, self._y
        weight = self._blocked_weight(widened=shape.y[1])
        sides = zip(shape.x[2:], shape.padding, shape.stride, strict=True)
        padded = x.place * math.prod(side + 2 * pad + step for side, pad, step in sides)
        if shape.has_direct_forward():
            scratch = self._gathered()
            if self._is_channels_last and shape.x[1] < 16:
                # With few channels, each thread copies the image's rows side by side.
                scratch += threads * min(padded, _CACHE)
            is_read_in_place = shape.has_few_channels and not self._call["transposed"]
            return self._direct(x.size if is_read_in_place else x.blocked, weight + scratch, y, copies=1)
        # The last direct kernel to be tried pads an image for each thread.
        as_one_product = _PRODUCT_BLOCK if shape.is_one_product else 0
        direct = self._direct(x.blocked, weight + threads * max(padded, as_one_product), y, copies=2)
        is_in_pieces = not self._is_channels_last and self._places // threads >= 512
        each = min(self._unfolded, _CACHE) if is_in_pieces else self._unfolded + self._regrouped
        return max(direct, y.size + self._w + max(self._unfolded, threads * each))

    def _x_from_y(self) -> int:
        shape, x, y = self._shape, self._x, self._y
        is_direct = shape.has_direct_input_gradient()
        # The fallback for the strided kernel gathers up to 256 channels, however few there are.
        scratch = self._gathered() * (1 if is_direct else -(-256 * _FLOAT // x.place))
        is_by_rows = shape.is_strided or not is_direct
        if is_by_rows:
            # Each thread pads an image of `y`.
            places = math.prod(side + reach + 1 for side, reach in zip(shape.y[2:], shape.reach, strict=True))
            groups = 1 if shape.is_depthwise else shape.groups
            padded = _FLOAT * places * groups * round_up(shape.y[1] // groups, 16)
            # Where the stride does not divide a row of `x`, it may also stage a row for each step. Whether it
            # takes whole rows or short pieces depends on a model of the processor's caches.
            width, step = shape.x[-1], shape.stride[-1]
            rows = _FLOAT * shape.x[1] * step * (width + step) if width % step else 0
            scratch = max(scratch, self._threads * (padded + rows + _PER_THREAD))
        # A transposed convolution that borrows a gradient's kernel adds its bias in a second result.
        has_own_kernel = is_direct and shape.groups == 1 and self._is_channels_last and not shape.is_strided
        second = 0 if self._call.is_backward or has_own_kernel else x.blocked
        weight = self._blocked_weight(widened=shape.x[1])
        # The kernel that works by rows gives its channels last, which takes one more copy.
        direct = self._direct(y.blocked, weight + scratch + second, x, copies=1 + is_by_rows)
        unfolding = x.size + self._w + second + self._workers() * (self._unfolded + self._regrouped)
        return direct if is_direct else max(direct, unfolding)

    def _weight_gradient(self) -> int:
        shape, threads, x, y = self._shape, self._threads, self._x, self._y
        is_as_groups = self._is_channels_last and shape.may_pad_depthwise_weight_gradient()
        weight = self._padded_groups() if is_as_groups else self._blocked_weight()
        # Threads that share out the images sum gradients of their own, but not so many that these would
        # cost far more to add up than the images cost to read. Groups are shared out first.
        partial_sums = min(
            (threads - 1) * weight, int(math.sqrt(threads) * (x.blocked + y.blocked)) // 2 + 2**20
        )
        if shape.groups > 1:
            partial_sums = min(partial_sums, 2 * threads * self._padded_groups() // shape.groups)
        read = x.blocked
        if shape.has_few_channels:  # AVX2 reads three channels where they lie, and pads fewer to eight
            read = x.size if shape.x[1] == 3 else x.size * 8 // shape.x[1]
        direct = (
            (0 if self._is_channels_last else read + y.blocked) + weight + partial_sums + self._gathered()
        )
        copying_back: int = weight + self._w * (1 + self._is_channels_last + self._call["transposed"])
        if shape.has_direct_weight_gradient():
            return max(direct, copying_back)
        # Each worker that unfolds is given room for four gradients.
        workers = self._workers() if self._places // threads < 256 else 1
        return max(direct, copying_back, self._w + workers * (self._unfolded + self._regrouped + 4 * self._w))

    def _direct(self, read: int, beside: int, made: _Images, copies: int) -> int:
        """A direct kernel's peak, from its input (`read`), weight and scratch (`beside`), and result."""
        if self._is_channels_last:
            return made.size + beside
        return max(read + beside + made.blocked, made.blocked + made.size, (1 + copies) * made.size)

    def _blocked_weight(self, widened: int = 0) -> int:
        """Bytes of the weight in blocks. `widened` output channels may be padded to three or four vectors."""
        shape, block = self._shape, vector_length()
        if shape.is_depthwise:
            is_as_groups = self._is_channels_last and (shape.is_volume or shape.is_dilated)
            return self._padded_groups() if is_as_groups else self._y.place * shape.taps
        made = widened // shape.groups
        if made <= block:
            return self._padded_groups()
        return self._padded_groups() // round_up(made, block) * max(round_up(made, n * block) for n in (3, 4))

    def _padded_groups(self) -> int:
        """The weight, with the channels of each group padded to whole blocks on both sides."""
        shape = self._shape
        sides = (round_up(images[1] // shape.groups, vector_length()) for images in (shape.x, shape.y))
        return _FLOAT * shape.taps * shape.groups * math.prod(sides)

    def _gathered(self) -> int:
        """For a strided 1x1 convolution, each thread first gathers the pixels that are read."""
        shape = self._shape
        return self._threads * self._x.place * math.prod(shape.y[2:]) * (shape.taps == 1 and shape.is_strided)

    def _workers(self) -> int:
        """How many threads may unfold an image each."""
        return self._threads if self._shape.x[0] > 1 or self._shape.groups > 2 else 1
