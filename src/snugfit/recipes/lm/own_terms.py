"""The terms that a model adds to the cross-entropy in its own loss, such as the balance of its experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from transformers import PreTrainedModel

from snugfit.recipes.lm.head import NO_LABEL


def run_with_own_terms(model: PreTrainedModel, labels: Tensor, **inputs: Any) -> Any:
    """The model's output. Its `loss` has only those terms, or is None if they cannot be separated."""
    zeros: list[Tensor] = []

    def no_cross_entropy(*_: Any, **__: Any) -> Tensor:
        zeros.append(torch.zeros((), device=labels.device))
        return zeros[-1]

    def without_mask(_: Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Attention needs no mask for padding at the end, and a mask would join packed examples."""
        return args, {name: None if value is mask else value for name, value in kwargs.items()}

    # Each row ends with a trained token, so padding is what follows the place after the last label.
    precedes_label = (labels != NO_LABEL).flip(1).cumsum(1).flip(1) > 0
    mask = functional.pad(precedes_label[:, :-1], (1, 0), value=True).long()
    usual, model.loss_function = model.loss_function, no_cross_entropy
    try:
        with model.get_decoder().register_forward_pre_hook(without_mask, with_kwargs=True):
            output = model(labels=labels, attention_mask=mask, **inputs)
    finally:
        model.loss_function = usual
    if not zeros:
        output.loss = None
    return output
