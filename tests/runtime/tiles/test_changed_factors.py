"""Tiled logits whose factors change, or that are compared with themselves."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.runtime.tiles.lazy_tensor import LazyTensor
from tests.support import MiB

pytestmark = pytest.mark.usefixtures("device", "sizes_worked_out_once")

PRODUCTS = {
    "linear": lambda head, h: head(h),
    "three dimensions": lambda head, h: head(h.view(4, -1, 16)).flatten(0, 1),
    "transposed": lambda head, h: h @ head.weight.t(),
    "matrix": lambda head, h: h @ head.matrix,
}


def outcome(program, limit):
    torch.manual_seed(0)
    head, h, labels = (
        nn.Linear(16, 1024),
        torch.randn(192, 16, requires_grad=True),
        torch.randint(1024, (192,)),
    )
    head.matrix = nn.Parameter(torch.randn(16, 1024) / 4)
    with snugfit.Budget(limit, head) if limit else contextlib.nullcontext():
        result = program(head, h, labels)
    return result, h.grad, [p.grad for p in head.parameters()]


def assert_as_plain(program, limit=int(3.8 * MiB)):
    torch.testing.assert_close(outcome(program, limit), outcome(program, None), equal_nan=True)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("is_back_before_loss", [True, False])
def test_weights_swapped_for_their_signs_and_back(product, is_back_before_loss, always_deferred):
    def program(head, h, labels):
        weight = head.matrix if product == "matrix" else head.weight
        real, weight.data = weight.data, weight.data.sign()
        logits = PRODUCTS[product](head, h)
        if is_back_before_loss:
            weight.data = real
        loss = F.cross_entropy(logits, labels)
        weight.data = real
        loss.backward()
        return loss

    assert_as_plain(program, 8 * MiB)


def test_assigning_the_data_of_logits_is_refused():
    def program(head, h, labels):
        logits = head(h)
        logits.data = logits.data / 0.25

    with pytest.raises(RuntimeError, match=r"`\.data` of tiled logits"):
        outcome(program, int(3.8 * MiB))


def test_the_advice_of_that_refusal_works(always_deferred):
    def program(head, h, labels):
        logits = head(h)
        logits.data.copy_(logits.data / 0.25)
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        return loss

    assert_as_plain(program, 8 * MiB)


def test_logits_as_the_data_of_another_tensor():
    def program(head, h, labels):
        kept = torch.empty(0)
        kept.data = head(h).detach()
        return kept + 0

    assert_as_plain(program)


@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
def test_all_labels_ignored_with_a_derivative_of_higher_order(reduction, always_deferred):
    def program(head, h, labels):
        loss = F.cross_entropy(head(h), torch.full_like(labels, -100), reduction=reduction).sum()
        (gradient,) = torch.autograd.grad(loss, h, create_graph=True)
        gradient.square().sum().backward()
        return loss, gradient

    assert_as_plain(program, 16 * MiB)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_bias_changed_before_backward(reduction):
    def program(head, h, labels):
        loss = F.cross_entropy(head(h), labels, reduction=reduction).mean()
        with torch.no_grad():
            head.bias.add_(torch.arange(1024.0))
        loss.backward()
        return loss + 0

    assert_as_plain(program)


@pytest.mark.parametrize("mebibytes", [21, 22, 24, 30])
def test_old_logits_after_a_fused_update_outside_the_block(mebibytes, device):
    # An accelerator's allocator may add 1 MiB to the weight, its gradient, its two moments and each copy.
    limit = (mebibytes + (0 if device.type == "cpu" else 6)) * MiB
    head, h, labels = nn.Linear(128, 8192), torch.randn(1024, 128), torch.randint(8192, (1024,))
    optimizer = torch.optim.AdamW(head.parameters(), 0.1, fused=True)
    expected, budget, kept = head(h)[:4].detach(), snugfit.Budget(limit, head, optimizer), []
    for _ in range(2):
        with budget:
            optimizer.zero_grad()
            kept.append(head(h))
            F.cross_entropy(kept[-1], labels).backward()
        optimizer.step()
    try:
        torch.testing.assert_close(kept[0].detach()[:4] + 0, expected)
    except snugfit.BudgetError as error:
        assert mebibytes < 30 and "cannot be read any more" in str(error)


@pytest.mark.parametrize("read", [lambda z: z[-1], lambda z: z[5:8], lambda z: z[::7]])
def test_a_row_has_the_same_bits_however_it_is_read(read):
    head = nn.Linear(256, 4096)
    budget = snugfit.Budget(14 * MiB, head)
    for _ in range(4):
        with budget, torch.no_grad():
            z = head(torch.randn(320, 256))
            assert isinstance(z, LazyTensor)
            best = read(z.masked_fill(z < z.topk(1).values, -math.inf)).isfinite().sum(-1)
            assert (best == 1).all()
            assert torch.equal(read(z).amax(-1), read(z.amax(-1)))


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("is_before_loss", [True, False])
def test_a_temperature_that_is_clamped_after_the_division(is_trained, is_before_loss, always_deferred):
    def program(head, h, labels):
        temperature, logits = torch.tensor(2.0, requires_grad=is_trained), head(h)
        logits /= temperature
        temperature.data.clamp_(max=1.5 if is_before_loss else 2)
        loss = F.cross_entropy(logits, labels)
        temperature.data.clamp_(max=1.5)
        loss.backward()
        return loss, temperature.grad

    assert_as_plain(program, 16 * MiB)


@pytest.mark.parametrize("shape", [(192, 16), (4, 48, 16)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_hook_on_logits_that_are_then_divided_in_place(shape, has_bias, always_deferred):
    """PyTorch's result is a view if it has three dimensions and a bias, and a view then loses its hooks."""

    def program(head, h, labels):
        logits = F.linear(h.view(shape), head.weight, head.bias if has_bias else None)
        logits.register_hook(lambda gradient: gradient * 3)
        logits /= 2
        return torch.autograd.grad(F.cross_entropy(logits.view(192, -1), labels), [logits, h])

    assert_as_plain(program, 16 * MiB)
