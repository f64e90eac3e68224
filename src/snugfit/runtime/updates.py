"""Keeps room for optimizer state, and refuses an update before it changes any weight."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from snugfit.runtime.interceptor import Interceptor
from snugfit.runtime.ledger import Kind
from snugfit.runtime.miniature import Group, narrowed
from snugfit.runtime.pool import Pool
from snugfit.runtime.refusal import BudgetError
from snugfit.runtime.rehearsal import UpdateForecast, bare_step, forecast_update
from snugfit.runtime.replay import Replayer
from snugfit.runtime.tensors import size_in_bytes, storages_of, tensors_in
from snugfit.sizes import format_size

_MOST_FORECASTS = 1024
# Sparse updates coalesce the gradient and gather the rows of their state: at most this many copies of it.
_SPARSE_COPIES = 12


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside wrappers such as Accelerate's, which is the one that runs hooks."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Updates:
    def __init__(
        self, pool: Pool, interceptor: Interceptor, replayer: Replayer, optimizers: list[Optimizer]
    ) -> None:
        self._pool = pool
        self._interceptor = interceptor
        self._replayer = replayer
        self._optimizers = optimizers
        self._forecasts: dict[tuple[Any, ...], UpdateForecast] = {}
        self._has_warned = False
        self._is_in_backward = False
        self.before_update: Callable[[], None] = lambda: None
        self.is_under_way = False
        self.temporaries = 0  # of the update being prepared or run

    def _forecast(self, optimizer: Optimizer, parameters: list[Tensor]) -> UpdateForecast:
        options = [
            (name, value if isinstance(value, bool | None) else isinstance(value, Tensor) or bool(value))
            for group in optimizer.param_groups
            for name, value in group.items()
            if name not in ("params", "lr")
        ]
        groups = {p: number for number, group in enumerate(optimizer.param_groups) for p in group["params"]}
        key = (id(optimizer), type(optimizer), *options, *((groups[p], p.shape, p.dtype) for p in parameters))
        if key not in self._forecasts:
            if len(self._forecasts) >= _MOST_FORECASTS:
                self._forecasts.clear()
            self._forecasts[key] = forecast_update(optimizer, parameters, self._interceptor.footprints)
        return self._forecasts[key]

    def _on_device(self, optimizer: Optimizer) -> list[Tensor]:
        device = self._pool.ledger.device
        return [
            p for p in parameters_of(optimizer) if p.requires_grad and p.device == device and storages_of(p)
        ]

    def _missing_state(self, optimizer: Optimizer, only_with_gradient: bool) -> int:
        parameters = self._on_device(optimizer)
        sizes = self._forecast(optimizer, parameters).state
        return sum(
            size
            for parameter, size in zip(parameters, sizes, strict=True)
            if not tensors_in(optimizer.state.get(parameter))
            and (parameter.grad is not None or not only_with_gradient)
        )

    def full_state(self) -> int:
        """The given optimizers' state once every trainable parameter has been updated."""
        return sum(sum(self._forecast(each, self._on_device(each)).state) for each in self._optimizers)

    def reserve(self, except_for: Optimizer | None = None) -> None:
        # After its first update, a parameter still without state is probably unused.
        waiting = [each for each in self._optimizers if not each.state and each is not except_for]
        self._pool.reserved = sum(self._missing_state(each, only_with_gradient=False) for each in waiting)

    def _needs(self, optimizer: Optimizer) -> tuple[int, int]:
        """New state and temporaries of an update with the present gradients."""
        gradients = {p: p.grad for p in self._on_device(optimizer) if p.grad is not None}
        sparse = [size_in_bytes(g) for g in gradients.values() if g.is_sparse]
        dense = [p for p, g in gradients.items() if not g.is_sparse]
        temporaries = self._forecast(optimizer, dense).temporaries + _SPARSE_COPIES * max(sparse, default=0)
        return self._missing_state(optimizer, only_with_gradient=True), temporaries

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._is_in_backward:  # a subclass calling its parent's step
            return None
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._prepare(optimizer)
            return None

        def closure_then_prepare() -> Any:
            self._interceptor.making = None
            loss = closure()
            self._prepare(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_prepare, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_prepare}

    def _prepare(self, optimizer: Optimizer) -> None:
        self.before_update()
        self.count_tensors(optimizer)
        self.reserve(except_for=optimizer)
        state, self.temporaries = self._needs(optimizer)
        self._make_room(optimizer, state + self.temporaries)
        self._restore_leftovers(optimizer, state + self.temporaries)
        self._interceptor.making = Kind.OPTIMIZER_STATE
        self.is_under_way = True

    def rehearse(self, optimizer: Optimizer) -> int:
        """Make room for an update without running it, and give its peak."""
        self._pool.reserved = sum(self._missing_state(each, each is optimizer) for each in self._optimizers)
        temporaries = self._needs(optimizer)[1]
        self._make_room(optimizer, temporaries)
        return self._pool.limit - self._pool.room + temporaries

    def step_one(self, optimizer: Optimizer, group: Group, parameter: Tensor) -> None:
        with narrowed(optimizer, group, parameter):
            self._pool.ledger.count_parameters([parameter])
            state, temporaries = self._needs(optimizer)
            self._pool.reserved = max(0, self._pool.reserved - state)
            self._make_room(optimizer, state + temporaries)
            self._interceptor.making, self._is_in_backward = Kind.OPTIMIZER_STATE, True
            try:
                bare_step(optimizer)
            finally:
                self._interceptor.making, self._is_in_backward = None, False

    def rehearse_one(self, optimizer: Optimizer, group: Group, parameter: Tensor) -> None:
        """Make room for `step_one` without running it. The room for its state stays reserved."""
        with narrowed(optimizer, group, parameter):
            temporaries = self._needs(optimizer)[1]
        self._make_room(optimizer, temporaries)
        self._pool.ledger.note_peak(workspace=temporaries)

    def _make_room(self, optimizer: Optimizer, size: int) -> None:
        self._pool.make_room(size, f"the update of {type(optimizer).__name__}")

    def _restore_leftovers(self, optimizer: Optimizer, needed: int) -> None:
        """Bring back what a surviving graph has dropped, where copies of the old weights would not fit."""
        pool = self._pool
        dropped = [
            claim for claim in pool.tape.claims if claim.storage is None and claim.value.node is not None
        ]
        room = pool.room - needed
        if dropped and sum(claim.value.size for claim in dropped) <= room < sum(
            map(size_in_bytes, parameters_of(optimizer))
        ):
            with contextlib.suppress(BudgetError):
                for claim in dropped:
                    self._replayer.restore([claim.value])
            self._make_room(optimizer, needed)

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_in_backward:
            self.end()
            self.reserve()

    def end(self) -> None:
        self._interceptor.making = None
        self.is_under_way = False
        self.temporaries = 0

    def count_tensors(self, optimizer: Optimizer) -> None:
        ledger = self._pool.ledger
        ledger.count_parameters(parameters_of(optimizer))
        ledger.count(tensors_in(list(optimizer.state.values())), Kind.OPTIMIZER_STATE)

    def warn_if_unguarded(self, optimizer: Optimizer) -> None:
        pool = self._pool
        if self._has_warned or pool.in_block:
            return
        self.count_tensors(optimizer)
        self.reserve(except_for=optimizer)
        peak = pool.limit - pool.room + sum(self._needs(optimizer))
        if peak > pool.limit:
            self._has_warned = True
            warnings.warn(
                f"optimizer.step() is running outside `with budget:` and may reach {format_size(peak)}, "
                f"above the limit of {format_size(pool.limit)}. Move it inside a block.",
                stacklevel=5,
            )
