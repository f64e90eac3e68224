"""LoRA: freezes a model, and trains a low-rank addition to each linear layer but the head."""

import warnings
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from snugfit.errors import InputError, first_line


def add_adapters(model: PreTrainedModel, rank: int) -> Any:
    """Changes the model in place. Gives PEFT's wrapper, which is needed only for `merge_adapters`."""
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # GPT-2 stores its matrices transposed
            return peft.get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"--lora-rank does not suit this model: {first_line(error)}") from error


def merge_adapters(wrapper: Any, folder: Path) -> None:
    """Write the adapters alone, and then fold them into the model's own weights."""
    wrapper.save_pretrained(folder, save_embedding_layers=False)
    wrapper.merge_and_unload()
