"""A causal language model as a run trains it: with its adapters, its frozen weights and its loss."""

import zlib
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, functional
from transformers import AutoModelForCausalLM, PreTrainedModel

from snugfit.errors import InputError
from snugfit.recipes.lm.adapters import adapted_layers, add_adapters, has_fused_experts
from snugfit.recipes.lm.holding import hold_frozen_weights
from snugfit.recipes.lm.own_terms import run_with_own_terms
from snugfit.recipes.lm.parts import idle_parts
from snugfit.recipes.lm.pretrained import Architecture
from snugfit.recipes.lm.settings import ALL_LINEAR, PLAIN_LAYERS, Tuning
from snugfit.recipes.lm.token_rows import TokenRows, untrained_among
from snugfit.runtime.pytorch.pages import bytes_of
from snugfit.sizes import format_size
from snugfit.training.checkpoints import Checkpoint
from snugfit.training.display import log
from snugfit.training.pieces import release

_FINGERPRINTED = 1024  # of each weight's elements
_SHARE_WORTH_A_WARNING = 0.1
_PROBED_TOKENS = 8
_SHARE_OF_RANGE = 0.5  # other texts give larger results than the probe does


class TunedModel:
    def __init__(self, architecture: Architecture, model: PreTrainedModel, tuning: Tuning) -> None:
        self._architecture, self.model, self.tuning = architecture, model, tuning
        self.parameter_count = model.num_parameters()
        self.fingerprint: int | None = None  # of the published weights, where they stay frozen
        if tuning.lora_rank and model.device.type != "meta":
            self.fingerprint = fingerprint_of(model)
        # Otherwise a refusal would advise turning off a cache that `loss` never asks for.
        self._publishes_cache = getattr(model.config, "use_cache", False)
        self.set_cache(False)
        if tuning.only_train_transformer_layers:
            _freeze_all_but_layers(model)
        for part in idle_parts(model):
            model.get_submodule(part).requires_grad_(False)
        self.token_rows = TokenRows(tuning.trained_tokens, model) if tuning.trained_tokens else None
        self.adapters = add_adapters(model, tuning) if tuning.lora_rank else None
        self._in_bf16: list[Tensor] = []
        if tuning.weights != "fp32":
            if self.adapters is None:  # it only writes text
                model.requires_grad_(False)
            else:
                self._require_plain_layers()
            self._in_bf16 = hold_frozen_weights(model, tuning.weights)
        if self.token_rows is not None:
            self.token_rows.attach(model)
        # `load` finds this by a probe. A model with no weights goes by its configuration.
        self._has_own_terms = bool(getattr(architecture.text_config, "output_router_logits", False))

    @classmethod
    def without_weights(cls, architecture: Architecture, tuning: Tuning) -> Self:
        """On the meta device, for estimates."""
        dtype = (tuning.weights != "fp32" and architecture.config.dtype) or torch.float32
        with torch.device("meta"):
            return cls(architecture, architecture.without_weights(AutoModelForCausalLM, dtype), tuning)

    @classmethod
    def load(
        cls,
        architecture: Architecture,
        tuning: Tuning,
        copies: int = 1,
        maybe_untrained: Collection[int] = (),
    ) -> Self:
        """Training will keep `copies` times the weights' size, with the optimizer's state.

        The tokens in `maybe_untrained` join the tuning's `trained_tokens` if their rows were never trained.
        """
        if tuning.weights == "fp32":
            model = architecture.load_weights(AutoModelForCausalLM, copies)
        else:
            model = architecture.map_weights(AutoModelForCausalLM)
        if maybe_untrained:
            found = untrained_among(maybe_untrained, model.get_output_embeddings().weight)
            tuning = replace(tuning, trained_tokens=tuple(sorted({*tuning.trained_tokens, *found})))
        if (
            tuning.lora_scope == PLAIN_LAYERS
            and tuning.lora_targets == ALL_LINEAR
            and has_fused_experts(model)
        ):
            log.info("The experts and their router get no adapters: those need fp32 weights and no dropout")
        tuned = cls(architecture, model, tuning)
        tuned._warn_of_unquantized_weights()
        if tuned._looks_ahead():
            raise InputError(
                f"{architecture.source} is not a causal language model: its outputs depend on later tokens"
            )
        tuned._find_own_terms()
        return tuned

    def _require_plain_layers(self) -> None:
        from peft.tuners.lora import Linear

        if others := [
            name for name, layer in adapted_layers(self.model).items() if type(layer) is not Linear
        ]:
            raise InputError(
                f"--weights {self.tuning.weights} takes adapters only on linear layers, and {others[0]} is "
                "not. Name the layers with --lora-targets, such as q_proj,v_proj."
            )

    def _warn_of_unquantized_weights(self) -> None:
        count = sum(weight.numel() for weight in self._in_bf16)
        if self.tuning.weights != "bf16" and count > self.parameter_count * _SHARE_WORTH_A_WARNING:
            log.warning(
                "%s of weights are in no plain linear layer, so they are held in bf16 and not in %s",
                *(format_size(count * torch.bfloat16.itemsize), self.tuning.weights),
            )

    def set_cache(self, is_on: bool) -> None:
        if self._publishes_cache:
            self.model.config.use_cache = is_on

    def _run(self, inputs: Tensor, positions: Tensor | None = None, labels: Tensor | None = None) -> Any:
        """With labels, the output's `loss` has what the model adds to the cross-entropy."""
        given: dict[str, Any] = {"input_ids": inputs, "use_cache": False}
        given |= {} if positions is None else {"position_ids": positions}
        return self.model(**given) if labels is None else run_with_own_terms(self.model, labels, **given)

    @torch.no_grad()
    def _probe(self, inputs: list[list[int]], positions: list[list[int]] | None = None) -> Tensor:
        given = (each and torch.tensor(each, device=self.model.device) for each in (inputs, positions))
        return self._run(*given).logits  # type: ignore[arg-type,no-any-return]

    def _looks_ahead(self) -> bool:
        """transformers loads encoders such as BERT as causal models, which would learn to copy answers."""
        return _differ(*self._probe([[1, 2], [1, 3]])[:, 0])

    @torch.no_grad()
    def _find_own_terms(self) -> None:
        ids = torch.tensor([[1, 2, 3]], device=self.model.device)
        try:
            output = self._run(ids, labels=ids)
        except (RuntimeError, TypeError, ValueError):  # it has no loss of its own that works
            return
        self._has_own_terms = output.loss is not None and bool(output.loss != 0)

    def overflows(self, dtype: torch.dtype) -> bool:
        """Whether a layer's result for a short text comes near the largest number of this type."""
        largest = [0.0]

        def note(_: Module, __: Any, result: Any) -> None:
            first = result[0] if isinstance(result, tuple) else result
            if isinstance(first, Tensor) and first.is_floating_point() and first.numel():
                largest.append(float(first.abs().max()))

        start = getattr(self._architecture.text_config, "bos_token_id", None)
        with ExitStack() as hooks:
            for module in self.model.modules():
                hooks.enter_context(module.register_forward_hook(note))
            self._probe([[1 if start is None else start, *range(2, _PROBED_TOKENS)]])
        return max(largest) > _SHARE_OF_RANGE * torch.finfo(dtype).max

    def require_packable(self) -> None:
        """An example must give the same logits after another one as alone. Some models ignore positions."""
        try:
            packed = self._probe([[1, 2, 3, 4, 5]], [[0, 1, 2, 0, 1]])[0, 3:]
        except (TypeError, ValueError):  # it takes none
            packed = None
        if packed is None or _differ(packed, self._probe([[4, 5]])[0]):
            raise InputError(
                f"--pack does not suit {self._architecture.source}: an example would see those before it"
            )

    def loss(self, inputs: Tensor, labels: Tensor, positions: Tensor | None = None) -> Tensor:
        """Not the model's own loss: some architectures shift the labels and some expect them shifted."""
        output = self._run(inputs, positions, labels if self._has_own_terms else None)
        rows, own_terms = output.logits.flatten(0, 1), output.get("loss")
        del output
        rows = rows.float()  # logits of a narrower type are freed
        loss = functional.cross_entropy(rows, labels.flatten())
        return loss if own_terms is None else loss + own_terms

    def require_base_of(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.has_frozen_weights and checkpoint.config.get("fingerprint") != self.fingerprint:
            raise InputError(
                f"{checkpoint.path} holds adapters for other weights than {self._architecture.source} has. "
                f"Give the model that they were trained on, which was {checkpoint.config['model']}, or go "
                "on from the run's merged model: give its folder as --model, with a new --out."
            )


def _differ(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).abs().max() > 1e-4 * one.abs().max())


def fingerprint_of(model: Module) -> int:
    """A checksum of the start of each weight, in bf16 so that it is the same however they were loaded."""
    checksum = 0
    for weight in model.parameters():
        start = weight.detach().flatten()[:_FINGERPRINTED].to(torch.bfloat16, copy=True)
        checksum = zlib.crc32(bytes_of(start.untyped_storage()), checksum)
        release(weight)
    return checksum


def _freeze_all_but_layers(model: Module) -> None:
    stacks = [module for module in model.modules() if isinstance(module, ModuleList)]
    if not stacks:
        raise InputError("--only_train_transformer_layers finds no list of layers in this model")
    model.requires_grad_(False)
    for stack in stacks:
        stack.requires_grad_(True)
