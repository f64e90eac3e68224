"""A call whose memory is being predicted."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.runtime import internals
from snugfit.runtime.operators import Args, Kwargs, Operator
from snugfit.runtime.tensors import size_in_bytes

INDEX = 8  # bytes


@dataclass
class Call:
    operator: Operator
    args: Args
    kwargs: Kwargs
    inputs: list[Tensor]
    outputs: list[Tensor]  # on the meta device
    device: torch.device

    def __getitem__(self, name: str) -> Any:
        return self.operator.argument(name, self.args, self.kwargs)

    @property
    def input_bytes(self) -> int:
        return sum(map(size_in_bytes, self.inputs))

    @property
    def output_bytes(self) -> int:
        return sum(map(size_in_bytes, self.outputs))

    @property
    def is_half(self) -> bool:
        return any(tensor.dtype in (torch.bfloat16, torch.float16) for tensor in self.inputs)

    @property
    def is_backward(self) -> bool:
        return self.operator.name.endswith("backward")


def wide(tensor: Tensor) -> int:
    """Its size in at least single precision, which kernels compute in."""
    return tensor.numel() * max(4, tensor.element_size())


def compact_copies(call: Call) -> int:
    """Most kernels start by making their inputs contiguous."""
    return sum(size_in_bytes(tensor) for tensor in call.inputs if not tensor.is_contiguous())


def padded_shape(tensor: Tensor) -> list[int]:
    if not tensor.is_nested:
        return list(tensor.shape)
    shapes = internals.nested_shapes(tensor)
    return [len(shapes), *map(max, zip(*shapes, strict=True))]
