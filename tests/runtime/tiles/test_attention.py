"""Attention trains in less memory than one tokens x tokens matrix."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import snugfit
from snugfit.runtime.tiles import lazy_tensor
from tests.runtime.tiles.layers import WIDTH, Stack, assert_fits, limit_for
from tests.support import backward_of

pytestmark = pytest.mark.usefixtures("device", "sizes_worked_out_once")

TOKENS = 576
SQUARE = 4 * TOKENS**2


class Attention(nn.Module):
    def __init__(self, attend, heads=2):
        super().__init__()
        self.qkv, self.attend, self.heads = nn.Linear(WIDTH, 3 * WIDTH), attend, heads

    def forward(self, x):
        if self.heads is None:
            return self.attend(*self.qkv(x).chunk(3, -1))
        parts = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.attend(*parts).transpose(1, 2).flatten(2)


def causal():
    positions = torch.arange(TOKENS)
    return positions[:, None] >= positions


def packed():
    documents = torch.arange(TOKENS) // 100
    return causal() & (documents[:, None] == documents)


def padded():
    keeps = torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 50]])
    return causal() & keeps[:, None, None, :]


def additive():
    return torch.full((TOKENS, TOKENS), -math.inf).triu(1)


def by_distance():
    positions = torch.arange(TOKENS)
    return -(positions[:, None] - positions).abs() * torch.tensor([0.1, 0.01])[:, None, None]


def shifted_softmax(scores):
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def fused(mask):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask())


FUSED = {
    "packed": fused(packed),
    "padded": fused(padded),
    "additive": fused(additive),
    "a bias for each head": fused(by_distance),
}
BY_HAND = {
    "by hand": lambda q, k, v: (q @ k.mT / 2 + additive()).softmax(-1) @ v,
    "soft cap": lambda q, k, v: (3 * (q @ k.mT / 3).tanh()).masked_fill_(~padded(), -1e9).softmax(-1) @ v,
    "einsum": lambda q, k, v: torch.einsum(
        "bhqk,bhkd->bhqd", shifted_softmax(torch.einsum("bhqd,bhkd->bhqk", q, k)), v
    ),
}
FORMS = FUSED | BY_HAND


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_attention(form, request):
    if form in BY_HAND:
        request.getfixturevalue("few_tiles")
    assert_fits(Stack(lambda: Attention(FORMS[form]), layers=1, shape=(2, TOKENS)), SQUARE - 1)


def test_attention_on_plain_matrices_is_no_loss_head(few_tiles):
    def attend(q, k, v):
        return ((q @ k.T / 2).tanh() + additive()).softmax(-1) @ v

    assert_fits(Stack(lambda: Attention(attend, heads=None), shape=(TOKENS,)), SQUARE - 1)


@pytest.mark.parametrize("batch", ["padded", "packed", "eager"])
def test_a_llama(batch, request):
    if batch == "eager":
        request.getfixturevalue("few_tiles")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    kernel = "eager" if batch == "eager" else "sdpa"
    config = LlamaConfig(
        num_hidden_layers=2, vocab_size=8, use_cache=False, attn_implementation=kernel, **sizes
    )
    ids, positions = torch.randint(8, (1, TOKENS)), torch.arange(TOKENS)[None]
    extra = {"position_ids": positions % 200} if batch == "packed" else {"attention_mask": positions < 500}
    step = backward_of(lambda model: model(input_ids=ids, labels=ids, **extra).loss)
    assert_fits(LlamaForCausalLM(config), SQUARE - 1, step)


@pytest.mark.parametrize(("room", "is_fused"), [(3 * SQUARE, True), (SQUARE, False)])
def test_a_mask_that_fits_keeps_an_accelerators_fused_kernels(accelerator, room, is_fused, monkeypatch):
    forced, force = [], lazy_tensor.sdpa_kernel
    monkeypatch.setattr(
        lazy_tensor, "sdpa_kernel", lambda backend: (forced.append(backend), force(backend))[1]
    )
    model = Stack(lambda: Attention(FUSED["packed"]), layers=1, shape=(1, TOKENS))
    with snugfit.Budget(limit_for(model, room), model), torch.no_grad():
        assert type(packed()) is lazy_tensor.LazyTensor
        query = torch.ones(1, 1, TOKENS, 8)
        F.scaled_dot_product_attention(query, query, query, packed())
    assert (not forced) == is_fused
