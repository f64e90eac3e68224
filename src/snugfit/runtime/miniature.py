"""Learns what an optimizer can do by running one of its class, with its options, on two tiny weights."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from snugfit.runtime import internals
from snugfit.runtime.devices import forked_random_state
from snugfit.runtime.rehearsal import bare_step

Group = dict[str, Any]

_STEPS = 3


@contextmanager
def narrowed(optimizer: Optimizer, group: Group, parameter: Tensor) -> Iterator[None]:
    """Have the optimizer know of one parameter only."""
    groups, optimizer.param_groups = optimizer.param_groups, [{**group, "params": [parameter]}]
    try:
        yield
    finally:
        optimizer.param_groups = groups


def takes(optimizer: Optimizer, group: Group, *, sparse: bool) -> bool:
    """Whether a step runs on this kind of gradient."""
    return _trained(optimizer, group, sparse, one_by_one=False) is not None


def is_per_parameter(optimizer: Optimizer, group: Group) -> bool:
    """Whether updating parameters one by one gives the bits of updating them together."""
    for sparse in (False, True):
        if (together := _trained(optimizer, group, sparse, one_by_one=False)) is not None:
            return together == _trained(optimizer, group, sparse, one_by_one=True)
    return False


def _trained(optimizer: Optimizer, group: Group, sparse: bool, one_by_one: bool) -> list[Any] | None:
    """The weights after some steps, or None if they cannot be taken."""
    device = next((p.device for p in group["params"] if not p.is_meta), torch.device("cpu"))
    with (
        internals.no_torch_function(),
        internals.modes_set_aside(),
        torch.inference_mode(False),
        forked_random_state(device),
        warnings.catch_warnings(action="ignore"),
    ):
        numbers = torch.arange(2 * (1 + _STEPS) * 6.0, device=device).sin().view(1 + _STEPS, 2, 2, 3)
        weights = [torch.nn.Parameter(start.clone()) for start in numbers[0]]
        try:
            double = _like(optimizer, group, weights)
            for gradients in numbers[1:]:
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = gradient.to_sparse(1) if sparse else gradient.clone()
                _step(double, one_by_one)
        except Exception:
            return None
        return [weight.tolist() for weight in weights]


def _like(optimizer: Optimizer, group: Group, weights: list[torch.nn.Parameter]) -> Optimizer:
    accepted = inspect.signature(type(optimizer)).parameters
    arguments = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    options = {name: value for name, value in group.items() if name != "param_names"}
    if "lr" in options:
        options["lr"] = 0.1  # a warm-up starts at 0, which would hide any difference
    return type(optimizer)([{**options, "params": weights}], **arguments)


def _step(optimizer: Optimizer, one_by_one: bool) -> None:
    if not one_by_one:
        bare_step(optimizer)
        return
    [group] = optimizer.param_groups
    for weight in reversed(group["params"]):
        with narrowed(optimizer, group, weight):
            bare_step(optimizer)
