"""Programs on which a careless replay gives a wrong gradient with no error.

Each runs plainly, and then with every saved tensor dropped wherever it calls `drop()`.
"""

import copy
import ctypes

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import snugfit
from tests.support import MiB, drop_everything, in_bf16, random_state

pytestmark = pytest.mark.usefixtures("device", "sizes_worked_out_once")

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 64)
        self.norm = nn.BatchNorm1d(64)
        self.lstm = nn.LSTM(64, 64)
        self.table = nn.Embedding(100, 64, max_norm=1.0)
        self.register_buffer("scale", torch.rand(64))

    def forward(self, x):
        return self.b(self.a(x).sin().cos()).sin()


def outcome(function, is_budgeted):
    torch.manual_seed(0)
    net, x = Net(), torch.randn(512, 64)
    budget = snugfit.Budget(64 * MiB, net, exact=True)
    if is_budgeted:
        with budget:
            result = function(net, x, lambda: drop_everything(budget))
        assert budget.report().recompute_share > 0
    else:
        result = function(net, x, lambda: None)
    return result, [p.grad for p in net.parameters()], net.state_dict(), x, random_state()


def needs_the_cpu():
    if torch.get_default_device().type != "cpu":
        pytest.skip("only the CPU's memory can be written from outside PyTorch")


def finish(y, drop):
    loss = y.sin().cos().sum()
    del y
    drop()
    loss.backward()
    return loss


@program
def random_numbers(net, x, drop):
    loss = finish(F.dropout(net(x)).sin() * torch.rand(512, 64) + torch.randn_like(x), drop)
    return loss, torch.rand(3)


@program
def an_explicit_generator(net, x, drop):
    generator = torch.Generator(x.device).manual_seed(5)
    y = net(x) * torch.randn(512, 64, generator=generator) * torch.empty_like(x).uniform_(generator=generator)
    return finish(y, drop), generator.get_state()


@program
def running_statistics(net, x, drop):
    return finish(net.norm(net.norm(net(x)).sin()), drop)


@program
def statistics_read_and_then_updated(net, x, drop):
    frozen = (net(x) - net.norm.running_mean).sin().cos()
    drop()
    return finish(net.norm(frozen), drop)


@program
def rrelu_fills_its_noise_after_saving_it(net, x, drop):
    return finish(F.rrelu(net(x), training=True), drop)


@program
def a_saved_tensor_changed_through_data(net, x, drop):
    hidden = net(x)
    y = hidden.sin()
    hidden.data.add_(1)
    del hidden
    return finish(y, drop)


@program
def a_saved_tensor_changed_through_numpy(net, x, drop):
    needs_the_cpu()
    hidden = net(x)
    y = hidden.sin().cos().sin()
    drop()
    hidden.detach().numpy()[:] += 1
    del hidden
    return finish(y, drop)


@program
def an_input_that_numpy_overwrites(net, x, drop):
    needs_the_cpu()
    small, large = np.ones(64, np.float32), np.ones((512, 64), np.float32)
    y = (net(x) + torch.from_numpy(small)).sin().cos()
    y = (y + torch.from_numpy(large)).sin().cos()
    drop()
    small[:], large[:] = 2, 3
    return finish(y, drop)


@program
def an_input_later_shared_with_numpy(net, x, drop):
    needs_the_cpu()
    offset = x.clone().detach()
    with torch.no_grad():
        offset = offset * 2
    y = (net(x) + offset).sin().cos()
    drop()
    offset.numpy()[:] = 0
    return finish(y, drop)


def overwrite_unseen(tensor):
    needs_the_cpu()
    ctypes.memset(tensor.data_ptr(), 0, 1024)
    return tensor


class RawKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        result = overwrite_unseen(tensor * 2)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class RawInPlaceKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, is_declared):
        if is_declared:
            ctx.mark_dirty(tensor)
        return overwrite_unseen(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@program
def a_custom_kernel(net, x, drop):
    return finish(RawKernel.apply(net(x)).sin(), drop)


@program
def a_custom_kernel_in_place(net, x, drop):
    return finish(RawInPlaceKernel.apply(RawInPlaceKernel.apply(net(x) * 2, True).sin() * 2, False), drop)


@program
def an_input_and_a_buffer_overwritten(net, x, drop):
    y = (net(x.clone()) + x + net.scale).sin().cos()
    drop()
    x.zero_()
    net.scale.mul_(3)
    return finish(y, drop)


@program
def a_weight_overwritten(net, x, drop):
    y = net(x).sin()
    drop()
    with torch.no_grad():
        net.a.bias.add_(1)
    net.b.weight.data.clamp_(-0.01, 0.01)
    return finish(y, drop)


@program
def a_weight_given_other_data(net, x, drop):
    y = net(x).sin()
    drop()
    net.a.bias.data = torch.zeros(64)
    return finish(y, drop)


@program
def an_embedding_that_renormalises(net, x, drop):
    y = net(net.table(torch.arange(512) % 50)).sin()
    drop()
    return finish(y + net.table(torch.arange(512) % 100), drop)


@program
def conjugate_and_negative_views(net, x, drop):
    z = torch.complex(net(x), net.a(x))
    y = (z.conj() * z.sin()).conj().imag.sin() * (z.mH @ z).abs().mean()
    del z
    return finish(y, drop)


@program
def a_kernel_that_depends_on_grad_mode(net, x, drop):
    return finish(net.lstm(net(x).view(32, 16, 64))[0], drop)


@program
def backward_under_autocast(net, x, drop):
    y = net(x)
    with in_bf16():
        return finish(y + net.a(x), drop)


@program
def settings_changed_before_backward(net, x, drop):
    y = (net(x) * torch.ones(512, 64).cumsum(0)).sin()
    torch.set_default_dtype(torch.float64)
    try:
        return finish(y, drop)
    finally:
        torch.set_default_dtype(torch.float32)


@program
def products(net, x, drop):
    return finish(
        (1 + net(x) / 9).prod(1) + (1 + net(x) / 9).cumprod(1).sum(1) + (1 + net(x) / 999).prod(), drop
    )


@program
def writes_through_views(net, x, drop):
    y = net(x) * 2
    y[:, :8] += y[:, 8:16].clone().sin()
    y.t()[20].zero_()
    y.view(-1)[::3].mul_(2)
    return finish(F.relu_(y), drop)


@program
def a_tensor_resized_and_used_as_out(net, x, drop):
    out = torch.empty(0)
    torch.add(x, 1, out=out)
    y = (net(x) + out).sin()
    drop()
    out.resize_(1024, 64).fill_(7)
    return finish(y, drop)


@program
def a_retained_graph(net, x, drop):
    loss = net(x).sum()
    drop()
    loss.backward(retain_graph=True)
    return finish(loss, drop)


@program
def a_gradient_of_a_gradient(net, x, drop):
    loss = net(x).sum()
    drop()
    (slope,) = torch.autograd.grad(loss, net.a.weight, create_graph=True)
    return finish(slope, drop)


@program
def several_forwards_before_backward(net, x, drop):
    first, second = net(x).sum(), net(x + 1).sum()
    return finish(first, drop), finish(second + net(x).sum(), drop)


@program
def hooks_run_once(net, x, drop):
    calls = []
    net.a.register_forward_hook(lambda *_: calls.append(0))
    y = net(x)
    y.register_hook(lambda gradient: calls.append(1))
    return finish(y, drop), calls


@program
def a_gradient_that_a_hook_keeps(net, x, drop):
    kept = []
    hidden = net(x)
    first, second = hidden * 2, hidden + 1
    second.register_hook(kept.append)
    return finish(first.sin() + second.sin(), drop), kept


@program
def two_optimizers_taking_turns(net, x, drop):
    fake = net.a(x).sin().cos()
    finish(net.b(fake.detach()), drop)
    torch.optim.SGD(net.b.parameters(), lr=0.1).step()
    return finish(net.b(fake), drop)


@pytest.mark.parametrize("function", PROGRAMS)
def test_equals_plain_pytorch(function):
    torch.testing.assert_close(outcome(function, True), outcome(function, False), rtol=0, atol=0)


def test_an_in_place_change_is_still_an_error():
    net = Net()
    with snugfit.Budget(64 * MiB, net), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y = net(torch.randn(8, 64)).exp()
        y.add_(1)
        y.sum().backward()


def dropped_forward(net, x):
    budget = snugfit.Budget(64 * MiB, net)
    with budget:
        loss = net(x).sum()
        drop_everything(budget)
    assert budget.report().dropped_by_module
    return budget, loss


@pytest.mark.parametrize("is_in_a_later_block", [False, True])
def test_backward_after_the_block(is_in_a_later_block):
    net, x, offset = Net(), torch.randn(512, 64), torch.randn(512, 64)
    plain = copy.deepcopy(net)
    plain(x + offset).sum().backward()
    budget = snugfit.Budget(64 * MiB, net)
    with budget:
        loss = net(x + offset).sum()
        drop_everything(budget)
    offset.zero_()
    if is_in_a_later_block:
        with budget:
            loss.backward()
    else:
        loss.backward()
    assert torch.equal(net.a.weight.grad, plain.a.weight.grad)


def test_a_weight_changed_between_blocks_is_an_error_and_not_a_wrong_gradient():
    net = Net()
    _, loss = dropped_forward(net, torch.randn(512, 64))
    net.a.bias.data.add_(1)
    with pytest.raises(RuntimeError, match="can no longer be recomputed"):
        loss.backward()


def test_the_fused_encoder_layer_is_still_used_when_exact():
    layer, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(2, 40, 32)
    with torch.no_grad():
        expected = layer(x)
        with snugfit.Budget(64 * MiB, layer, exact=True):
            assert torch.equal(layer(x), expected)


def test_torch_func_is_refused_with_the_reason():
    with pytest.raises(RuntimeError, match="outside its block"), snugfit.Budget(64 * MiB, Net()):
        torch.func.grad(torch.sin)(torch.tensor(1.0))
