"""Runs the real runtime on fake tensors, so that what a trial says of a limit holds for a real step."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from snugfit.diagnostics.isolation import Functions, Isolation
from snugfit.diagnostics.kernels import Kernels
from snugfit.runtime import internals
from snugfit.runtime.engine import Engine
from snugfit.runtime.in_backward import Update
from snugfit.runtime.refusal import BudgetError
from snugfit.runtime.sizing.footprint import Footprint, Footprints

UNLIMITED = 2**62


class Trial(NamedTuple):
    fits: bool
    peak: int  # if it does not fit, a lower bound on a limit that does
    seconds: float  # by the formula that ranks replays
    final_peak: int = 0  # from the end of backward on, when nothing is left to drop


class _Predictions(Footprints):
    are_of_real_calls = False

    def _predict(self, *call: Any) -> tuple[Footprint, bool]:
        footprint, depends_on_values = super()._predict(*call)
        footprint.is_measured = True  # there is no real run to learn from
        return footprint, depends_on_values


class _HollowEngine(Engine):
    def _heap(self) -> None:
        return None  # fake tensors are not on it

    def _update_of_one(self) -> Update:
        return self.updates.rehearse_one

    def run(self, work: Callable[[], object], kernels: Kernels, patience: float) -> Trial:
        pool = self._pool

        @contextmanager
        def replaying() -> Iterator[None]:
            with internals.no_torch_function(), internals.no_autocast(), internals.modes_set_aside(), kernels:
                yield

        self._replayer.unobserved, self._replayer.patience_share = replaying, patience
        if self._head is not None:  # a real kernel would read past the memory behind a hollow tensor
            self._head.unobserved = replaying
        with kernels, self.block():
            self._interceptor.phase.is_recording = pool.limit < UNLIMITED  # a tape keeps its leaves alive
            work()
            peak, seconds = self._ledger.peak + pool.reserved, pool.work
            final_peak = max([pool.limit - pool.room, *map(self.updates.rehearse, self._optimizers)])
        return Trial(True, max(peak, final_peak), seconds, final_peak)

    def _close(self, started: float) -> None:
        self._pool.in_block = False  # and nothing is preserved for later
        if self.in_backward is not None:
            self.in_backward.forget()


class Trials:
    def __init__(
        self,
        step: Callable[[], object],
        models: list[Module],
        optimizers: list[Optimizer],
        exact: bool,
        device: torch.device,
        replaces_meta: bool,
    ) -> None:
        self._step, self._models, self._optimizers, self._exact = step, models, optimizers, exact
        self._device, self._replaces_meta = device, replaces_meta
        self._footprints = _Predictions(device)
        self._isolation = Isolation(models, device)
        self.updates_in_backward = False

    def run(self, limit: int, patience: float = 1.0) -> Trial:
        """`patience` is the share of the usual replays after which the limit counts as not met."""
        kernels = self._isolation.kernels

        def work() -> None:
            with Functions(kernels, self._device if self._replaces_meta else None):
                self._step()

        # Compiled kernels cannot run on fake tensors, and meeting our mode would leave them off for good.
        with self._isolation(), torch.compiler.set_stance("force_eager"):
            options = self._exact or limit == UNLIMITED, self.updates_in_backward, self._footprints
            engine = _HollowEngine(limit, self._device, self._models, self._optimizers, *options)
            try:
                return engine.run(work, kernels, patience)
            except BudgetError as error:
                traceback.clear_frames(error.__traceback__)
                return Trial(False, error.needed, 0.0)
