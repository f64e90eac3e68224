"""An offloaded model is an ordinary model to any code that snugfit does not see."""

import copy
import ctypes
import gc
import io
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import snugfit
from snugfit.runtime.pytorch.tensors import unobserved
from tests.runtime.offload.test_offloaded_models import language_loss, tied
from tests.runtime.offload.training import assert_exact_in_half_the_weights, stack, stack_step
from tests.runtime.test_architectures import build
from tests.support import adamw, backward_of, weight_bytes

pytestmark = pytest.mark.usefixtures("device")


def offloading(model, optimizer=None, **options):
    return snugfit.Budget(weight_bytes(model) // 2, model, optimizer, exact=True, offload=True, **options)


def assert_equal(ours, plain):
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def test_saving_loading_copying_and_generating():
    def outcome(offloads):
        model, _ = build(tied)
        optimizer, kept = adamw(model), model.state_dict()
        budget = offloading(model, optimizer) if offloads else torch.enable_grad()

        def update():
            with budget:
                backward_of(language_loss)(model)
                optimizer.step()
                optimizer.zero_grad()

        update()
        torch.save([model.state_dict(), optimizer.state_dict()], saved := io.BytesIO())
        twin = copy.deepcopy(model)
        update()
        weights, state = torch.load(io.BytesIO(saved.getvalue()))
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        del weights, state
        update()
        budget = None
        text = model.eval().generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=2, pad_token_id=0)
        return kept, twin.state_dict(), optimizer.state_dict()["state"], text, model.double().state_dict()

    assert_equal(outcome(True), outcome(False))


def test_a_write_between_blocks_survives_the_next_move():
    model, x = stack(), torch.randn(2, 128)
    budget = offloading(model)
    for _ in range(2):
        with budget, torch.no_grad():
            model(x)
        for weight in model.parameters():
            weight.data.mul_(2)
    with budget, torch.no_grad():
        ours = model(x), model(x)
    torch.manual_seed(0)
    plain = stack()
    plain.load_state_dict({name: 4 * weight for name, weight in plain.state_dict().items()})
    assert_equal((ours[1], model.state_dict()), (plain(x), plain.state_dict()))


def test_a_second_budget_takes_over_the_homes_and_the_first_frees_its_model():
    model = stack()
    with offloading(model):
        stack_step(model)
    with offloading(model) as second:
        pass
    assert second.report().moved_bytes == 0
    gc.disable()
    try:
        weight = weakref.ref(model[0].weight.untyped_storage())
        del model, second
        assert weight() is None
    finally:
        gc.enable()


def test_an_error_in_mid_step_leaves_the_weights_and_the_budget_as_they_were():
    def step(model):
        def fail(_):
            raise KeyboardInterrupt

        with model[6].weight.register_hook(fail), pytest.raises(KeyboardInterrupt):
            stack_step(model)
        model.zero_grad()
        return stack_step(model)

    assert_exact_in_half_the_weights(stack(), step)
    model = stack()
    before, budget = copy.deepcopy(model.state_dict()), offloading(model, adamw(model))
    with pytest.raises(snugfit.BudgetError), budget:
        stack_step(model)
        stack_step(model, rows=4096)
    assert_equal(model.state_dict(), before)


def test_a_backward_in_a_later_block_and_a_graph_that_outlives_an_update():
    def gradients(offloads):
        torch.manual_seed(0)
        model, x = stack(), torch.randn(64, 128)
        budget = offloading(model) if offloads else torch.enable_grad()
        with budget:
            loss = model(x).sum()
        with budget:
            for layer in model[::2]:
                layer.bias.data.add_(1)  # backward does not read a bias, but a replay would
            loss.backward()
        return [weight.grad for weight in model.parameters()]

    assert_equal(gradients(True), gradients(False))


class ThroughPointers(torch.autograd.Function):
    """Keeps its weight on `ctx`, as bitsandbytes does, and allocates while it holds a pointer."""

    @staticmethod
    def copy_of(weight):
        address = torch._C.TensorBase.data_ptr(weight)
        copies = [torch.empty_like(weight).fill_(float("nan")) for _ in range(24)]
        ctypes.memmove(copies[-1].data_ptr(), address, weight.nbytes)
        return copies[-1]

    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x @ ThroughPointers.copy_of(weight).t()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, None


def test_a_custom_function_that_takes_a_pointer_unseen():
    if torch.get_default_device().type == "cuda":
        pytest.skip("its kernel runs on the host")

    def loss(model):
        x = model[0](torch.randn(8, 128))
        for layer in model[2::2]:
            x = ThroughPointers.apply(x, layer.weight).tanh()
        return x.sum()

    assert_exact_in_half_the_weights(stack(), backward_of(loss), steps=1)


class PointerSGD(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})

    def step(self):
        weights = self.param_groups[0]["params"]
        addresses = [(p.data_ptr(), p.grad.data_ptr(), p.numel()) for p in weights]
        for *pair, count in addresses:
            torch.ones(40_000)
            weight, gradient = (np.frombuffer((ctypes.c_float * count).from_address(a), "f") for a in pair)
            weight -= gradient


class ExtensionSGD(PointerSGD):
    """Writes as a C++ extension does: no mode sees it, and Python is not asked for a pointer."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            with unobserved():
                weight.data.sub_(weight.grad)
            torch.ones(40_000)


@pytest.mark.parametrize("optimizer", [PointerSGD, ExtensionSGD])
def test_an_optimizer_that_writes_through_pointers(optimizer):
    if torch.get_default_device().type == "cuda":
        pytest.skip("its kernel runs on the host")
    assert_exact_in_half_the_weights(stack(), stack_step, make_optimizer=optimizer)


@pytest.mark.cpu_only("NumPy")
@pytest.mark.parametrize(
    "export",
    [
        lambda p: p.detach().numpy(),
        lambda p: np.from_dlpack(p.data),
        lambda p: np.from_dlpack(p.requires_grad_(False)),
    ],
    ids=["numpy", "dlpack of an alias", "dlpack"],
)
def test_a_weight_that_an_array_shares_stays_and_a_refusal_says_so(export):
    model = stack()
    arrays = [export(layer.weight) for layer in model[::2]]
    with pytest.raises(snugfit.BudgetError, match="a NumPy array"), offloading(model):
        pass
    del arrays[1:]
    with offloading(model), torch.no_grad():
        model(torch.randn(2, 128))
        model[0].weight.fill_(3)
    assert (arrays[0] == 3).all()


@pytest.mark.cpu_only("NumPy")
@pytest.mark.parametrize("view", [lambda tensor: tensor, torch.flatten], ids=["itself", "a view"])
@pytest.mark.parametrize("kind", ["gradient", "state"])
def test_an_array_on_a_gradient_or_on_state_goes_on_sharing_it(kind, view):
    model = stack()
    optimizer, weight = adamw(model), model[0].weight
    stack_step(model)
    optimizer.step()
    tensor_of = lambda: weight.grad if kind == "gradient" else optimizer.state[weight]["exp_avg"]  # noqa: E731
    array = np.from_dlpack(view(tensor_of()))
    with offloading(model, optimizer):
        stack_step(model)
    assert array.ctypes.data == tensor_of().data_ptr()


def test_parameters_that_are_views_of_one_storage_stay_so():
    model, flat = stack(24), torch.randn(3, 128, 128) / 16
    for layer, part in zip(model[:6:2], flat, strict=True):
        layer.weight = nn.Parameter(part)
    expected = flat - 0
    with offloading(model), torch.no_grad():
        model(torch.randn(2, 128))
        model[2].weight.zero_()
        model(torch.randn(2, 128))
    expected[1] = 0
    assert_equal(flat, expected)
