"""A frozen head in bf16 for a model that computes in another type.

A budget tiles the logits by rows, and each tile needs the whole weight. Widened to fp32, that one tensor can
outweigh all the quantized layers. So this head works through the vocabulary a slice at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.recipes.lm.frozen import FrozenLinear, computing_dtype, frozen_linear
from snugfit.recipes.lm.token_rows import TokenRows
from snugfit.runtime.pytorch.internals import version

NO_LABEL = -100
_MOST_WORDS, _MOST_ELEMENTS = 2048, 2**22  # in a slice of the weight


class FrozenHead(FrozenLinear):
    """It keeps the parameter that it is given, which may be the embedding's too."""

    _is_bypassed = False

    def _narrow(self, weight: Tensor) -> list[Tensor]:
        return [weight]

    def is_narrower_than(self, inputs: Tensor) -> bool:
        return bool(computing_dtype(inputs) != self.stored[0].dtype)

    def forward(self, input: Tensor) -> Tensor:
        if self._is_bypassed:
            return input
        are_logits_smaller_than_weight = input.numel() < self.in_features**2
        if self.is_narrower_than(input) and are_logits_smaller_than_weight:
            return torch.cat(list(self._slices_of_logits(input)), dim=-1)
        return functional.linear(input, self.stored[0].to(computing_dtype(input)), self.bias)

    def _slices_of_logits(self, hidden: Tensor) -> Iterator[Tensor]:
        words = max(1, min(_MOST_WORDS, _MOST_ELEMENTS // self.in_features))
        for start in range(0, self.out_features, words):
            bias = None if self.bias is None else self.bias[start : start + words]
            yield frozen_linear(hidden, self.widen, [self.stored[0][start : start + words]], bias)

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """The model then gives its last hidden states as its logits."""
        self._is_bypassed = True
        try:
            yield
        finally:
            self._is_bypassed = False

    def has_last_word(self, logits_of_model: Callable[[], Tensor]) -> bool:
        """Whether the model returns this layer's result as it is. Some scale it or cap it first."""
        results: list[tuple[Tensor, int]] = []
        with self.register_forward_hook(lambda _, __, result: results.append((result, version(result)))):
            logits = logits_of_model()
        return len(results) == 1 and logits is results[0][0] and version(logits) == results[0][1]

    def cross_entropy(self, hidden: Tensor, labels: Tensor, trained: TokenRows | None) -> Tensor:
        """The mean over the rows that have a label."""
        rows = (labels != NO_LABEL).nonzero().squeeze(1)
        hidden, labels = hidden.index_select(0, rows), labels.index_select(0, rows)
        wanted = (hidden.float() * self.stored[0].index_select(0, labels).float()).sum(1)
        if self.bias is not None:
            wanted = wanted + self.bias.index_select(0, labels)
        if trained is not None:
            changes = functional.linear(hidden, trained.of_head)
            wanted = wanted + (changes * trained.one_hot.index_select(0, labels)).sum(1)
        totals, start = [], 0
        for logits in self._slices_of_logits(hidden):
            words = range(start, start := start + logits.shape[1])
            if trained is not None and any(token in words for token in trained.tokens):
                logits = logits + functional.linear(changes, trained.one_hot[words.start : words.stop])
            totals.append(logits.float().logsumexp(1))
            del logits  # it would last while the next slice is computed
        return torch.mean(torch.stack(totals).logsumexp(0) - wanted)
