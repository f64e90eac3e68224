"""Random programs under random limits either equal plain PyTorch within the limit, or are refused."""

import math
import os
import random
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import snugfit
from snugfit.runtime.planning.lowering import GraphLowering
from tests.runtime import writers
from tests.support import assert_identical, gradient_bytes, in_bf16, train, weight_bytes

pytestmark = pytest.mark.usefixtures("device")

ROWS, WIDTH = 192, 48
SEEDS = range(int(os.environ.get("SNUGFIT_TEST_PROGRAMS", "33")))


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("average", torch.zeros(WIDTH))


def write_part(model, rng, a, b):
    result = a * 1.5
    start = rng.randrange(WIDTH - 8)
    rng.choice([torch.Tensor.add_, torch.Tensor.copy_])(result[:, start : start + 8], b[:, :8])
    return result


def write_behind_autograds_back(model, rng, a, b):
    a.data.mul_(0.5)
    return a.sin()


def update_buffer(model, rng, a, b):
    result = a + model.average
    with torch.no_grad():
        model.average.lerp_(b.mean(0), 0.5)
    return result


def on_a_leaf(write):
    """The tensor is read, then written, and then read again."""

    def operation(model, rng, a, b):
        with torch.set_grad_enabled(rng.random() < 0.5):
            shift = b.detach().contiguous().sin()
        result = (a + shift).tanh()
        if shift.is_cpu:
            write(shift)
        return result + shift

    return operation


def filled_by_a_kernel(model, rng, a, b):
    out = rng.choice([torch.empty, torch.zeros])(ROWS, WIDTH)
    if not out.is_cpu:
        return a
    writers.through_pointer(out)[:] = rng.random()
    return (a + out).sin()


def given_other_data(model, rng, a, b):
    x = rng.choice([torch.tanh, torch.sin])(a)
    y = x.sin()
    x.data = x.data.sign()
    return x + y


def without_gradient(model, rng, a, b):
    with torch.no_grad():
        gate = b.sigmoid()
    return a * gate


def in_half_precision(model, rng, a, b):
    with in_bf16():
        return rng.choice(model.linears)(a).float()


OPERATIONS = [
    *[lambda model, rng, a, b: rng.choice(model.linears)(a)] * 3,
    lambda model, rng, a, b: model.norm(a),
    lambda model, rng, a, b: F.layer_norm(a, (WIDTH,)),
    lambda model, rng, a, b: rng.choice([torch.tanh, torch.sin, F.gelu, F.silu])(a),
    lambda model, rng, a, b: a.softmax(rng.randrange(2)),
    lambda model, rng, a, b: a.tanh() * b.sin(),
    lambda model, rng, a, b: a + b,
    lambda model, rng, a, b: (a - b).relu_(),
    lambda model, rng, a, b: (a * 0.5).add_(b).mul_(0.5).tanh_(),
    lambda model, rng, a, b: a.t().contiguous().t(),
    lambda model, rng, a, b: a.reshape(WIDTH, ROWS).t(),
    lambda model, rng, a, b: a[:1].expand(ROWS, WIDTH) + b,
    lambda model, rng, a, b: torch.cat([a.chunk(2, 1)[1], b.chunk(2, 1)[0]], 1),
    lambda model, rng, a, b: a.detach() + b.cos(),
    lambda model, rng, a, b: F.dropout(a, 0.3),
    lambda model, rng, a, b: F.rrelu(a, training=True),
    lambda model, rng, a, b: a * torch.randn_like(a),
    lambda model, rng, a, b: a[torch.randperm(ROWS)],
    lambda model, rng, a, b: a.sort(1).values + b.gather(1, a.argsort(1)),
    lambda model, rng, a, b: a + b[a[:, 0] > 0].sum(0) / ROWS,
    lambda model, rng, a, b: a.sin() if b.sum() > 0 else b.cos(),
    write_part,
    write_behind_autograds_back,
    update_buffer,
    *map(on_a_leaf, (writers.pointer, writers.function, writers.dlpack, writers.on_a_thread(writers.data))),
    filled_by_a_kernel,
    given_other_data,
    without_gradient,
    in_half_precision,
]


def random_step(seed):
    def step(model):
        rng = random.Random(seed + int(torch.randint(2, ())))  # control flow changes between steps
        live = [model.linears[0](torch.randn(ROWS, WIDTH))]
        for _ in range(rng.randrange(30, 70)):
            live.append(rng.choice(OPERATIONS)(model, rng, live[-1], rng.choice(live)))
            if len(live) > 3:
                del live[rng.randrange(3)]
        loss = sum(tensor.sin().mean() for tensor in live)
        del live
        if rng.random() < 0.2:
            loss.backward(retain_graph=True)
        loss.backward()
        return loss

    return step


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    check_program(seed, steps=2)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_random_program_by_plan(seed, instant_plans):
    check_program(seed, steps=8)


@pytest.mark.parametrize("seed", SEEDS[1::3])
def test_random_program_by_a_senseless_plan(seed, instant_plans, monkeypatch):
    rng, make_schedule = random.Random(seed), GraphLowering.schedule

    def senseless(translation, schedule):
        schedule = make_schedule(translation, schedule)
        actions = [action for clock in schedule.actions.values() for action in clock]
        for clock, own in schedule.actions.items():
            due = [
                action
                for action in actions
                if all(place.node < clock for place in (*action.keep, *action.release))
            ]
            own[:] = rng.sample(due, min(len(due), rng.randrange(3)))
        return replace(schedule, online_seconds=math.inf)

    monkeypatch.setattr(GraphLowering, "schedule", senseless)
    check_program(seed, steps=8)


def check_program(seed, steps):
    torch.manual_seed(seed)
    model, step = Parts(), random_step(seed)
    plain = train(model, step, steps=steps)
    fixed = weight_bytes(model) + 3 * gradient_bytes(model)
    limit = fixed + int(random.Random(seed).uniform(0.2, 0.9) * (plain.peak - fixed))
    while True:
        try:
            ours = train(model, step, limit, steps=steps)
            break
        except snugfit.BudgetError as error:
            assert limit < error.needed <= 1.2 * plain.peak
            limit = int(1.1 * error.needed)
    assert_identical(ours, plain)
    assert ours.peak <= limit
