"""`embeddings train`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from snugfit.errors import InputError
from snugfit.recipes.embeddings.adagrad import Adagrad
from snugfit.recipes.embeddings.data import Reader
from snugfit.recipes.embeddings.model import WindowRanker
from snugfit.recipes.embeddings.settings import RECIPE, SHAPE, Shape, TrainSettings
from snugfit.recipes.embeddings.stored import VOCABULARY, vocabulary_and_shape
from snugfit.recipes.embeddings.vector_files import FILE_NAME, write_text
from snugfit.recipes.embeddings.vectors import Vectors
from snugfit.recipes.embeddings.vocabulary import MARKS, Vocabulary
from snugfit.recipes.embeddings.windows import Ids, WindowEpochs
from snugfit.training import loop
from snugfit.training.checkpoints import Checkpoint
from snugfit.training.display import Display, log
from snugfit.training.restoring import require_same, require_same_vocabulary
from snugfit.training.run_folder import Start
from snugfit.training.settings import RunSettings
from snugfit.training.task import Batch, Task

_MOST_VALIDATED = 100_000  # windows
_VALIDATION_SEED = 1
_SAMPLES, _NEIGHBORS_SHOWN, _WORDS_SAMPLED = 3, 8, 2000
_ROWS_WRITTEN_AT_ONCE = 1024


def train(settings: TrainSettings, run: RunSettings, display: Display) -> int:
    def make_task(start: Start, processes: int) -> Embeddings:
        return Embeddings(settings, run, start.checkpoint, processes, display)

    return loop.train(f"{RECIPE} train", make_task, run, display)


class Embeddings(Task):
    model: WindowRanker
    epochs: WindowEpochs
    unit = "windows"
    has_uniform_steps = True
    memory_advice = "a higher --budget, or a lower --batch-size, --vocab-size or --word-embedding-size"

    def __init__(
        self,
        settings: TrainSettings,
        run: RunSettings,
        checkpoint: Checkpoint | None,
        processes: int,
        display: Display,
    ) -> None:
        self._settings, self._step_windows = settings, settings.batch_size * processes
        reader = Reader(settings, run.out, display)
        corpus = reader.corpus(settings.corpus)
        held_out = None if settings.validation_file is None else reader.corpus(settings.validation_file)
        vocabulary, shape = reader.given_vocabulary(), replace(SHAPE, **settings.shape)
        if checkpoint is not None:
            vocabulary, shape = _as_before(checkpoint, vocabulary, settings)
        if not shape.left_context + shape.right_context:
            raise InputError(
                "--left-context and --right-context are both 0, which leaves nothing to learn from"
            )
        vocabulary = vocabulary or reader.build_vocabulary(corpus)
        self._words, self.files = vocabulary.words, {VOCABULARY: vocabulary.as_text()}
        self._columns = [*range(shape.left_context + 1 + shape.right_context)]
        self._columns.append(self._columns.pop(shape.left_context))  # the centre comes last
        self.epochs = reader.epochs(corpus, vocabulary, shape, self._step_windows, run.seed)
        self.data_fingerprint = self.epochs.windows.fingerprint
        self._noise = ((self.epochs.occurrences + 1.0) ** settings.noise_exponent).cumsum()
        self.validation_batches = []
        if held_out is not None:
            self._hold_out(reader.epochs(held_out, vocabulary, shape, settings.batch_size, _VALIDATION_SEED))
        self.best_by = "val_loss" if settings.keeps_best else None
        self.model = WindowRanker(len(self._words), shape)
        self.settings = asdict(settings) | {"vocabulary": settings.vocabulary and str(settings.vocabulary)}
        self.settings |= asdict(shape)
        del self.settings["shape"]

    def _hold_out(self, epochs: WindowEpochs) -> None:
        random = np.random.default_rng(_VALIDATION_SEED)
        steps = min(epochs.steps, math.ceil(_MOST_VALIDATED / self._settings.batch_size))
        self.validation_batches = [self._batch(epochs.batch(step + 1), random) for step in range(steps)]
        if steps < epochs.steps:
            log.info("Validation uses %s of them", f"{steps * self._settings.batch_size:,}")

    def in_steps(self, settings: RunSettings) -> RunSettings:
        limit, period = (
            examples and math.ceil(examples / self._step_windows)
            for examples in (self._settings.examples_limit, self._settings.validation_examples)
        )
        steps = min(filter(None, (settings.steps, limit and self.epochs.step_after(limit))), default=None)
        return super().in_steps(replace(settings, steps=steps, val_every=period or settings.val_every))

    def epochs_under(self, config: Mapping[str, Any]) -> WindowEpochs:
        size = config["batch_size"] * config["processes"]
        return WindowEpochs(self.epochs.windows, size, config["seed"], lambda done, total: None)

    def make_optimizer(self) -> Optimizer:
        groups = [{"params": [self.model.vectors.weight], "rate_factor": 1.0}]
        for layer in self.model.layers:
            weight, *bias = layer.parameters()
            factor = 1 / weight.shape[1] if self._settings.fan_in else 1.0
            groups.append({"params": [weight, *bias], "rate_factor": factor})
        kind = torch.optim.SGD if self._settings.optimizer == "sgd" else Adagrad
        return kind(groups, lr=self._settings.learning_rate)

    def learning_rate(self, step: int) -> float:
        if self._settings.linear_decay and self.last_step:
            return self._settings.learning_rate * (1 - (step - 1) / self.last_step)
        return self._settings.learning_rate

    def batches(self, step: int, random: np.random.Generator, processes: int) -> list[Batch]:
        return [self._batch(part, random) for part in np.split(self.epochs.batch(step), processes)]

    def _batch(self, windows: Ids, random: np.random.Generator) -> Batch:
        false_centres = self._noise.searchsorted(random.uniform(0, self._noise[-1], (len(windows), 1)))
        ids = np.concatenate([windows[:, self._columns], false_centres], 1)
        return Batch({"ids": torch.from_numpy(np.ascontiguousarray(ids))}, len(windows))

    def samples(self, random: np.random.Generator, tick: Callable[[], None]) -> list[str]:
        """Among the first words only, so that it costs the same with any vocabulary."""
        rows = self.model.vectors.weight.detach()[len(MARKS) :][:_WORDS_SAMPLED].tolist()
        if not rows:
            return []
        vectors = Vectors(self._words[len(MARKS) :][: len(rows)], np.array(rows, dtype=np.float32))
        lines = (
            f"{vectors.words[row]}: {' '.join(word for word, _ in vectors.neighbors(row, _NEIGHBORS_SHOWN))}"
            for row in random.choice(len(rows), min(len(rows), _SAMPLES), replace=False)
        )
        return ["\n".join(lines)]

    def export(self, folder: Path) -> None:
        folder.mkdir()
        table = self.model.vectors.weight.detach()
        rows = (row for part in table.split(_ROWS_WRITTEN_AT_ONCE) for row in part.tolist())
        write_text(folder / FILE_NAME, self._words, table.shape[1], rows)
        (folder / VOCABULARY).write_text(self.files[VOCABULARY], encoding="utf-8", newline="\n")


def _as_before(
    checkpoint: Checkpoint, given: Vocabulary | None, settings: TrainSettings
) -> tuple[Vocabulary, Shape]:
    """A run keeps the vocabulary and shape that it began with, since its weights mean nothing with others."""
    vocabulary, shape = vocabulary_and_shape(checkpoint)
    if given is not None:
        require_same_vocabulary(checkpoint.path, vocabulary.as_text(), given.as_text(), settings.vocabulary)
    require_same(checkpoint.path, asdict(shape), settings.shape)
    log.info("The vocabulary is that of %s", checkpoint.path)
    return vocabulary, shape
