"""A tiled intermediate gives the right values to whatever reads it, or an error that names the line."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.nn import functional as F

import snugfit
from snugfit.runtime.budget import plans_of
from snugfit.runtime.pytorch import internals
from tests.runtime import writers
from tests.runtime.tiles.layers import STEP, WHOLE, WIDE, WIDTH, Gated, Plain, Stack, assert_fits, limit_for

pytestmark = pytest.mark.usefixtures("device", "sizes_worked_out_once", "few_tiles")


def small():
    return Gated(), torch.randn(32, WIDTH, requires_grad=True)


def test_a_hook_that_needs_it_whole_is_named():
    model = Stack(Gated, layers=1)
    model.layers[0].up.register_forward_hook(lambda *args: args[2].median() and None)
    with (
        pytest.raises(snugfit.BudgetError, match=r"not using a wide intermediate whole.*test_intermediates"),
        snugfit.Budget(limit_for(model, WHOLE - 1), model),
    ):
        STEP(model)


def test_hooks_that_take_totals_or_a_few_rows_need_no_room():
    model, seen = Stack(Gated, layers=1), []

    def hook(module, args, output):
        seen.extend([output.detach().abs().mean(), torch.tensor(output[1, -2:].tolist())])
        output.register_hook(lambda gradient: seen.append(gradient.square().sum()) or 2 * gradient)

    model.layers[0].up.register_forward_hook(hook)
    assert_fits(model)
    torch.testing.assert_close(seen[:3], seen[3:])


def test_what_was_evaluated_whole_can_still_be_dropped():
    model = Stack(lambda: Gated(lambda x: x.roll(1, 1).sin()), layers=4, shape=(2, 128))
    assert assert_fits(model, 5 * WHOLE // 2).dropped >= WHOLE


def test_it_keeps_its_values_through_an_update(always_tiled):
    model, x = small()
    expected, optimizer = model.up(x).detach(), torch.optim.SGD(model.parameters(), 1)
    with snugfit.Budget("1GiB", model, optimizer):
        wide = model.up(x)
        model.down(wide).sum().backward()
        optimizer.step()
    assert type(wide) is not torch.Tensor
    torch.testing.assert_close(wide.clone(), expected)


@pytest.mark.cpu_only
@pytest.mark.parametrize("write", writers.ALL, ids=lambda write: write.__name__)
def test_after_a_write_it_is_right_or_raises(always_tiled, write):
    for is_weight in (False, True):
        model, x = small()
        expected = model.up(2 * x).detach()
        with snugfit.Budget("1GiB", model):
            wide = model.up(hidden := 2 * x)
            write(model.up.weight if is_weight else hidden.detach())
            may_raise = write not in writers.ON_THIS_THREAD[: 4 if is_weight else None]
            with contextlib.suppress(*[snugfit.BudgetError] * may_raise):
                torch.testing.assert_close(wide.detach().flip(0), expected.flip(0))


def test_a_change_between_blocks_is_an_error_that_names_the_line(always_tiled):
    model, x = small()
    with snugfit.Budget("1GiB", model):
        wide = model.up(x)
    writers.data(model.up.weight)
    with pytest.raises(snugfit.BudgetError, match=r"result of .*test_intermediates.py:\d+ cannot be read"):
        wide.tolist()


def test_backward_after_the_block(always_tiled):
    model, x = small()
    with snugfit.Budget("1GiB", model):
        loss = model(x).square().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(model(x).square().sum(), x))


def test_two_leaves_do_not_share_one_gradient(always_tiled):
    model, x = small()
    first, second = (torch.zeros(32, WIDE, requires_grad=True) for _ in range(2))
    with snugfit.Budget("1GiB", model):
        model.down(F.silu(model.up(x) + first + second)).sum().backward()
    expected = second.grad.clone()
    first.grad.zero_()
    assert type(second.grad) is torch.Tensor and expected.any() and torch.equal(second.grad, expected)


def test_a_failed_backward_leaves_the_graph_as_it_was(always_tiled):
    model, x = small()
    with pytest.raises(ZeroDivisionError), snugfit.Budget("1GiB", model):
        wide = model.up(x)
        loss = model.down(wide).sum()
        nodes = [node for each in (wide, loss) for node, _ in each.grad_fn.next_functions if node is not None]
        numbers = list(map(internals.node_number, nodes))
        wide.register_hook(lambda _: 1 / 0)
        loss.backward()
    assert list(map(internals.node_number, nodes)) == numbers


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation(mode):
    model = Stack(Gated, layers=1)
    with snugfit.Budget(limit_for(model, WHOLE - 1), model), mode():
        loss = model()
    torch.testing.assert_close(loss, model().detach())


@pytest.mark.cpu_only
def test_planned_steps_have_the_same_bits(always_tiled, instant_plans, general_path):
    model, gradients = Stack(lambda: Plain(F.gelu, wide=16), layers=8, shape=(2, 512)), []
    budget = snugfit.Budget(limit_for(model, WHOLE * 3 // 8), model)
    for _ in range(4):
        model.zero_grad()
        with budget:
            STEP(model)
        gradients.append([p.grad.clone() for p in model.parameters()])
    assert any(plan.served for plan in plans_of(budget).known)
    torch.testing.assert_close(gradients[0], gradients[3], rtol=0, atol=0)


def test_a_step_leaves_no_cycle_that_holds_a_tensor(always_tiled):
    model, x = small()
    gc.disable()
    try:
        with snugfit.Budget("1GiB", model):
            model(hidden := 2 * x).sum().backward()
        storages = [
            weakref.ref(each.untyped_storage()) for each in (hidden, model.up.weight, model.up.weight.grad)
        ]
        del model, hidden
        assert [storage() for storage in storages] == [None] * 3
    finally:
        gc.enable()
