"""What a recipe gives the training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer


@dataclass(frozen=True)
class Batch:
    tensors: dict[str, Tensor]
    targets: int  # how many predictions its loss is the mean of


class Task(Protocol):
    settings: dict[str, Any]  # stored with the run, as JSON
    model: Module
    validation_batches: list[Batch]
    memory_advice: str  # the flags that make a step smaller

    def make_optimizer(self) -> Optimizer: ...

    def batches(self, step: int, random: np.random.Generator, processes: int) -> Sequence[Batch]:
        """The batches of one update, an equal number for each process, which take them in turn.

        They may depend on the arguments alone, or a run would not resume.
        """

    def loss(self, tensors: dict[str, Tensor]) -> Tensor:
        """The mean over the batch's targets."""

    def samples(self, random: np.random.Generator, tick: Callable[[], None]) -> list[str]:
        """Outputs to show. Call `tick` often: it raises when the user has asked to stop."""

    def export(self, folder: Path) -> None:
        """Write the finished model."""
