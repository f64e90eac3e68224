"""`--fsdp`: each process keeps a part of every weight, and of its gradient and optimizer state."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from snugfit.errors import InputError
from snugfit.runtime import glibc
from snugfit.training.ranks import Ranks
from snugfit.training.settings import RunSettings


def require_shardable(settings: RunSettings, team: Ranks) -> None:
    if team.size == 1:
        raise InputError(
            "--fsdp shards a model over several processes, and this one is alone: start it with "
            "`torchrun --nproc-per-node N -m snugfit`"
        )
    for flag, is_given in (("--offload", settings.offload), ("fp16", settings.precision == "fp16")):
        if is_given:
            raise InputError(f"--fsdp does not work with {flag}")


def _blocks_of(module: Module) -> Iterator[Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        yield from child.children() if isinstance(child, ModuleList) else _blocks_of(child)


def shard(model: Module, team: Ranks) -> None:
    """Moves the model to its device, a block at a time. A process gathers a block's weights while it runs."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # Its warning is of writing to a result in place, which no loss here does.
    warnings.filterwarnings("ignore", ".*returned a view tensor")
    mesh = init_device_mesh(team.device.type, (team.size,))
    try:
        for module in (*_blocks_of(model), model):
            fully_shard(module, mesh=mesh)
    except RuntimeError as error:
        if "only Tensors of floating point" not in str(error):
            raise
        raise InputError(
            f"PyTorch {torch.__version__} cannot shard quantized weights: give --weights bf16, or upgrade to "
            "PyTorch 2.13"
        ) from error


def is_sharded(item: Module | Tensor) -> bool:
    return hasattr(item, "reshard" if isinstance(item, Module) else "device_mesh")


def reshard(model: Any) -> None:
    """FSDP keeps the outermost weights gathered from forward to backward, even where no backward follows."""
    if is_sharded(model):
        model.reshard()


def _trim(library: Any, *_: object) -> None:
    library.malloc_trim(0)


@contextmanager
def without_a_budget(model: Module) -> Iterator[None]:
    """For forward passes that no budget watches. malloc would keep the memory of every gathered block."""
    with ExitStack() as hooks:
        if is_sharded(model) and (library := glibc()) is not None:
            for block in _blocks_of(model):
                hooks.enter_context(block.register_forward_hook(partial(_trim, library)))
        yield
    reshard(model)


def gathered(tensor: Any) -> Tensor:
    """The whole tensor. If it is sharded, every process must ask for it."""
    whole: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
    return whole


def scattered(whole: Tensor, like: Any) -> Tensor:
    """This process's part of the first one's values. Every process must ask for it."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements)
