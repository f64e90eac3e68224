"""`Budget`, the runtime's public class, and helpers for the packages that build on it."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self, TypeVar

import torch
from torch.nn import Module
from torch.optim import Optimizer

from snugfit.runtime.engine import Engine, Options
from snugfit.runtime.memory.backend import Backend
from snugfit.runtime.offload.relocation import relocate
from snugfit.runtime.offload.stores import offload_place
from snugfit.runtime.optim.guard import innermost
from snugfit.runtime.optim.in_backward import require_suitable
from snugfit.runtime.pytorch import patches
from snugfit.runtime.pytorch.modules import Members, members_of
from snugfit.runtime.report import Report, Reports
from snugfit.runtime.sizing.footprint import Footprints
from snugfit.runtime.steps.cache import PlanCache
from snugfit.sizes import parse_limit

T = TypeVar("T")

_open_block = threading.local()  # its `budget` is the one whose block is open on the thread
_left_at_fork: "dict[Budget, Callable[[], None]]" = {}


class Budget:
    """Keeps the tensor memory of each `with budget:` block under a limit.

    limit: bytes as an int, text such as "12G" or "1.5GiB", a share of the device such as "80%", or "auto".
    model, optimizer: one or several. Their tensors count toward the limit.
    exact: give up the tiled loss head, so that results equal plain PyTorch's bit for bit.
    update_in_backward: update each parameter, and drop its gradient, as soon as backward is done with it.
    verify: checksum every tensor, to find writes that snugfit cannot see. It is slow. SNUGFIT_VERIFY=1 in the
        environment turns it on for every budget, and 0 turns off the few checks that are made by default.
    explain: note where every tensor was made, so that a report lists the largest at its peak. It is slow.
    offload: let weights, gradients, optimizer state and activations wait in slower memory. For an accelerator
        that is host memory. For the CPU it is a folder on a disk: the one given, or with True a usual one.
    device: with offload, the accelerator to compute on, for a model that was left on the CPU. The model is
        on that device from here on, with its bytes in host memory.
    """

    def __init__(
        self,
        limit: int | str,
        model: Module | Iterable[Module],
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        *,
        exact: bool = False,
        update_in_backward: bool = False,
        verify: bool = False,
        explain: bool = False,
        offload: bool | str | os.PathLike[str] = False,
        device: torch.device | str | int | None = None,
    ) -> None:
        self._limit = parse_limit(limit)
        self._models, self._optimizers = models_and_optimizers(model, optimizer)
        verify = verify or os.environ.get("SNUGFIT_VERIFY", "") not in ("", "0")
        if update_in_backward:
            require_suitable(self._models, self._optimizers)
        self._device = None if device is None else _given_device(device, self._models, bool(offload))
        place = offload is not False and offload_place(offload, self._device or device_of(self._models))
        self._options = Options(exact, update_in_backward, verify, explain, place)
        self._relocate()
        self._engine: Engine | None = None
        self._block: AbstractContextManager[None] | None = None
        self._reports = Reports("a `with budget:` block has ended")
        for each in self._optimizers:
            hook = each.register_step_pre_hook(_unguarded_update_hook(weakref.ref(self)))
            weakref.finalize(self, hook.remove)

    def _relocate(self) -> None:
        if self._device is not None and self._device.type != "cpu" and self._options.offload:
            relocate(self._models, self._optimizers, self._device)

    def __enter__(self) -> Self:
        if self._block is not None or is_in_block():
            raise RuntimeError("a Budget block is already open: blocks cannot be nested")
        self._relocate()
        members = [members_of(self._models)]
        device = _device_among(members[0])  # not in __init__: trainers move the model later
        if self._engine is None or self._engine.device != device:
            self._engine = Engine(self._limit, device, self._models, self._optimizers, self._options)
        block = self._engine.block(members)
        block.__enter__()
        self._block, _open_block.budget = block, self
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        block, self._block, _open_block.budget = self._block, None, None
        assert block is not None and self._engine is not None
        if (return_to_thread := _left_at_fork.pop(self, None)) is not None:
            return_to_thread()
        try:
            block.__exit__(kind, error, traceback)
        finally:
            if self._engine.last_report is not None:
                self._reports.add(self._engine.last_report)

    def report(self, worst: bool = False) -> Report:
        """The last finished block, or with `worst`, the one with the highest peak."""
        return self._reports.get(worst)


def _given_device(given: torch.device | str | int, models: list[Module], offloads: bool) -> torch.device:
    device, own = torch.device(given), device_of(models)
    if device.type != "cpu":
        present = torch.accelerator.current_accelerator(check_available=True)
        if (
            present is None
            or present.type != device.type
            or (device.index or 0) >= torch.accelerator.device_count()
        ):
            raise ValueError(f"device={given!r} is not available to PyTorch {torch.__version__}")
        device = torch.empty(0, device=device).device  # with its index
    if device != own and own.type != "cpu":
        raise ValueError(
            f"device={given!r}, but the model is on {own}: leave it on the CPU, or leave out device"
        )
    if device != own and not offloads:
        raise ValueError(
            f"device={given!r} needs offload=True. Without offload, move the model there with .to()"
        )
    return device if device.type != "cpu" else own


def is_in_block() -> bool:
    return getattr(_open_block, "budget", None) is not None


def _leave_block_in_child() -> None:
    """A forked process, such as a data loader's worker, has memory of its own that no limit covers."""
    patches.undo_all()
    if is_in_block():
        budget, _open_block.budget = _open_block.budget, None
        _left_at_fork[budget] = budget._engine.leave_thread()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_block_in_child)


def plans_of(budget: Budget) -> PlanCache:
    with budget:  # the engine is made by the first block
        assert budget._engine is not None
        return budget._engine.plans


def tile_room(budget: Budget) -> int | None:
    """For a budget whose block is open: the bytes that tiles take a share of, or None under `exact`."""
    assert budget._engine is not None
    return budget._engine.tile_room()


def resident_bytes(model: Module, optimizer: Optimizer) -> int:
    """What a budget counts for the weights, the buffers and the optimizer's complete state."""
    device = device_of([model])
    backend = Backend(Footprints(device, are_of_real_calls=False))
    trial = Engine(1, device, [model], [innermost(optimizer)], Options(exact=True), backend)
    return trial.given.resident_bytes()


def _unguarded_update_hook(budget: "weakref.ref[Budget]") -> Any:
    def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if (alive := budget()) is not None and alive._engine is not None:
            alive._engine.updates.warn_if_unguarded(optimizer)

    return torch.compiler.disable(hook)


def models_and_optimizers(
    model: Module | Iterable[Module], optimizer: Optimizer | Iterable[Optimizer] | None
) -> tuple[list[Module], list[Optimizer]]:
    models = _one_or_several(model, Module, "model")
    if not models:
        raise ValueError("model is empty: give at least one torch.nn.Module")
    optimizers = [] if optimizer is None else _one_or_several(optimizer, Optimizer, "optimizer")
    return models, list(dict.fromkeys(map(innermost, optimizers)))


def _one_or_several(given: Any, kind: type[T], name: str) -> list[T]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, kind | str) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{name} must be a {kind.__name__} or several, not {type(item).__name__}")
    return items


def device_of(models: list[Module]) -> torch.device:
    """The device that the limit is for. Parts kept on the CPU do not count against an accelerator."""
    return _device_among(members_of(models))


def _device_among(members: Members) -> torch.device:
    tensors = members.parameters + members.buffers
    found = {tensor.device for tensor in tensors if not tensor.is_cpu}
    accelerators = sorted((device for device in found if device.type not in ("cpu", "meta")), key=str)
    if len(accelerators) > 1:
        raise ValueError(
            f"a Budget is for one device, but the model is on {', '.join(map(str, accelerators))}"
        )
    return accelerators[0] if accelerators else torch.device("cpu")
