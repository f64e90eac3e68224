"""Trains the rows of the frozen embeddings and head for tokens that the model has never seen.

A base model has rows for a chat template's tokens, but they are nearly equal to each other, so no adapter
below the head can make it choose one. PEFT's layer for such rows copies the whole matrix in each step, and
computes its whole gradient. This one adds a product of rank `len(ids)`, which a budget can tile.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from snugfit.training.pieces import release

NAME = "token_rows"  # of the module, in the model that it is attached to
_ELEMENTS_AT_ONCE = 2**20
# A row is untrained if another one, or the origin, is nearer than this share of its median distance to the
# others. The end of a turn in SmolLM2-135M has 0.016, and in its instruction-tuned version 0.15.
_TWIN_DISTANCE = 0.05


def untrained_among(ids: Collection[int], head: Tensor) -> set[int]:
    if not (ids := list(ids)):
        return set()
    rows, parts = head.detach()[ids].float(), []
    for part in head.detach().split(max(1, _ELEMENTS_AT_ONCE // head.shape[1])):
        parts.append(torch.cdist(rows, part.float()))
        release(part)
    distances = torch.cat(parts, dim=1)
    nearest = torch.minimum(distances.kthvalue(2).values, rows.norm(dim=1))  # the first is the row itself
    is_untrained = nearest < _TWIN_DISTANCE * distances.median(1).values
    return {id for id, found in zip(ids, is_untrained.tolist(), strict=True) if found}


class TokenRows(nn.Module):
    """What training has added to those rows. Tied embeddings have one change for both of their uses."""

    ids: Tensor
    one_hot: Tensor

    def __init__(self, ids: Sequence[int], embedding: Tensor, head: Tensor) -> None:
        super().__init__()
        self.tokens, self.is_tied = list(ids), head is embedding
        self.of_inputs = nn.Parameter(torch.zeros(len(ids), embedding.shape[1]))
        self.of_head = self.of_inputs if self.is_tied else nn.Parameter(torch.zeros(len(ids), head.shape[1]))
        self.register_buffer("ids", torch.tensor(self.tokens), persistent=False)
        self.register_buffer(
            "one_hot", (torch.arange(len(head))[:, None] == self.ids).float(), persistent=False
        )

    def attach(self, model: PreTrainedModel) -> None:
        model.add_module(NAME, self)
        self._hooks = [
            model.get_input_embeddings().register_forward_hook(self._change_vectors),
            model.get_output_embeddings().register_forward_hook(self._change_logits),
        ]

    def detach_from(self, model: PreTrainedModel) -> None:
        delattr(model, NAME)
        for hook in self._hooks:
            hook.remove()

    def _change_vectors(self, embedding: nn.Module, inputs: tuple[Tensor], vectors: Tensor) -> Tensor:
        scale: Any = getattr(embedding, "embed_scale", 1)  # some embeddings multiply their rows
        return vectors + (inputs[0][..., None] == self.ids).float() @ (self.of_inputs * scale)  # type: ignore[no-any-return]

    def _change_logits(self, head: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        if logits is inputs[0]:  # the head is bypassed, and adds the change when it computes the loss
            return logits
        return logits + functional.linear(functional.linear(inputs[0], self.of_head), self.one_hot)
