"""Runs a causal language model on a piece of a batch, in either layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from transformers import PreTrainedModel

from snugfit.recipes.lm.attention import Segment, attending_by_segment
from snugfit.recipes.lm.layout import NO_LABEL


def run(
    model: PreTrainedModel,
    inputs: Tensor,
    labels: Tensor | None = None,
    *,
    positions: Tensor | None = None,
    places: Tensor | None = None,
    segments: Sequence[Segment] = (),
) -> Any:
    """The model's output. With labels, its `loss` has only what the model adds to the cross-entropy.

    A row of segments has logits only at its `places`.
    """
    given: dict[str, Any] = {"input_ids": inputs, "use_cache": False}
    if not segments:
        return model(**given) if labels is None else _padded_with_own_terms(model, labels, **given)
    # With no mask, transformers would look for examples where the positions start again.
    given |= {"position_ids": positions, "attention_mask": torch.ones_like(inputs), "logits_to_keep": places}
    with attending_by_segment(segments):
        return model(**given) if labels is None else _without_cross_entropy(model, labels, **given)


def _padded_with_own_terms(model: PreTrainedModel, labels: Tensor, **inputs: Any) -> Any:
    """A term such as the balance of experts must leave out the padding, and so needs a mask."""

    def without_mask(_: Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Attention needs no mask for padding at the end, and is faster without one."""
        return args, {name: None if value is mask else value for name, value in kwargs.items()}

    # Each row ends with a trained token, so padding is what follows the place after the last label.
    precedes_label = (labels != NO_LABEL).flip(1).cumsum(1).flip(1) > 0
    mask = functional.pad(precedes_label[:, :-1], (1, 0), value=True).long()
    with model.get_decoder().register_forward_pre_hook(without_mask, with_kwargs=True):
        return _without_cross_entropy(model, labels, attention_mask=mask, **inputs)


def _without_cross_entropy(model: PreTrainedModel, labels: Tensor, **inputs: Any) -> Any:
    """The output's `loss` is None if the model's own terms cannot be separated."""
    zeros: list[Tensor] = []

    def no_cross_entropy(*_: Any, **__: Any) -> Tensor:
        zeros.append(torch.zeros((), device=labels.device))
        return zeros[-1]

    usual, model.loss_function = model.loss_function, no_cross_entropy
    try:
        output = model(labels=labels, **inputs)
    finally:
        model.loss_function = usual
    if not zeros:
        output.loss = None
    return output
