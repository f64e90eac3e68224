"""The parts of the runtime that the fast lane works with, and what a scripted backward requires of a call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.runtime.capture.dispatch_mode import Interceptor
from snugfit.runtime.capture.saved_tensors import SavedTensorHooks
from snugfit.runtime.fast_lane.graph import Gradients, SplitGraph, leaves_of
from snugfit.runtime.fast_lane.scripting import NoScript
from snugfit.runtime.memory.overwrites import OverwriteGuard
from snugfit.runtime.memory.pool import Pool
from snugfit.runtime.planning.planned_policy import PlannedPolicy
from snugfit.runtime.pytorch import devices, internals


class Parts(NamedTuple):
    """One engine's."""

    pool: Pool
    overwrites: OverwriteGuard
    interceptor: Interceptor
    saved_tensors: SavedTensorHooks
    planned_policy: PlannedPolicy

    def restore_mode(self) -> None:
        """Push the dispatch mode again, if a scripted backward has taken it off."""
        if not self.interceptor.is_active():
            internals.push_dispatch_mode(self.interceptor)

    def disconnect_lane(self) -> None:
        """Give every call, save and read to the general path."""
        interceptor, saved_tensors = self.interceptor, self.saved_tensors
        interceptor.checked = interceptor.watcher = self.planned_policy.trace.listener = None
        saved_tensors.checked_pack = saved_tensors.scripted_unpack = saved_tensors.read_watcher = None


class BackwardCall(NamedTuple):
    """A call of backward that could run by a script, with all that decides what it allocates."""

    graph: SplitGraph
    settings: list[Any]
    has_gradient: list[bool]

    @staticmethod
    def of(parts: Parts, args: Any, kwargs: Any, numbers: range, trained: list[Tensor]) -> "BackwardCall":
        """From the arguments of `internals.BACKWARD_ENTRY`. Raises `NoScript` for any other call."""
        roots: tuple[Tensor, ...] = args[0]
        gradients: Gradients = args[1]
        keeps_graph, creates_graph, inputs = args[2:5]
        device = parts.pool.ledger.device
        if keeps_graph or creates_graph:
            raise NoScript("backward has retain_graph or create_graph")
        if inputs or not kwargs.get("accumulate_grad"):
            raise NoScript("backward is asked for the gradients of chosen inputs")
        if torch.is_anomaly_enabled():
            raise NoScript("anomaly detection is on")
        if internals.dispatch_modes() != [parts.interceptor]:
            raise NoScript("another dispatch mode is active")
        if devices.current_stream(device) != parts.pool.block.stream:
            raise NoScript("backward uses another stream")
        if not all(isinstance(root, Tensor) and root.grad_fn is not None for root in roots):
            raise NoScript("backward starts from a leaf or an edge")
        graph = SplitGraph(roots, gradients, numbers, trained)
        if not graph.entrances:
            raise NoScript("backward is of another forward")
        if internals.have_hooks([*trained, *leaves_of(graph.later)]):
            raise NoScript("a weight has a gradient hook")
        present = [leaf.grad for leaf in trained]
        if any(each is not None and each.layout is not torch.strided for each in present):
            raise NoScript("a gradient is sparse")
        settings = [*internals.read_all_switches(), torch.is_autocast_enabled(device.type)]
        return BackwardCall(graph, settings, [each is not None for each in present])
