"""Puts a checkpoint into the model and optimizer of every process."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from snugfit.runtime.tensors import map_items
from snugfit.runtime.updates import parameters_of
from snugfit.training.checkpoints import Checkpoint, load_state
from snugfit.training.display import log
from snugfit.training.team import Team

# Changing these is an ordinary part of resuming, and changes no step.
_BOOKKEEPING = {
    *("out", "steps", "epochs", "restore_from", "keep_checkpoints"),
    *("log_every", "save_every", "val_every", "sample_every", "samples_at_end"),
}


def restore_optimizer(checkpoint: Checkpoint, model: Module, optimizer: Optimizer, team: Team) -> None:
    team.from_first(lambda: checkpoint.restore_optimizer(model, optimizer))
    if team.size == 1:
        return
    state = {}
    for place, parameter in enumerate(parameters_of(optimizer)):  # one at a time, since each is copied
        own = optimizer.state.get(parameter)
        shared = team.from_first(lambda: map_items(own, Tensor, Tensor.cpu))  # noqa: B023
        if shared and not team.is_first:
            state[place] = shared
    if not team.is_first:
        load_state(optimizer, state)


def warn_of_changes(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    for name, value in config.items():
        if name not in _BOOKKEEPING and (earlier := checkpoint.config.get(name, value)) != value:
            log.warning("%s was %s in the checkpoint that is resumed, and is now %s", name, earlier, value)
