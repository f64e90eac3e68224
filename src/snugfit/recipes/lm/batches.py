"""Makes the pieces of a step's batches, in a layout that suits the model and the device."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from transformers import PreTrainedModel

from snugfit.recipes.lm.data import Data, ExampleData
from snugfit.recipes.lm.layout import Example, Layout, length_of
from snugfit.recipes.lm.model import TunedModel
from snugfit.training.task import Batch

# On a CPU, products reach their speed at 512 rows. A narrow model needs more, to outweigh the time of Python.
_CPU_TOKENS, _CPU_ACTIVATIONS = 512, 3 * 2**17
_MANY_TOKENS = 8192  # for an accelerator, and for weights that each piece must fetch
_CACHED_KERNELS = 256


def limit_kernel_caches() -> None:
    """oneDNN keeps a kernel for each shape, and each piece has new shapes. Call this before any product.

    With room for 1,024 kernels, as by default, the process grows by hundreds of MiB and is no faster.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_KERNELS))


def choose_layout(tuned: TunedModel, data: Data, device: torch.device, offloads: bool) -> Layout:
    is_end_to_end = tuned.traits.takes_segments and isinstance(data, ExampleData)
    if tuned.traits.has_own_terms:  # a term such as the balance of experts is one of the whole batch
        return Layout(is_end_to_end, tokens=None)
    tokens = _MANY_TOKENS
    if device.type == "cpu" and not offloads:
        tokens = max(_CPU_TOKENS, _CPU_ACTIVATIONS // tuned.width)
    return Layout(is_end_to_end, tokens, tokens + length_of(data.longest))


def has_dropout(model: PreTrainedModel) -> bool:
    """Some models keep a rate in their configuration alone."""
    rates = [value for name, value in vars(model.config.get_text_config()).items() if "drop" in name]
    rates += [module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def in_pieces(layout: Layout, rows: Sequence[Sequence[Example]], batch_size: int) -> list[Batch]:
    batches = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
    return [piece for batch in batches for piece in layout.pieces([each for row in batch for each in row])]


def for_each_process(pieces: list[Batch], processes: int) -> list[Batch]:
    """A process with nothing left repeats the last piece, which then counts for nothing."""
    return pieces + [replace(pieces[-1], targets=0)] * (-len(pieces) % processes)


def with_noise(batches: list[Batch], chance: float, words: int, random: np.random.Generator) -> list[Batch]:
    """Replaces input tokens by random ones, and leaves the labels."""
    inputs = [batch.tensors["inputs"] for batch in batches]
    sizes = [each.numel() for each in inputs]
    noise = torch.tensor(random.integers(words, size=sum(sizes))).split(sizes)
    is_replaced = torch.tensor(random.random(sum(sizes)) < chance).split(sizes)
    return [
        replace(batch, tensors=batch.tensors | {"inputs": new.view_as(old).where(mask.view_as(old), old)})
        for batch, old, new, mask in zip(batches, inputs, noise, is_replaced, strict=True)
    ]
