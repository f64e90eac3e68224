"""`lm sample`: text from a run, a folder or a hub model."""

import itertools
import sys
from dataclasses import replace
from datetime import date
from pathlib import Path

import torch

from snugfit.errors import InputError
from snugfit.recipes.lm.chat import Chat
from snugfit.recipes.lm.generation import continue_prompts, sample_length
from snugfit.recipes.lm.model import TunedModel
from snugfit.recipes.lm.pretrained import Pretrained, find_model
from snugfit.recipes.lm.settings import COMMAND, ModelChoice, Prompt, Sampling, Tuning
from snugfit.recipes.lm.template_choice import choose_template
from snugfit.recipes.lm.tuning import settle_tuning
from snugfit.training.checkpoints import Checkpoint
from snugfit.training.devices import choose_device
from snugfit.training.display import Display, log, numbered_sample
from snugfit.training.run_folder import RunFolder


def sample(
    choice: ModelChoice,
    sampling: Sampling,
    display: Display,
    *,
    prompt: Prompt,
    weights: str | None,
    count: int | None,
    batch_size: int,
    seed: int | None,
    device: str,
) -> None:
    """Print `count` samples, or with `None`, go on until interrupted. `weights` defaults to the run's."""
    chosen_device = choose_device(device)
    source, checkpoint = _find_weights(choice)
    display.announce(f"Loading {checkpoint.path if checkpoint else source}")
    pretrained = Pretrained(source, choose_template(None, checkpoint))
    context, shown, stop_tokens = (_encode_turn if prompt.is_chat else _encode_text)(pretrained, prompt)
    length = sample_length(pretrained, sampling.length, len(context), "--length")
    model = _load(pretrained, checkpoint, weights).model
    torch.nn.Module.to(model, chosen_device)
    torch.manual_seed(torch.seed() if seed is None else seed)
    for first in itertools.count(0, batch_size) if count is None else range(0, count, batch_size):
        rows = batch_size if count is None else min(batch_size, count - first)
        display.show(f"writing sample {first + 1}")
        written = itertools.count(1)
        continuations = continue_prompts(
            model,
            torch.tensor([context] * rows),
            length,
            sampling,
            lambda: display.advance(next(written), length),  # noqa: B023
            stop_tokens,
        )
        for number, tokens in enumerate(continuations, first + 1):
            display.write(numbered_sample(number, pretrained.tokenizer.decode(shown + tokens)), sys.stdout)


def _load(pretrained: Pretrained, checkpoint: Checkpoint | None, weights: str | None) -> TunedModel:
    tuning = Tuning() if checkpoint is None else settle_tuning({}, checkpoint)
    if checkpoint and checkpoint.has_frozen_weights and weights not in (None, "fp32"):
        raise InputError(f"{checkpoint.path} holds fp32 weights: for --weights, give the run's model/ folder")
    tuned = TunedModel.load(pretrained, replace(tuning, weights=weights or tuning.weights))
    if checkpoint is not None:
        tuned.require_base_of(checkpoint)
        checkpoint.restore_weights(tuned.model)
    return tuned


def _find_weights(choice: ModelChoice) -> tuple[str, Checkpoint | None]:
    """A run gives its latest checkpoint: `model/` is behind while it trains, and after a crash."""
    if choice.model is None:
        return find_model(choice), None
    run = RunFolder(Path(choice.model).expanduser())
    command = run.command()
    if command is None:
        return find_model(choice), None
    if command != COMMAND:
        raise InputError(f"{run.path} holds a run of `snugfit {command}`, not of `snugfit {COMMAND}`")
    checkpoint = run.latest_checkpoint()
    if run.model.is_dir() and (checkpoint is None or checkpoint.has_frozen_weights):
        return str(run.model), checkpoint
    if checkpoint is None:
        raise InputError(f"{run.path} has no checkpoint yet")
    base = checkpoint.config["model"]
    if run.model.is_dir() and Path(base).is_absolute() and not Path(base).exists():
        log.warning("%s, which the checkpoint's adapters are for, is gone: this is %s", base, run.model)
        return str(run.model), None
    return base, checkpoint


def _encode_turn(pretrained: Pretrained, prompt: Prompt) -> tuple[list[int], list[int], list[int]]:
    """What the model reads, the part of that to print, and the tokens that end a sample."""
    chat = Chat(pretrained, date.today())
    turns = (("system", prompt.system), ("user", prompt.text))
    return (
        chat.prompt(
            [{"role": role, "content": text} for role, text in turns if text], prompt.is_for_reasoning
        ),
        [],
        chat.stop_tokens,
    )


def _encode_text(pretrained: Pretrained, prompt: Prompt) -> tuple[list[int], list[int], list[int]]:
    tokenizer, start = pretrained.tokenizer, pretrained.start_tokens
    if shown := pretrained.encoder.encode(prompt.text):
        return start * (shown[:1] != start) + shown, shown, []
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if first is None:
        raise InputError(f"{pretrained.source} has no token that starts a text: give a --prompt")
    return [first], [], []
