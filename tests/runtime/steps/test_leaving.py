"""A step that differs from its script goes on by the general path, with the same bits and limit."""

import contextlib
import gc
import itertools
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import snugfit
from tests.runtime import writers
from tests.runtime.test_long_blocks import interrupting, small_model
from tests.runtime.test_plans import Residual, residual_limit
from tests.runtime.test_unseen_writes import NAMED_CAUSES
from tests.support import MiB, assert_identical, assert_nothing_installed, train

pytestmark = pytest.mark.usefixtures("device", "sizes_worked_out_once")

STREAM = 512 * 32 * 4


def usual(model, **options):
    (loss := model(**options)).backward()
    return loss


def at_layer(place, change):
    def step(model):
        return usual(model, visit=lambda number, stream: change(stream) if number == place else stream)

    return step


def using(context):
    def step(model):
        with context(model):
            return usual(model)

    return step


@contextlib.contextmanager
def skipping_a_layer(model):
    layers, model.layers = model.layers, model.layers[:-1]
    yield
    model.layers = layers


@contextlib.contextmanager
def freezing_a_weight(model):
    model.layers[12].weight.requires_grad_(False)
    yield
    model.layers[12].weight.requires_grad_(True)


def greedy(gradient):
    return gradient + gradient.new_zeros(10, *gradient.shape).sum(0)


def with_hook(stream):
    stream.register_hook(greedy)
    return stream


def with_retained_gradient(stream):
    stream.retain_grad()
    return stream


def two_forwards(model):
    (loss := model() + model()).backward()
    return loss


def after_an_exception(model):
    with contextlib.suppress(ZeroDivisionError):
        at_layer(12, lambda stream: 1 / 0)(model)
    return usual(model)


def after_a_bad_call(model):
    def change(stream):
        with pytest.raises(RuntimeError, match="must match"):
            stream + torch.ones(3)
        return stream

    return at_layer(12, change)(model)


def holding_streams(model):
    held = []
    return usual(model, visit=lambda number, stream: (number % 2 and held.append(stream)) or stream)


def holding_more_before_backward(model):
    loss, _held = model(), torch.zeros(12, 512, 32)
    loss.backward()
    return loss


def twice_backward(model):
    (loss := model()).backward(retain_graph=True)
    loss.backward()
    return loss


def of_chosen_inputs(model):
    [model.layers[0].weight.grad] = torch.autograd.grad(loss := model(), model.layers[0].weight)
    return loss


def from_the_middle(model):
    kept = []
    loss = model(visit=lambda number, stream: (number == 20 and kept.append(stream)) or stream)
    (loss + kept.pop().mean()).backward()
    return loss


def with_a_gradient_present(model):
    loss = model()
    model.layers[5].weight.grad = torch.ones(32, 32)
    loss.backward()
    return loss


def with_an_overwritten_bias(model):
    loss = model()
    with torch.no_grad():
        model.layers[3].bias.add_(1)
    loss.backward()
    return loss


DEPARTURES = {
    "another call": (at_layer(12, torch.tanh), "calls differ"),
    "another tensor": (at_layer(12, lambda stream: stream.detach()), "calls differ"),
    "a skipped layer": (using(skipping_a_layer), "recorded step"),
    "a frozen weight": (using(freezing_a_weight), "other tensors"),
    "a longer batch": (lambda model: usual(model, rows=600), "no step like it"),
    "a hook in forward": (at_layer(20, with_hook), "hook"),
    "a hook on a weight": (using(lambda model: model.layers[9].weight.register_hook(greedy)), "hook"),
    "retain_grad": (at_layer(12, with_retained_gradient), "retain_grad"),
    "a checkpoint": (
        at_layer(12, lambda stream: checkpoint(torch.sin, stream, use_reentrant=False)),
        "other tensors",
    ),
    "two forwards": (two_forwards, "calls differ"),
    "an exception": (after_an_exception, "calls differ"),
    "a bad call": (after_a_bad_call, "calls differ"),
    "streams that are held": (holding_streams, "more memory"),
    "more before backward": (holding_more_before_backward, "calls differ"),
    "retain_graph": (twice_backward, "earlier graph"),
    "autograd.grad": (of_chosen_inputs, "chosen inputs"),
    "a second loss": (from_the_middle, "calls differ"),
    "a gradient that is present": (with_a_gradient_present, "calls differ"),
    "an overwritten bias": (with_an_overwritten_bias, "calls differ"),
}


def after_three(departure, usual_step=usual):
    steps = iter([usual_step] * 3 + [departure])
    return lambda model: next(steps)(model)


def assert_leaves(departure, reason, limit_share=1.0, usual_step=usual, **options):
    model = Residual()
    limit = int(residual_limit(model) * limit_share)
    run = lambda *limit, **more: train(  # noqa: E731
        model, after_three(departure, usual_step), *limit, steps=4, make_optimizer=None, **more
    )
    ours = run(limit, **options)
    assert_identical(ours, run())
    assert ours.peak <= limit
    assert ours.why_no_fast_lane[2] is None
    assert reason in ours.why_no_fast_lane[3]
    assert_nothing_installed()


@pytest.mark.parametrize("name", DEPARTURES)
def test_a_step_that_differs(device, name):
    departure, reason, *rest = DEPARTURES[name]
    if name == "a checkpoint" and device.type == "cuda":
        reason = "calls differ"  # there, a checkpoint begins with calls of its own
    assert_leaves(departure, reason, *rest)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.view(-1).view(512, 32)], ids=["itself", "a view"])
def test_a_leaf_in_place_of_the_tensor_that_it_was_detached_from(view):
    def using(choose):
        return at_layer(12, lambda stream: view(choose(stream, stream.detach().requires_grad_())))

    assert_leaves(using(lambda stream, cut: cut), "", usual_step=using(lambda stream, cut: stream))


@pytest.mark.cpu_only
def test_ctrl_c_at_any_line_of_the_lane_leaves_the_collector_on():
    model, x = small_model(), torch.randn(64, 32)
    budget = snugfit.Budget(MiB, model, exact=True)

    def step(trace=None):
        model.zero_grad()
        previous = sys.gettrace()
        with budget:
            sys.settrace(trace or previous)
            try:
                model(x).sum().backward()
            finally:
                sys.settrace(previous)
        return model[0].weight.grad

    expected = step()
    for countdown in range(1, 150):
        while not budget.report().took_fast_lane:
            assert torch.equal(step(), expected)
        with contextlib.suppress(KeyboardInterrupt):
            step(interrupting(countdown, ("following.py", "extension.py")))
        assert gc.isenabled(), countdown
        assert torch.equal(step(), expected)
    assert_nothing_installed()


def test_what_a_loose_script_kept_can_be_dropped_afterwards():
    assert_leaves(two_forwards, "calls differ", limit_share=4.5)


@pytest.mark.cpu_only
def test_the_later_part_of_backward_takes_the_scripts_memory():
    def step_with(copies):
        def step(model):
            loss = model()
            scale = torch.ones(1, dtype=torch.complex64).abs()  # a call that no script follows
            (loss := (loss * scale.expand(copies, 512, 32)).mean()).backward()
            return loss

        return step

    assert_leaves(step_with(5), "needed its memory", usual_step=step_with(1))


def test_backward_after_the_block():
    model = Residual()
    budget, gradients = snugfit.Budget(residual_limit(model), model), []
    for is_inside in (True, True, True, False):
        torch.manual_seed(0)
        model.zero_grad()
        with budget:
            loss = model()
            if is_inside:
                loss.backward()
        if not is_inside:
            loss.backward()
        gradients.append(([p.grad.clone() for p in model.parameters()], budget.report().took_fast_lane))
    assert [took for _, took in gradients] == [False, False, True, False]
    torch.testing.assert_close(gradients[3][0], gradients[0][0], rtol=0, atol=0)


def test_an_error_in_a_scripted_backward_leaves_the_budget_usable(monkeypatch):
    def failing(model):
        with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
            reads = itertools.count()
            loss = model()
            unpack = ScriptedBackward.unpack
            patches.setattr(
                ScriptedBackward, "unpack", lambda *a: unpack(*a) if next(reads) < 40 else interrupt()
            )
            loss.backward()
        model.zero_grad()
        return usual(model)

    def interrupt():
        raise KeyboardInterrupt

    def forward_only(model):
        model()
        return usual(model)

    model = Residual()
    ours = train(model, after_three(failing), residual_limit(model), steps=4, make_optimizer=None)
    assert_identical(ours, train(model, after_three(forward_only), steps=4, make_optimizer=None))
    assert ours.peak <= residual_limit(model)
    assert_nothing_installed()


def test_steps_that_never_repeat_are_seldom_recorded(monkeypatch):
    recordings, make = [], extension.Recording.__init__
    monkeypatch.setattr(extension.Recording, "__init__", lambda *a, **k: recordings.append(make(*a, **k)))
    layer = torch.nn.Linear(4, 4)
    budget = snugfit.Budget(MiB, layer)
    for number in range(100):
        with budget:
            x = layer(torch.ones(2, 4))
            for _ in range(number):
                x = x + 1
            x.sum().backward()
        layer.zero_grad()
    assert 3 < len(recordings) < 12


TARGETS = ["input", "weight", "bias", "saved", "unsaved", "no_grad"]


class Writable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(8))

    def forward(self, x, see):
        for name, tensor in (("input", x), ("weight", self.layers[1].weight), ("bias", self.layers[1].bias)):
            see(name, tensor)
        saved = see("saved", self.layers[0](x + 1))
        unsaved = see("unsaved", saved.sin() + 1)
        with torch.no_grad():
            gate = see("no_grad", saved.sigmoid())
        stream = unsaved + gate
        for number, layer in enumerate(self.layers[1:]):
            stream = layer(see(number, stream).sin()).cos()
        return stream.mean()


def gradients_after_write(target, time, prepare, is_budgeted):
    """Three usual steps, and one in which `prepare(target)` gives a write that happens at `time`."""
    torch.manual_seed(0)
    model, x = Writable(), torch.randn(512, 32)
    budget = snugfit.Budget(11 * STREAM, model, exact=True)
    outside = {"input": x, "weight": model.layers[1].weight, "bias": model.layers[1].bias}
    for is_last in [False] * 3 * is_budgeted + [True]:
        kept = [prepare(outside[target])] if is_last and target in outside else []

        def see(name, tensor, is_last=is_last, kept=kept):
            if name == target and not kept:
                kept.extend((prepare(tensor) if is_last else None, tensor))
            if name == time and is_last:
                kept[0]()
            return tensor

        model.zero_grad()
        assert not (is_last and is_budgeted) or (
            budget.report().took_fast_lane and budget.report().dropped_by_module
        )
        with budget if is_budgeted else contextlib.nullcontext():
            see("before backward", model(x, see)).backward()
    return [p.grad for p in model.parameters()]


def refusals(prepare):
    """The targets whose write is refused with a cause. Any other gives what plain PyTorch gives."""
    refused = set()
    for target, time in itertools.product(TARGETS, [3, "before backward"]):
        outcomes = []
        for is_budgeted in (False, True):
            try:
                outcomes.append(gradients_after_write(target, time, prepare, is_budgeted))
            except RuntimeError as error:
                assert any(cause in str(error) for cause in NAMED_CAUSES.split("|")), error
                outcomes.append(None)
        plain, ours = outcomes
        if plain is not None and ours is not None:
            torch.testing.assert_close(ours, plain, rtol=0, atol=0, msg=f"{target}, {time}")
        assert plain is not None or ours is None, f"{target}, {time}"
        refused |= {target} if plain is not None and ours is None else set()
    return refused


@pytest.mark.cpu_only
@pytest.mark.parametrize("writer", writers.ALL, ids=lambda writer: writer.__name__)
def test_each_writer_in_a_step_that_began_in_the_lane(writer):
    refused = refusals(lambda tensor: lambda: writer(tensor))
    if writer in writers.ON_THIS_THREAD:
        assert refused <= {"weight", "bias"}


@pytest.mark.cpu_only
@pytest.mark.parametrize("alias", ["pointer", "data"])
def test_an_alias_that_was_taken_earlier(alias):
    def prepare(tensor):
        fill = writers.EARLY_ALIASES[alias](tensor)
        return lambda: fill(0.25)

    assert refusals(prepare) < set(TARGETS)
