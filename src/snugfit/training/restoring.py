"""Puts a checkpoint into every process, and says where the command differs from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from snugfit.errors import InputError
from snugfit.runtime import parameters_of
from snugfit.runtime.pytorch.tensors import map_items
from snugfit.training.checkpoints import Checkpoint, load_state
from snugfit.training.display import log
from snugfit.training.ranks import Ranks

# Changing these is an ordinary part of resuming, and changes no step.
_BOOKKEEPING = {
    *("out", "steps", "epochs", "restore_from", "keep_checkpoints"),
    *("log_every", "save_every", "val_every", "sample_every", "samples_at_end"),
    *("save_seconds", "val_seconds", "examples_limit", "validation_examples"),
}


def restore_optimizer(checkpoint: Checkpoint, model: Module, optimizer: Optimizer, team: Ranks) -> None:
    team.on_rank_zero(lambda: checkpoint.restore_optimizer(model, optimizer))
    if team.size == 1:
        return
    state = {}
    for place, parameter in enumerate(parameters_of(optimizer)):  # one at a time, since each is copied
        own = optimizer.state.get(parameter)
        shared = team.on_rank_zero(lambda: map_items(own, Tensor, Tensor.cpu))  # noqa: B023
        if shared and not team.is_first:
            state[place] = shared
    if not team.is_first:
        load_state(optimizer, state)


def require_same(stored: Path, earlier: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name, value in wanted.items():
        if earlier[name] != value:
            raise InputError(
                f"{name} is {value}, but {stored} was trained with {earlier[name]}. "
                "Leave it as it was, or train in another folder."
            )


def require_same_vocabulary(stored: Path, earlier: str, given: str, path: Path | None) -> None:
    if earlier != given:
        raise InputError(f"{path} is not the vocabulary that {stored} was trained with")


def warn_of_changes(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    for name, value in config.items():
        if name not in _BOOKKEEPING and (earlier := checkpoint.config.get(name, value)) != value:
            log.warning("%s was %s in the checkpoint that is resumed, and is now %s", name, earlier, value)
