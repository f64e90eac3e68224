"""Recognises the calls that multiply hidden states by a matrix with a vector for each class."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Hidden states, weight, bias, and the weight's dimension that counts classes. None of them is checked yet.
Factors = tuple[Any, Any, Any, int]

_EINSUM = re.compile(r"(?P<rows>\.\.\.|\w+)(?P<width>\w),(?P<weight>\w\w)->(?P=rows)(?P<classes>\w)")


def _linear(input: Any, weight: Any, bias: Any = None) -> Factors:
    return input, weight, bias, 0


def _matmul(*args: Any, **kwargs: Any) -> Factors | None:
    return None if kwargs or len(args) != 2 else (args[0], args[1], None, 1)


def _mm(*args: Any, **kwargs: Any) -> Factors | None:
    return _matmul(*args, **kwargs) if args and args[0].dim() == 2 else None


def _einsum(equation: Any, *operands: Any) -> Factors | None:
    match = _EINSUM.fullmatch(equation.replace(" ", "")) if isinstance(equation, str) else None
    if match is None or len(operands) != 2:
        return None
    rows, width, weight, classes = match.groups()
    letters = rows.strip(".") + width + classes
    is_projection = len(set(letters)) == len(letters) and set(weight) == {width, classes}
    if not is_projection or (rows != "..." and operands[0].dim() != len(rows) + 1):
        return None
    return operands[0], operands[1], None, weight.index(classes)


PRODUCTS: dict[Any, Callable[..., Factors | None]] = {
    functional.linear: _linear,
    torch.einsum: _einsum,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), _mm),
}
