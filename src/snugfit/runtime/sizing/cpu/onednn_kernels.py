"""Which kernels oneDNN has on x86 for a convolution in single precision.

A direct kernel works on channels in blocks of one vector's length. Where there is none, oneDNN unfolds the
image for a matrix product. The answers here are cautious: "no" means that either may run.
"""

import functools
import math
from dataclasses import dataclass

import torch

from snugfit.runtime.pytorch import internals


@functools.cache
def vector_length() -> int:
    """Floats in oneDNN's vectors. It can be held to AVX2 on any processor, and then refuses bfloat16."""
    probe = torch.empty(2, 2, 4, 4, dtype=torch.bfloat16, device="cpu")
    backend = internals.convolution_backend(probe, probe, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    return 16 if backend == "Mkldnn" else 8


def _has_avx512() -> bool:
    return vector_length() == 16 and torch.backends.cpu.get_cpu_capability() == "AVX512"


@dataclass(frozen=True)
class Shape:
    """An ordinary convolution of `x` into `y`. A transposed one is the same with `y` as its input."""

    x: torch.Size
    y: torch.Size
    kernel: torch.Size
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @property
    def reach(self) -> list[int]:
        """The distance from the kernel's first element to its last, along each side."""
        return [step * (size - 1) for step, size in zip(self.dilation, self.kernel, strict=True)]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.x[1] == self.y[1]

    @property
    def is_strided(self) -> bool:
        return max(self.stride) > 1

    @property
    def is_dilated(self) -> bool:
        return max(self.dilation) > 1

    @property
    def is_volume(self) -> bool:
        return len(self.kernel) == 3

    @property
    def has_few_channels(self) -> bool:
        """Whether `x` has at most three channels, for which oneDNN has kernels that do not pad them."""
        return self.x[1] <= 3 and self.groups == 1 and self.taps > 1

    @property
    def is_one_product(self) -> bool:
        """A large kernel that covers the whole image is run as a linear layer."""
        return self.kernel == self.x[2:] and not any(self.padding) and self.taps > 27

    def has_direct_forward(self) -> bool:
        if not self._is_ordinary(block=8) or (self.is_depthwise and self.is_volume):
            return False
        return max(self.padding) <= self._most_padding() and (max(self.kernel) <= 7 or not any(self.padding))

    def has_direct_input_gradient(self) -> bool:
        if not self._is_ordinary(block=8) or (self.is_depthwise and (self.is_volume or self.is_dilated)):
            return False
        if self.is_dilated:
            overhang = max(reach - pad for reach, pad in zip(self.reach, self.padding, strict=True))
            return not self.is_strided and overhang <= self._most_padding()
        return max(self.kernel) <= 7 or (self.is_strided and self.groups == 1)

    def has_direct_weight_gradient(self) -> bool:
        is_centred, has_whole_blocks = self._is_centred(), _has_avx512() and self.x[1] >= 16
        # AVX-512 lets a small kernel hang over the edge of a plane that is smaller still.
        is_small = max(self.reach) <= 2 and not self.is_volume
        overhang = min(self.padding) if has_whole_blocks and is_centred and is_small else 0
        if not self._is_ordinary(vector_length(), overhang) or self.is_depthwise or max(self.kernel) > 7:
            return False
        if self.is_dilated:
            is_plane = not self.is_strided and not self.is_volume
            return has_whole_blocks and is_centred and is_plane and max(self.padding) <= self._most_padding()
        if self.is_volume:
            return (has_whole_blocks and is_centred) or not (any(self.padding) or self.is_strided)
        return True

    def may_pad_depthwise_weight_gradient(self) -> bool:
        """With channels last, what the depthwise kernel declines is run as groups of one channel each."""
        if not self.is_depthwise:
            return False
        if vector_length() == 8 and self.kernel[-2] > self.x[-2]:
            return False  # AVX2 unfolds then
        is_small = max(self.stride) <= min(self.kernel) and max(self.kernel) <= 3
        return (
            not (is_small and self._is_centred() and self._is_ordinary(1))
            or self.is_dilated
            or self.is_volume
        )

    def _is_centred(self) -> bool:
        return all(2 * pad <= reach for pad, reach in zip(self.padding, self.reach, strict=True))

    def _is_ordinary(self, block: int, overhang: int = 0) -> bool:
        """Whether the kernel lies well inside the image, and each group fills whole blocks of channels."""
        sides = zip(self.padding, self.reach, self.x[2:], strict=True)
        if self.is_one_product or not all(pad <= reach < side + overhang for pad, reach, side in sides):
            return False
        if self.groups == 1 or self.is_depthwise:
            return True
        return max(self.kernel) <= 3 and all(
            shape[1] // self.groups % block == 0 for shape in (self.x, self.y)
        )

    def _most_padding(self) -> int:
        """The padding has to lie within the places of a row that a kernel holds in registers."""
        return 8 if _has_avx512() and self.groups == 1 and min(self.x[1], self.y[1], self.y[-1]) >= 16 else 3
