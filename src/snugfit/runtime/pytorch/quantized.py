"""Finds the tensors that a quantized layer keeps outside its parameters and buffers, such as its scales."""

from collections.abc import Collection, Iterator

from torch import Tensor
from torch.nn import Module, Parameter

# bitsandbytes has the scales of its scales in `weight.quant_state.state2.absmax`.
_DEEPEST_ATTRIBUTE = 3


def is_packed(weight: Tensor) -> bool:
    """Packed bytes may be stored under a floating dtype, and then have a class of their own."""
    return not weight.requires_grad and not (type(weight) is Parameter and weight.is_floating_point())


def _attached_to(owner: object, depth: int) -> Iterator[Tensor]:
    for name, value in getattr(owner, "__dict__", {}).items():
        if name.startswith("_") or callable(value):  # which leaves out modules, classes and functions
            continue
        if isinstance(value, Tensor):
            yield value
        elif depth > 1:
            yield from _attached_to(value, depth - 1)


def scales_of(models: Collection[Module]) -> list[Tensor]:
    """What the models' packed weights, and the layers that own them, have among their attributes."""
    found: dict[Tensor, None] = {}
    for module in (module for model in models for module in model.modules()):
        if packed := [weight for weight in module.parameters(recurse=False) if is_packed(weight)]:
            for owner in (module, *packed):
                found.update(dict.fromkeys(_attached_to(owner, _DEEPEST_ATTRIBUTE)))
    return [tensor for tensor in found if not tensor.requires_grad]
