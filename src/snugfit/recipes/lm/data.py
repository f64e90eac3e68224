"""Makes batches: from random windows of a text, or from examples that each come once in an epoch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.recipes.lm.examples import Examples
from snugfit.recipes.lm.head import NO_LABEL
from snugfit.recipes.lm.settings import Batching
from snugfit.text.epochs import Epochs
from snugfit.text.packing import Row, RowEpochs
from snugfit.text.windows import Windows
from snugfit.training.display import counted, log
from snugfit.training.task import Batch

_VALIDATION_SEED = 1
_WIDTH_MULTIPLE = 8  # each new shape costs a budget some sizing


class Data(ABC):
    epochs: Epochs
    fingerprint: str
    longest: int  # tokens in a row
    least_length = 16  # a refusal advises no lower --seq-len
    stop_tokens: Sequence[int] = ()  # those that end a reply

    @abstractmethod
    def epochs_for(self, batching: Batching, processes: int, seed: int) -> Epochs: ...

    @abstractmethod
    def batches(self, step: int, random: np.random.Generator) -> list[Batch]:
        """Drawn together and then split, so that an update sees the same text however it is batched."""

    @abstractmethod
    def heaviest_batch(self, rows: int, length: int) -> Batch: ...

    @abstractmethod
    def validation_batches(self) -> list[Batch]:
        """The heaviest comes first."""

    @abstractmethod
    def prompts(self, count: int, random: np.random.Generator) -> list[list[int]]: ...


def _batch(tokens: NDArray[np.int64], trained: NDArray[np.bool_] | bool = True) -> Batch:
    """A token's label is the next token, if that one is trained."""
    labels = np.full_like(tokens, NO_LABEL)
    labels[:, :-1] = np.where(trained, tokens, NO_LABEL)[:, 1:]
    tensors = {"inputs": torch.tensor(tokens), "labels": torch.tensor(labels)}
    return Batch(tensors, targets=int((labels != NO_LABEL).sum()))


def resized(batch: Batch, rows: int, length: int) -> Batch:
    """For an estimate: the first row, cut to this length, this many times, with every token trained."""
    return _batch(batch.tensors["inputs"][:1, :length].repeat(rows, 1).numpy())


class WindowData(Data):
    def __init__(self, windows: Windows, batching: Batching, processes: int, fingerprint: str) -> None:
        self._windows, self._batching = windows, batching
        self._parts = batching.accumulate_gradients * processes
        self.longest, self.fingerprint = windows.length, fingerprint
        self.epochs = self.epochs_for(batching, processes, 0)

    def epochs_for(self, batching: Batching, processes: int, seed: int) -> Epochs:
        step_tokens = batching.rows_in_step(processes) * (batching.seq_len or self.longest)
        return Epochs(math.ceil(sum(map(len, self._windows.chunks)) / step_tokens))

    def batches(self, step: int, random: np.random.Generator) -> list[Batch]:
        tokens = self._windows.draw(self._batching.batch_size * self._parts, random)
        return list(map(_batch, np.split(tokens, self._parts)))

    def heaviest_batch(self, rows: int, length: int) -> Batch:
        return resized(_batch(self._windows.draw(1, np.random.default_rng(0))), rows, length)

    def validation_batches(self) -> list[Batch]:
        random, batching = np.random.default_rng(_VALIDATION_SEED), self._batching
        drawn = (self._windows.draw(batching.val_batch_size, random) for _ in range(batching.val_batch_count))
        return list(map(_batch, drawn))

    def prompts(self, count: int, random: np.random.Generator) -> list[list[int]]:
        return [[int(random.choice(window))] for window in self._windows.draw(count, random)]


class ExampleData(Data):
    epochs: RowEpochs

    def __init__(
        self, examples: Examples, length: int, batching: Batching, processes: int, seed: int
    ) -> None:
        self.examples, self._length, self._batching, self._processes = examples, length, batching, processes
        self.epochs = epochs = self.epochs_for(batching, processes, seed)
        self.longest, self.fingerprint = epochs.length_of(epochs.longest_row), examples.fingerprint
        self.least_length = max(self.least_length, examples.mean_length)
        self.stop_tokens = examples.chat.stop_tokens if examples.chat else ()

    def epochs_for(self, batching: Batching, processes: int, seed: int) -> RowEpochs:
        rows = batching.rows_in_step(processes)
        return RowEpochs(self.examples.spool, rows, batching.seq_len if batching.pack else None, seed)

    def describe(self, is_dry_run: bool) -> None:
        if is_dry_run:
            self.examples.show_each_kind()
        else:
            self.examples.show_first()
        packed = f", packed into {counted(self.epochs.row_count, 'row')}" * self._batching.pack
        log.info("An epoch is %s%s", counted(self.epochs.steps, "step"), packed)

    def batches(self, step: int, random: np.random.Generator) -> list[Batch]:
        batches = self._in_batches(self.epochs[step], self._batching.batch_size)
        # In an epoch's last step, a process with nothing left repeats a batch, which counts for nothing.
        return batches + [replace(batches[-1], targets=0)] * (-len(batches) % self._processes)

    def heaviest_batch(self, rows: int, length: int) -> Batch:
        batch = resized(self._padded([self.epochs.longest_row]), min(rows, self.epochs.row_count), length)
        if self._batching.pack:  # even if the longest row is one example, which needs no mask
            rows, width = batch.tensors["inputs"].shape
            batch.tensors["positions"] = (torch.arange(width) % (width - 1)).repeat(rows, 1)
        return batch

    def validation_batches(self) -> list[Batch]:
        batching, total = self._batching, len(self.examples)
        count = min(total, batching.val_batch_size * batching.val_batch_count)
        if count < total:
            log.info(
                "Validation takes %s of the %s examples: --val_batch_count takes more", count, f"{total:,}"
            )
        chosen = np.random.default_rng(_VALIDATION_SEED).choice(total, count, replace=False)
        return self._in_batches([[number] for number in chosen.tolist()], batching.val_batch_size)

    def prompts(self, count: int, random: np.random.Generator) -> list[list[int]]:
        """Conversations up to their first reply, or the first tokens of texts."""
        drawn = (self.examples[number] for number in random.integers(len(self.examples), size=count).tolist())
        return [ids[: trained.argmax()] for ids, trained in drawn]

    def _in_batches(self, rows: list[Row], size: int) -> list[Batch]:
        rows = sorted(rows, key=self.epochs.length_of, reverse=True)  # like lengths need less padding
        return [self._padded(rows[start : start + size]) for start in range(0, len(rows), size)]

    def _padded(self, rows: list[Row]) -> Batch:
        """Padding follows the examples, so a causal model needs no mask for it."""
        longest = max(map(self.epochs.length_of, rows))
        width = min(self._length, longest + -longest % _WIDTH_MULTIPLE)
        tokens, trained = np.zeros((len(rows), width), np.int64), np.zeros((len(rows), width), np.bool_)
        positions = np.tile(np.arange(width), (len(rows), 1))
        for place, row in enumerate(rows):
            start = 0
            for ids, marks in map(self.examples.__getitem__, row):
                tokens[place, start : start + len(ids)], trained[place, start : start + len(ids)] = ids, marks
                positions[place, start:] = np.arange(width - start)
                start += len(ids)
        batch = _batch(tokens, trained)
        if any(len(row) > 1 for row in rows):  # transformers masks attention where positions start again
            batch.tensors["positions"] = torch.tensor(positions)
        return batch


def with_noise(batches: list[Batch], chance: float, words: int, random: np.random.Generator) -> list[Batch]:
    """Replaces input tokens by random ones, and leaves the labels."""
    inputs = [batch.tensors["inputs"] for batch in batches]
    sizes = [each.numel() for each in inputs]
    noise = torch.tensor(random.integers(words, size=sum(sizes))).split(sizes)
    is_replaced = torch.tensor(random.random(sum(sizes)) < chance).split(sizes)
    return [
        replace(batch, tensors=batch.tensors | {"inputs": new.view_as(old).where(mask.view_as(old), old)})
        for batch, old, new, mask in zip(batches, inputs, noise, is_replaced, strict=True)
    ]
