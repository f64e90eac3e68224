"""What a recipe gives the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from snugfit.text.epochs import Epochs
from snugfit.training.ranks import Ranks
from snugfit.training.settings import RunSettings

# Opens a block of the budget, with no gradients and in the run's precision.
Guard = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Batch:
    tensors: dict[str, Tensor]
    targets: int  # how many predictions its loss is the mean of
    details: dict[str, Any] = field(default_factory=dict)  # what else its loss is given

    def on(self, device: torch.device) -> dict[str, Any]:
        return {name: tensor.to(device) for name, tensor in self.tensors.items()} | self.details


class Remedy(NamedTuple):
    flags: str
    make_task: Callable[[], "Task"]  # the task with those flags added, and its model on the meta device


class Task(ABC):
    settings: dict[str, Any]  # stored with the run, as JSON
    model: Module
    validation_batches: list[Batch]
    memory_advice: str  # the flags that make a step smaller
    epochs: Epochs
    data_fingerprint: str  # of the training data's contents, so that a run resumes only on the same data

    unit = "tokens"  # what a batch's `targets` counts
    files: Mapping[str, str] = {}  # text that gives the weights their meaning, stored in each checkpoint
    last_step: int | None = None  # set by `in_steps`
    clip_norm = 0.0  # the greatest norm of all gradients together, if positive
    best_by: str | None = None  # the validation figure that picks the model for `best/`
    new_weights: str | None = None  # weights with this prefix are absent from the run's starting checkpoint
    stores_frozen_weights = True  # in its checkpoints
    validates_on_training_set = False
    has_uniform_steps = False  # its batches' shapes decide every call of an update, and every dense size
    uses_autograd = True  # otherwise it has an `update` of its own, and needs one process and no budget

    def load(self, sharded_over: Ranks | None = None) -> None:  # noqa: B027
        """Give `model` its weights, if it began on the meta device. A sharded run asks again, to export."""

    @abstractmethod
    def make_optimizer(self) -> Optimizer: ...

    def in_steps(self, settings: RunSettings) -> RunSettings:
        """The settings with the run's last step, where that is given in epochs or the task's own unit."""
        epochs = settings.epochs and self.epochs.step_after(settings.epochs * self.epochs.steps)
        self.last_step = min(filter(None, (settings.steps, epochs)), default=None)
        return replace(settings, steps=self.last_step)

    @abstractmethod
    def epochs_under(self, config: Mapping[str, Any]) -> Epochs:
        """The data as a stored run's flags dealt it, to find the position of a checkpoint that has none."""

    def learning_rate(self, step: int) -> float | None:
        """None leaves the optimizer's own. A parameter group may have a `rate_factor` to multiply it by."""
        return None

    def batches(self, step: int, random: np.random.Generator, processes: int) -> Sequence[Batch]:
        """The batches of one update, an equal number for each process, which take them in turn.

        They may depend on the arguments and `epochs` alone, or a run would not resume.
        """
        return []

    def update(self, step: int, random: np.random.Generator, optimizer: Optimizer) -> tuple[float, int]:
        """Take a step without autograd. Gives its loss, and how many of the task's units it trained on."""
        raise NotImplementedError

    def heaviest_batches(self) -> Sequence[Batch] | None:
        """The update to try a budget on, where they differ in size."""
        return None

    def store_data(self) -> None:  # noqa: B027
        """Write what lets the run resume sooner into its folder, which is now locked."""

    def cut_finer(self, is_optional: bool) -> bool:
        """Divide each update into smaller batches from now on, or give False.

        With `is_optional`, that would only save the recomputation of tensors.
        """
        return False

    def leave_batches_whole(self) -> None:  # noqa: B027
        """From now on, let an update be one batch if its flags allow that."""

    def remedies(self) -> Iterable[Sequence[Remedy]]:
        """Kinds of change that may meet a budget, each from its mildest form on. A last resort ends them."""
        return []

    def loss(self, tensors: dict[str, Any]) -> Tensor:
        """The mean over the batch's targets. It is given the batch's tensors and its details."""
        loss: Tensor = self.model(**tensors)
        return loss

    def scores(self, team: Ranks, guard: Guard, tick: Callable[[], None]) -> dict[str, float]:
        """A validation's figures besides the loss, of which more is better. Every process is asked."""
        return {}

    @abstractmethod
    def samples(self, random: np.random.Generator, tick: Callable[[], None]) -> list[str]:
        """Outputs to show. Call `tick` often: it raises when the user has asked to stop."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write the model as it is now."""
