"""The computations of a run, each inside the budget: an update, a validation, some samples."""

import enum
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.optim import Optimizer

from snugfit.errors import CommandError
from snugfit.runtime.budget import Budget, resident_bytes
from snugfit.runtime.refusal import BudgetError
from snugfit.runtime.report import Report
from snugfit.sizes import format_size
from snugfit.training.task import Batch, Task

# Told how many parts are done, of how many. It may raise, to abandon the work with the weights unchanged.
Tick = Callable[[int, int], None]


class _Purpose(enum.IntEnum):
    UPDATE = 0
    SAMPLES = 1


class Diverged(CommandError):
    pass


class Trainer:
    def __init__(
        self, task: Task, optimizer: Optimizer, accelerator: Accelerator, seed: int, limit: int | None
    ) -> None:
        self._task = task
        self._optimizer = optimizer
        self._accelerator = accelerator
        self._seed = seed
        self.is_mid_update = False
        self._budget = None if limit is None else Budget(limit, task.model, optimizer)
        self._peak = 0

    def update(self, step: int, tick: Tick) -> tuple[float, int]:
        """Take one optimizer step. Gives its loss, and the number of targets that this is the mean of."""
        batches = self._task.batches(step, self._reseed(step, _Purpose.UPDATE))
        targets = sum(batch.targets for batch in batches)
        self._task.model.train()
        loss = 0.0
        with self._block(f"step {step}"):
            try:
                for done, batch in enumerate(batches):
                    tick(done, len(batches))
                    loss += self._backward(batch, batch.targets / targets)
                    if not math.isfinite(loss):
                        raise Diverged(f"the loss is not finite ({loss}) at step {step}")
                self.is_mid_update = True
                self._optimizer.step()
            finally:
                self._optimizer.zero_grad()
        self.is_mid_update = False
        return loss, targets

    def rehearse(self, step: int) -> None:
        """What a validation and an update compute, short of the update itself, for an estimate to run."""
        self._task.model.eval()
        for batch in self._task.validation_batches[:1]:
            with torch.no_grad():
                self._loss(batch)
        self._task.model.train()
        # The second batch is the first to meet gradients, and the rest are like it.
        for batch in self._task.batches(step, self._reseed(step, _Purpose.UPDATE))[:2]:
            self._backward(batch, 0.5)

    def _backward(self, batch: Batch, share: float) -> float:
        loss = self._loss(batch) * share
        self._accelerator.backward(loss)
        return loss.item()

    def _loss(self, batch: Batch) -> Tensor:
        device = self._accelerator.device
        return self._task.loss({name: tensor.to(device) for name, tensor in batch.tensors.items()})

    def validate(self, step: int, tick: Tick) -> float:
        batches = self._task.validation_batches
        self._task.model.eval()
        total = 0.0
        for done, batch in enumerate(batches):
            tick(done, len(batches))
            with self._block("validation"), torch.no_grad():
                total += self._loss(batch).item() * batch.targets
        if not math.isfinite(total):
            raise Diverged(f"the validation loss is not finite ({total}) at step {step}")
        return total / sum(batch.targets for batch in batches)

    def sample(self, step: int, tick: Callable[[], None]) -> list[str]:
        random = self._reseed(step, _Purpose.SAMPLES)
        self.require_finite_weights(step)
        self._task.model.eval()
        with self._block("sampling"), torch.no_grad():
            return self._task.samples(random, tick)

    def require_finite_weights(self, step: int) -> None:
        """A finite loss can still have a gradient that ruins the weights."""
        for name, weight in self._task.model.named_parameters():
            # Unlike isfinite, this allocates nothing of the weight's size.
            if weight.numel() and not all(bound.isfinite() for bound in torch.aminmax(weight.detach())):
                raise Diverged(f"the weight {name} is not finite after step {step}")

    def last_report(self) -> Report | None:
        return None if self._budget is None else self._budget.report()

    def take_peak(self) -> int:
        """The highest peak since the last call."""
        peak, self._peak = self._peak, 0
        return peak

    def _reseed(self, step: int, purpose: _Purpose) -> np.random.Generator:
        """A step's randomness comes from its number, so neither resuming nor sampling can shift it."""
        random = np.random.default_rng([self._seed, step, purpose])
        torch.manual_seed(int(random.integers(2**63)))
        return random

    @contextmanager
    def _block(self, activity: str) -> Iterator[None]:
        if self._budget is None:
            yield
            return
        try:
            with self._budget:
                yield
        except BudgetError as error:
            error.add_note(describe_fixed_memory(self._task, self._optimizer))
            error.add_note(f"This was during {activity}. Try {self._task.memory_advice}.")
            raise
        self._peak = max(self._peak, self._budget.report().peak)


def describe_fixed_memory(task: Task, optimizer: Optimizer) -> str:
    gradients = sum(weight.nbytes for weight in task.model.parameters() if weight.requires_grad)
    fixed = format_size(resident_bytes(task.model, optimizer) + gradients)
    return f"Weights, gradients and optimizer state alone come to {fixed}."
