"""Running a random operator so that a replay draws the same numbers and disturbs no stream."""

from typing import Any

import torch

from snugfit.runtime import devices
from snugfit.runtime.operators import Args, Kwargs, Operator
from snugfit.runtime.tensors import unobserved


def generator_for(
    operator: Operator, args: Args, kwargs: Kwargs, device: torch.device
) -> torch.Generator | None:
    explicit: torch.Generator | None = operator.argument("generator", args, kwargs)
    return explicit or devices.default_generator(device)


def draw(
    operator: Operator, args: Args, kwargs: Kwargs, generator: torch.Generator
) -> tuple[Any, torch.Generator]:
    """Run the call for the first time. Returns its result and the state that it started from."""
    start = generator.clone_state()
    if "generator" not in operator.positions:
        return operator.func(*args, **kwargs), start
    # Drawing from a private generator means that a loader thread cannot slip in between state and draw.
    private = start.clone_state()
    args, kwargs = operator.with_argument("generator", private, args, kwargs)
    result = operator.func(*args, **kwargs)
    with unobserved():
        if torch.equal(generator.get_state(), start.get_state()):
            generator.set_state(private.get_state())
    return result, start


def redraw(operator: Operator, args: Args, kwargs: Kwargs, start: torch.Generator) -> Any:
    if "generator" in operator.positions:
        args, kwargs = operator.with_argument("generator", start.clone_state(), args, kwargs)
        return operator.func(*args, **kwargs)
    generator = devices.default_generator(start.device)
    assert generator is not None
    present = generator.get_state()
    try:
        generator.set_state(start.get_state())
        return operator.func(*args, **kwargs)
    finally:
        generator.set_state(present)
