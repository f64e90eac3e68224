"""The task of `lm train`: next-token prediction on windows of a text, or on the replies in conversations."""

import copy
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, fields, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from snugfit.errors import InputError
from snugfit.recipes.hub import ADAM_COPIES
from snugfit.recipes.lm import token_rows, updates
from snugfit.recipes.lm.corpus import Corpus
from snugfit.recipes.lm.data import Data, ExampleData, WindowData, resized, with_noise
from snugfit.recipes.lm.examples import Examples, Tokenizing
from snugfit.recipes.lm.export import export
from snugfit.recipes.lm.generation import continue_prompts, sample_length
from snugfit.recipes.lm.model import TunedModel
from snugfit.recipes.lm.pretrained import Pretrained, window_length
from snugfit.recipes.lm.remedies import Variant, remedies
from snugfit.recipes.lm.settings import COMBINE, Batching, TrainSettings
from snugfit.recipes.lm.template_choice import STORED_NAME, choose_template
from snugfit.recipes.lm.tuning import settle_tuning
from snugfit.text.epochs import Epochs
from snugfit.training.devices import choose_device
from snugfit.training.display import Display, counted, log
from snugfit.training.run_folder import Start
from snugfit.training.settings import RunSettings
from snugfit.training.task import Batch, Remedy, Task


class NextToken(Task):
    """Its model has no weights until `load`, so that bad data and a hopeless budget are refused quickly."""

    memory_advice = (
        "a higher --budget, --lora-rank with --weights nf4, --optimizer adamw8bit, or a lower --batch_size, "
        "--seq-len, --val_batch_size or --sample_length"
    )

    def __init__(
        self,
        source: str,
        settings: TrainSettings,
        run: RunSettings,
        start: Start,
        processes: int,
        display: Display,
    ) -> None:
        checkpoint = start.checkpoint
        self._settings, self._checkpoint, self._processes = settings, checkpoint, processes
        self._tuning, self._display = settle_tuning(settings.tuning, checkpoint), display
        self._updates, self.clip_norm = settings.updates, settings.updates.clip_norm
        self._device = choose_device(run.device)
        self._settle_what_is_stored(source, run)
        names = [settings.dataset] + ([] if settings.val_dataset is None else [settings.val_dataset])
        corpora = [Corpus(name, settings.text, excluding=run.out) for name in names]
        _require_flags_to_suit(corpora, settings)
        display.announce(f"Loading {source}")
        template = choose_template(settings.chat_template, checkpoint)
        self.files = {STORED_NAME: json.dumps(template)} if template else {}
        self._pretrained = pretrained = Pretrained(source, template)
        length = window_length(pretrained, settings.batching.seq_len)
        self._batching = replace(settings.batching, seq_len=length)
        self._sample_length = sample_length(pretrained, settings.sampling.length, 1, "--sample_length")
        self._take(TunedModel.without_weights(pretrained, self._tuning))
        began = (checkpoint.config if checkpoint else {}).get("began", date.today().isoformat())
        tokenizing = Tokenizing(pretrained, length, settings.text, date.fromisoformat(began))
        self._data, *held_out = (self._read(corpus, tokenizing, run.seed) for corpus in corpora)
        _require_flags_to_apply([self._data, *held_out], settings)
        self.epochs, self.data_fingerprint = self._data.epochs, self._data.fingerprint
        self._choose_token_rows(start)
        validated = held_out or [self._data] * bool(run.val_every)
        self.validation_batches: list[Batch] = [
            batch for data in validated for batch in data.validation_batches()
        ]
        self.settings = {
            "model": source,
            "began": began,
            **{name: getattr(settings, name) for name in ("dataset", "val_dataset", "noise", "sample_num")},
            **asdict(settings.text),
            "combine": COMBINE if settings.text.combine is None else settings.text.combine,
            **asdict(self._batching),
            **asdict(self._tuning),
            **asdict(self._updates),
            "sample_length": self._sample_length,
            "top_k": settings.sampling.top_k,
            "top_p": settings.sampling.top_p,
        }

    def _settle_what_is_stored(self, source: str, run: RunSettings) -> None:
        """Adapters alone are of use only while the weights under them can be loaded again."""
        is_replaced_by_run = Path(source).is_absolute() and Path(source).is_relative_to(run.out.resolve())
        if is_replaced_by_run and (run.fsdp or self._tuning.weights != "fp32"):
            flag = "--fsdp" if run.fsdp else "--weights"
            raise InputError(f"{flag} reads {source} again at the end, and the run replaces it: change --out")
        self._needs_whole_checkpoints = is_replaced_by_run or bool(
            self._checkpoint and self._checkpoint.has_frozen_weights
        )
        self.stores_frozen_weights = self._needs_whole_checkpoints or not self._tuning.lora_rank

    def _choose_token_rows(self, start: Start) -> None:
        """A model that does not stop at the end of a turn has not been trained on the template's tokens."""
        self._maybe_untrained: set[int] = set()
        freezes_rows = self._tuning.lora_rank or self._tuning.only_train_transformer_layers
        if start.resumes or self._tuning.trained_tokens or not freezes_rows:
            return
        if isinstance(self._data, ExampleData):
            examples, published = self._data.examples, self._pretrained.stop_tokens
            self._maybe_untrained, self.new_weights = examples.markup_tokens, token_rows.PREFIX
            if examples.closing_tokens.difference(published):
                tokens = examples.markup_tokens.difference(published, self._pretrained.start_tokens)
                self._tuning = replace(self._tuning, trained_tokens=tuple(sorted(tokens)))
                self._take(TunedModel.without_weights(self._pretrained, self._tuning))

    def describe(self, is_dry_run: bool) -> None:
        data, tokenizer = self._data, self._pretrained.tokenizer
        if isinstance(data, ExampleData):
            data.describe(is_dry_run)
        elif is_dry_run:
            [first, *_] = data.batches(1, np.random.default_rng(0))
            log.info("A window, all of which is trained:\n%s", tokenizer.decode(first.tensors["inputs"][0]))
            log.info("An epoch is %s", counted(data.epochs.steps, "step"))
        if is_dry_run and data.stop_tokens:
            log.info("The model will stop on %s", self._spelled(data.stop_tokens))

    def _spelled(self, tokens: Iterable[int]) -> str:
        return ", ".join(self._pretrained.tokenizer.convert_ids_to_tokens(list(tokens)))

    def epochs_under(self, config: Mapping[str, Any]) -> Epochs:
        batching = Batching(**{each.name: config[each.name] for each in fields(Batching)})
        return self._data.epochs_for(batching, config["processes"], config["seed"])

    def _read(self, corpus: Corpus, tokenizing: Tokenizing, seed: int) -> Data:
        length = tokenizing.length
        if not corpus.record_files:
            windows, fingerprint = corpus.windows(length, self._pretrained.encoder, self._display)
            return WindowData(windows, self._batching, self._processes, fingerprint)
        examples = Examples(corpus.source, corpus.record_files, tokenizing, self._display)
        return ExampleData(examples, length, self._batching, self._processes, seed)

    def _take(self, tuned: TunedModel) -> None:
        self._tuned, self.model = tuned, tuned.model

    def load(self) -> None:
        self._display.show("fetching and loading the weights")
        tuning = self._tuning
        trains_all = not (tuning.lora_rank or tuning.only_train_transformer_layers)
        copies = ADAM_COPIES if trains_all and self._updates.optimizer in ("adam", "adamw") else 1
        self._take(TunedModel.load(self._pretrained, tuning, copies, self._maybe_untrained))
        self._tuning = self._tuned.tuning
        self.settings["trained_tokens"] = tokens = list(self._tuning.trained_tokens)
        if tokens and self._maybe_untrained:
            log.info(
                "The model has not learned %s, so their embeddings are trained too", self._spelled(tokens)
            )
        self._maybe_untrained = set()
        if self._checkpoint is not None:
            self._tuned.require_base_of(self._checkpoint)
        if self._batching.pack:
            self._tuned.require_packable()
        if not self.stores_frozen_weights:
            self.settings["fingerprint"] = self._tuned.fingerprint

    def in_steps(self, settings: RunSettings) -> RunSettings:
        settings = super().in_steps(settings)
        total, warmup = self.last_step, self._updates.warmup_steps
        if self._updates.schedule != "constant":
            self.settings["schedule_steps"] = total
        if total is not None and warmup > total:
            log.warning("the run ends at step %d, within its %d steps of warm-up", total, warmup)
        return settings

    def make_optimizer(self) -> Optimizer:
        return updates.make_optimizer(self.model, self._updates, self._device)

    def learning_rate(self, step: int) -> float | None:
        return updates.learning_rate(self._updates, step, self.last_step)

    def batches(self, step: int, random: np.random.Generator, processes: int) -> list[Batch]:
        batches = self._data.batches(step, random)
        if self._settings.noise:
            return with_noise(batches, self._settings.noise, self._pretrained.encoder.vocabulary_size, random)
        return batches

    def heaviest_batches(self) -> list[Batch]:
        batching = self._batching
        heaviest = self._data.heaviest_batch(batching.batch_size, batching.seq_len or self._data.longest)
        return [heaviest] * batching.accumulate_gradients * self._processes

    def remedies(self) -> Iterator[list[Remedy]]:
        without_weights = functools.cache(functools.partial(TunedModel.without_weights, self._pretrained))

        def task_for(variant: Variant) -> NextToken:
            task, batching = copy.copy(self), variant.batching
            task._take(without_weights(variant.tuning))
            task._updates, task._batching = variant.updates, batching
            task.validation_batches = [
                resized(batch, batching.val_batch_size, batching.seq_len or self._data.longest)
                for batch in self.validation_batches[:1]
            ]
            return task

        given = Variant("", self._tuning, self._updates, self._batching)
        may_freeze = not (self._needs_whole_checkpoints or self._tuning.only_train_transformer_layers)
        for kind in remedies(given, self._data, bool(self.validation_batches), may_freeze):
            yield [Remedy(variant.flags, functools.partial(task_for, variant)) for variant in kind]

    def loss(self, tensors: dict[str, Tensor]) -> Tensor:
        return self._tuned.loss(**tensors)

    def samples(self, random: np.random.Generator, tick: Callable[[], None]) -> list[str]:
        pretrained, sampling, stop_tokens = self._pretrained, self._settings.sampling, self._data.stop_tokens
        samples = []
        for prompt in self._data.prompts(self._settings.sample_num, random):
            room = self._sample_length if pretrained.context is None else pretrained.context - len(prompt)
            length = min(self._sample_length, room)
            [tokens] = continue_prompts(
                self._tuned.model, torch.tensor([prompt]), length, sampling, tick, stop_tokens
            )
            samples.append(pretrained.tokenizer.decode(prompt * bool(stop_tokens) + tokens))
        return samples

    def export(self, folder: Path) -> None:
        export(self._tuned, self._pretrained, list(self._data.stop_tokens), folder)
        self._pretrained.tokenizer.save_pretrained(folder)


def _require_flags_to_suit(corpora: list[Corpus], settings: TrainSettings) -> None:
    source, are_records = corpora[0].source, [bool(corpus.record_files) for corpus in corpora]
    if settings.batching.pack and not are_records[0]:
        raise InputError(
            f"--pack is for records, and {source} is read as text, whose windows are always full"
        )
    if settings.text.fields and not any(are_records):
        raise InputError(f"--field is for records, and {source} is read as text: give --format json or csv")
    if settings.text.combine is not None and all(are_records):
        raise InputError(f"--combine joins text files, and {source} has records: --pack joins those")


def _require_flags_to_apply(data_sets: list[Data], settings: TrainSettings) -> None:
    read = [data.examples for data in data_sets if isinstance(data, ExampleData)]
    if settings.chat_template is not None and not any(examples.chat for examples in read):
        raise InputError(f"--chat-template is for conversations, and {settings.dataset} has none")
    for name in settings.text.ignored_fields:
        if not any(examples.ignored.was_found(name) for examples in read):
            raise InputError(
                f"--ignore-field names {name}, which no record or turn of {settings.dataset} has"
            )
