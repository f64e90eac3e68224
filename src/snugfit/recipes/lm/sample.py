"""`lm sample`: text from a run, a folder or a hub model."""

import itertools
import sys
from pathlib import Path

import torch

from snugfit.errors import InputError
from snugfit.recipes.lm.adapters import add_adapters
from snugfit.recipes.lm.generation import continue_prompts, sample_length
from snugfit.recipes.lm.pretrained import Pretrained, find_model
from snugfit.recipes.lm.settings import COMMAND, ModelChoice, Sampling
from snugfit.training.checkpoints import Checkpoint
from snugfit.training.devices import choose_device
from snugfit.training.display import Display, numbered_sample
from snugfit.training.run_folder import RunFolder


def sample(
    choice: ModelChoice,
    sampling: Sampling,
    display: Display,
    *,
    prompt: str,
    count: int | None,
    batch_size: int,
    seed: int | None,
    device: str,
) -> None:
    """Print `count` samples, or with `None`, go on until interrupted."""
    chosen_device = choose_device(device)
    source, checkpoint = _find_weights(choice)
    display.announce(f"Loading {checkpoint.path if checkpoint else source}")
    pretrained = Pretrained(source)
    context, shown = _encode_prompt(pretrained, prompt)
    length = sample_length(pretrained, sampling.length, len(context), "--length")
    model = pretrained.load_model()
    if checkpoint is not None:
        if rank := checkpoint.config.get("lora_rank"):
            add_adapters(model, rank).eval()
        checkpoint.restore_weights(model)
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
        )
        for number, tokens in enumerate(continuations, first + 1):
            display.write(numbered_sample(number, pretrained.tokenizer.decode(shown + tokens)), sys.stdout)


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
    if run.model.is_dir():
        return str(run.model), checkpoint
    if checkpoint is None:
        raise InputError(f"{run.path} has no checkpoint yet")
    return checkpoint.config["model"], checkpoint


def _encode_prompt(pretrained: Pretrained, prompt: str) -> tuple[list[int], list[int]]:
    """What the model reads, and the part of that to print."""
    tokenizer = pretrained.tokenizer
    shown = pretrained.encoder.encode(prompt)
    if shown:
        wants_start = tokenizer.encode(prompt, verbose=False)[0] == tokenizer.bos_token_id != shown[0]
        return [tokenizer.bos_token_id] * wants_start + shown, shown
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start is None:
        raise InputError(f"{pretrained.source} has no token that starts a text: give a --prompt")
    return [start], []
