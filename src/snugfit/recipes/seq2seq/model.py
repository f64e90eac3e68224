"""A bidirectional LSTM encoder, and an LSTM decoder with the attention of Luong et al., 2015."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.recipes.seq2seq.settings import Sizes
from snugfit.recipes.translation.translator import ABSENT, shifted
from snugfit.text.words import BOS, PAD


class AttentionRNN(nn.Module):
    def __init__(self, sizes: Sizes, source_words: int, target_words: int, dropout: float) -> None:
        super().__init__()
        embedding, hidden = sizes.embedding_size, sizes.hidden_size
        self.source_embedding = nn.Embedding(source_words, embedding)
        self.target_embedding = nn.Embedding(target_words, embedding)
        # Two layers in place of a bidirectional one, which would need packing, and so lengths on the CPU.
        self.rightward = nn.LSTM(embedding, hidden, batch_first=True)
        self.leftward = nn.LSTM(embedding, hidden, batch_first=True)
        self.keys = nn.Linear(2 * hidden, hidden, bias=False)
        self.cell = nn.LSTMCell(embedding + hidden, hidden)
        self.attention = nn.Linear(3 * hidden, hidden, bias=False)
        self.output = nn.Linear(hidden, target_words)
        self.dropout = nn.Dropout(dropout)
        for table in (self.source_embedding, self.target_embedding):
            nn.init.xavier_uniform_(table.weight)

    def forward(self, sources: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy, summed over each sentence and averaged over the batch."""
        vectors, _ = self.follow(sources, targets)
        logits = self.output(vectors.flatten(0, 1))
        return functional.cross_entropy(logits, targets.flatten(), reduction="sum") / len(targets)

    def follow(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The attention vectors and each step's weights, when the decoder is fed the true words."""
        decoder = RecurrentDecoder(self, sources)
        words = self.dropout(self.target_embedding(shifted(targets, BOS, PAD)))
        vectors, weights = zip(*map(decoder.step, words.unbind(1)), strict=True)
        return torch.stack(vectors, 1), list(weights)

    def encode(self, sources: Tensor) -> Tensor:
        is_word = sources != ABSENT
        words = self.dropout(self.source_embedding(sources.clamp(min=PAD)))
        places = torch.arange(sources.shape[1], device=sources.device)
        # Each sentence is reversed within its own length, so that neither direction reads padding first.
        mirror = torch.where(is_word, is_word.sum(1, keepdim=True) - 1 - places, places)[..., None]
        with torch.autocast("cpu", enabled=False):  # on many processors, oneDNN has no 16-bit LSTM
            rightward = self.rightward(words)[0]
            leftward = self.leftward(words.gather(1, mirror.expand_as(words)))[0]
        return torch.cat([rightward, leftward.gather(1, mirror.expand_as(leftward))], -1)


class RecurrentDecoder:
    """The state of decoding. A sentence's rows share its memory."""

    def __init__(self, model: AttentionRNN, sources: Tensor) -> None:
        self._model = model
        self._memory = model.dropout(model.encode(sources))  # sentences, words, 2 x hidden
        self._keys = model.keys(self._memory).mT
        self._is_padding = (sources == ABSENT)[:, None]
        self._vector = self._memory.new_zeros(len(sources), model.cell.hidden_size)
        self._state = (self._vector, self._vector)

    def step(self, words: Tensor) -> tuple[Tensor, Tensor]:
        model = self._model
        output, _ = self._state = model.cell(torch.cat([words, self._vector], -1), self._state)
        scores = output.unflatten(0, (len(self._keys), -1)) @ self._keys
        weights = scores.masked_fill(self._is_padding, -math.inf).softmax(-1)
        context = (weights @ self._memory).flatten(0, 1)
        self._vector = model.dropout(model.attention(torch.cat([output, context], -1)))
        return self._vector, weights.flatten(0, 1)

    def advance(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self._model.output(self.step(self._model.target_embedding(tokens))[0])
        return logits

    def keep(self, rows: Tensor, sentences: Tensor | None) -> None:
        self._vector, self._state = self._vector[rows], (self._state[0][rows], self._state[1][rows])
        if sentences is not None:
            self._memory, self._keys = self._memory[sentences], self._keys[sentences]
            self._is_padding = self._is_padding[sentences]
