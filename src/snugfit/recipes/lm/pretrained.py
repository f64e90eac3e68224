"""Finds and loads a causal language model and its tokenizer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from snugfit.errors import CommandError, InputError, first_line
from snugfit.recipes.lm.settings import ModelChoice
from snugfit.text.chunks import Encoder
from snugfit.training.display import log
from snugfit.training.run_folder import RunFolder

_DEFAULT_NAME = "117M"
LONGEST_DEFAULT = 1024  # tokens
# OpenAI published each size under two names.
_GPT2_SIZES = {
    "117M": "gpt2",
    "124M": "gpt2",
    "345M": "gpt2-medium",
    "355M": "gpt2-medium",
    "762M": "gpt2-large",
    "774M": "gpt2-large",
    "1542M": "gpt2-xl",
    "1558M": "gpt2-xl",
}


def find_model(choice: ModelChoice, stored: str | None = None) -> str:
    """A hub name or a folder. `stored` is the model of the checkpoint at hand, used when none is named."""
    if choice.model is not None:
        return _absolute_if_local(choice.model)
    if choice.model_name is None and stored is not None:
        return stored
    name = _DEFAULT_NAME if choice.model_name is None else choice.model_name
    folder = choice.models_dir / name
    if (folder / "config.json").is_file():
        return str(folder.resolve())
    if name.upper() not in _GPT2_SIZES:
        raise InputError(
            f"--model_name {name} is not one of {', '.join(_GPT2_SIZES)}, and {folder} is not a transformers "
            "folder. A hub name goes to --model."
        )
    source = f"openai-community/{_GPT2_SIZES[name.upper()]}"
    if folder.is_dir():
        log.warning(
            "%s is not a transformers folder and is not read: the weights come from %s", folder, source
        )
    return source


def _absolute_if_local(model: str) -> str:
    """So that a run finds its model from any working directory."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        if (run := RunFolder(path)).command() is not None:
            path = run.model
        if not (path / "config.json").is_file():
            raise InputError(f"{path} is not a transformers folder: it has no config.json")
        return str(path.resolve())
    if not model or path.exists() or path.is_absolute() or model.startswith(".") or len(path.parts) > 2:
        raise InputError(f"the model {model!r} is neither a folder nor a hub name")
    return model


class Architecture:
    """What a model's configuration tells."""

    def __init__(self, source: str) -> None:
        self.source = source
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity(os.environ.get("TRANSFORMERS_VERBOSITY", "error").upper())  # type: ignore[arg-type]
        with self.loading("configuration"):
            self.config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        if (
            self.config.is_encoder_decoder
            or type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            raise InputError(f"{source} is a {self.config.model_type} model, not a causal language model")
        self.text_config = self.config.get_text_config()

    @property
    def context(self) -> int | None:
        """The most tokens that the model takes at once, if it has a limit."""
        stated = (
            getattr(self.text_config, name, None) for name in ("max_position_embeddings", "max_seq_len")
        )
        return next((length for length in stated if isinstance(length, int) and length > 0), None)

    @contextmanager
    def loading(self, part: str) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            raise CommandError(f"memory ran out while loading the {part} of {self.source}") from error
        except Exception as error:  # each file format and the hub have errors of their own
            raise InputError(f"the {part} of {self.source} cannot be loaded: {first_line(error)}") from error


def window_length(architecture: Architecture, wanted: int | None) -> int:
    context = architecture.context
    if wanted is None:
        return min(context or LONGEST_DEFAULT, LONGEST_DEFAULT)
    if context is not None and wanted > context:
        raise InputError(
            f"--seq-len {wanted} is more than the {context} tokens that {architecture.source} takes"
        )
    return wanted


class Pretrained(Architecture):
    """The configuration and tokenizer load at once. The weights wait, so that bad data is refused quickly."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        with self.loading("tokenizer"):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        # Without its files, transformers builds a tokenizer that turns every text into nothing.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise InputError(f"{source} has no tokenizer files")
        self.encoder = Encoder(self._encode, self.tokenizer.eos_token_id, self.text_config.vocab_size)

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if ids and max(ids) >= self.encoder.vocabulary_size:
            raise InputError(
                f"the tokenizer of {self.source} gives the id {max(ids)}, but the model has only "
                f"{self.encoder.vocabulary_size} embeddings"
            )
        return ids

    def load_model(self) -> PreTrainedModel:
        model: PreTrainedModel
        found: dict[str, Any]
        with self.loading("weights"):
            model, found = AutoModelForCausalLM.from_pretrained(  # type: ignore[misc]
                self.source,
                config=self.config,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := sorted(found["missing_keys"]):
            raise InputError(
                f"{self.source} lacks {len(missing)} of the model's weights, such as {missing[0]}"
            )
        # They may be views of a mapped file, which Windows would not let an export replace.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
        if _looks_ahead(model):
            raise InputError(
                f"{self.source} is not a causal language model: its outputs depend on later tokens"
            )
        return model


def _looks_ahead(model: PreTrainedModel) -> bool:
    """transformers loads encoders such as BERT as causal models, and they would learn to copy the answer."""
    with torch.no_grad():
        one, other = (
            model(input_ids=torch.tensor([[1, last]]), use_cache=False).logits[0, 0] for last in (2, 3)
        )
    return bool((one - other).abs().max() > 1e-4 * one.abs().max())
