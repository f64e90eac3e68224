"""What lasts for one `with budget:` block: its state, and the extensions that take part in it."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from snugfit.runtime.memory.protocols import Offloader, Staging
from snugfit.runtime.pytorch.weak import nothing
from snugfit.runtime.tape.records import Entry, Handle


class Extension:
    """A part of the runtime that is told of a block's events. A subclass overrides those that it needs."""

    def installed(self) -> AbstractContextManager[Any]:
        """A context that is entered around the user's code in each block."""
        return nullcontext()

    def after_save(self, tensor: Tensor, handle: Handle) -> None:
        """Autograd has saved a tensor that is not dense, or is of a subclass, as a lazy tensor is."""

    def before_forward(self) -> None:
        """The first operator with gradients enabled, in the block or since a backward, is about to run."""

    def after_backward(self) -> None:
        """The outermost call of backward has returned or raised."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The optimizer is about to change weights."""

    def after_update(self) -> None:
        """An optimizer's step has returned."""

    def after_failed_step(self, optimizer: Optimizer, error: BaseException) -> None:
        """The optimizer's `step` has raised."""

    def remedies(self, needed: int) -> list[str]:
        """What would help with the activations of a refused step, which needs a limit of `needed` bytes."""
        return []


@dataclass(eq=False)
class BlockState:
    """Made on entry and dropped on exit, so no block inherits another's state. The default is for no block.

    Dropping it also breaks the only cycle of references, so deleting a Budget frees its model at once.
    """

    is_open: bool = False
    extensions: tuple[Extension, ...] = ()
    stream: torch.Stream | None = None  # of an accelerator: the one that the block began on
    advice: Callable[[int], list[str]] = lambda _: []  # the remedies for a refusal that needs these bytes
    weight_gradient_bytes: Callable[[], int] = int  # of `.grad`s; other gradients are temporaries
    list_module_names: Callable[[], dict[int, str]] = dict
    offloader: Offloader | None = None  # these two are set with offload
    staging: Staging | None = None
    # Offload has moved something in this step or the one before, so each operator's tensors are staged. Until
    # then a step takes the same short cuts as it does without offload.
    is_moving: bool = False
    can_measure_blocks: bool = False  # the allocator tells what it has added to the sizes of tensors
    unseen_workspace_bytes: int = 0  # for a kernel that is running out of the dispatch mode's sight
    smallest_noted: float = math.inf  # bytes of a tensor whose origin is noted
    batch_size: int | None = None  # of the block's first call of a model
    replay_seconds: float = 0.0
    moved_bytes: int = 0  # to and from slower memory
    written_bytes: int = 0  # of those, to it
    dropped_by_module: Counter[int] = field(default_factory=Counter)  # by the module's identity
    with_memory: Callable[[Tensor], Tensor] = lambda tensor: tensor  # gives a lazy tensor an ordinary form
    # The handle of the latest saved tensor, which lives for as long as its graph awaits a backward.
    latest_handle: Callable[[], Handle | None] = nothing
    after_weight_saved: Callable[[Entry, Handle], None] | None = None
    # Each of these is called with the tensors that a call is about to read, before room is made for it.
    before_reads: list[Callable[[list[Tensor]], None]] = field(default_factory=list)

    @cached_property
    def module_names(self) -> dict[int, str]:
        """By the module's identity."""
        return self.list_module_names()
