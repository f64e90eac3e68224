"""A Budget that is given no model finds models, optimizers and the device as its blocks use them."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

import snugfit
from snugfit.runtime.pytorch import internals
from tests.runtime.offload.training import stack, stack_step
from tests.support import MiB, adamw, assert_nothing_installed, measured_peak, storage_bytes, weight_bytes


def beside_blas(limit, device):
    return limit + 70 * MiB * (device.type != "cpu")


def trained(model, budget=None, rows=1024, steps=3):
    model = copy.deepcopy(model)
    optimizer = adamw(model)

    def work():
        for _ in range(steps):
            with budget or contextlib.nullcontext():
                stack_step(model, rows)
                optimizer.step()
                optimizer.zero_grad()

    torch.manual_seed(1)
    return model, optimizer, weight_bytes(model) + measured_peak(work)


def test_it_trains_to_the_same_bits_within_the_limit(device):
    model, rows = stack(), 1024 if device.type == "cpu" else 32768
    plain, _, plain_peak = trained(model, rows=rows)
    limit = int(plain_peak * 0.7)
    ours, optimizer, peak = trained(model, budget := snugfit.Budget(limit, exact=True), rows)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)
    state = storage_bytes(
        t for own in optimizer.state.values() for t in own.values() if t.device == ours[0].bias.device
    )
    report = budget.report()
    assert peak <= limit and report.dropped_by_module.keys() & {"1", "3", "5"}
    assert (report.by_kind["weights"], report.by_kind["optimizer_state"]) == (weight_bytes(ours), state)
    assert_nothing_installed()


def test_it_offloads_a_model_that_was_made_before_the_block():
    model = stack()
    plain = trained(model, rows=8)[0]
    budget = snugfit.Budget(weight_bytes(model) // 2, exact=True, offload=True)
    torch.testing.assert_close(
        trained(model, budget, rows=8)[0].state_dict(), plain.state_dict(), rtol=0, atol=0
    )
    assert budget.report().moved_bytes > weight_bytes(model)


def test_it_counts_only_the_models_that_are_used_and_keeps_none_alive():
    used, unused, budget = stack(2), stack(), snugfit.Budget("1GiB")
    with budget:
        stack_step(used)
    assert budget.report().by_kind["weights"] == weight_bytes(used) < weight_bytes(unused)
    weight = weakref.ref(used[0].weight)
    del used
    gc.collect()
    assert weight() is None


def test_a_block_that_runs_nothing_has_a_report(device):
    with (budget := snugfit.Budget("1MiB")):
        pass
    assert budget.report().peak == 0
    assert_nothing_installed()


@pytest.mark.parametrize("option", [{"update_in_backward": True}, {"device": "cpu"}])
def test_options_that_need_the_model_say_so(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} needs the model"):
        snugfit.Budget("1MiB", **option)


def test_compiled_code_is_not_compiled_again_for_each_block():
    graphs = []
    model = torch.compile(stack(2), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    budget = snugfit.Budget("1GiB")
    for _ in range(3):
        with budget:
            model(torch.ones(4, 128)).sum().backward()
    assert len(graphs) == 1 and budget.report().by_kind["weights"] == weight_bytes(model)


SENDERS = {
    "to": lambda model, device, file: model.to(device),
    "to, with a cast": lambda model, device, file: model.double().to(device, torch.float32),
    "loaded": lambda model, device, file: model.load_state_dict(
        torch.load(file, map_location=device), assign=True
    ),
}


@pytest.mark.parametrize("probes", [False, True])
@pytest.mark.parametrize("send", SENDERS)
def test_a_model_is_sent_to_the_accelerator_without_being_whole_there(accelerator, tmp_path, send, probes):
    """With `probes`, the model first runs on the CPU, as some do to find their shapes."""

    def program():
        torch.manual_seed(1)
        with torch.device("cpu"):
            model = stack(24, 1024)
            torch.save(model.state_dict(), tmp_path / "weights.pt")
            if probes:
                model(torch.ones(1, 1024))
        SENDERS[send](model, accelerator, tmp_path / "weights.pt")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            stack_step(model)
            optimizer.step()
        return {name: weight.cpu() for name, weight in model.state_dict().items()}

    def limited():
        with snugfit.Budget(limit, exact=True, offload=True):
            results.append(program())

    limit, results = 84 * MiB, [program()]
    assert measured_peak(limited) <= limit < 24 * 4 * MiB
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert_nothing_installed()


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: FlopCounterMode(display=False), lambda: saved_tensors_hooks(id, id)],
)
def test_the_device_may_show_inside_a_context_of_the_users(accelerator, context):
    model, table = stack(), torch.ones(4, device="cpu")
    with (budget := snugfit.Budget("1GiB")):
        with context():
            table.to(accelerator)
        assert len(internals.dispatch_modes()) == 1 and internals.top_pack_hook() is not id
        stack_step(model, rows=4096)
    assert budget.report().by_kind["activations"] > 12 * 4096 * 128 * 4
    assert_nothing_installed()


def test_a_script_that_stays_on_the_cpu_is_limited_there(accelerator):
    with torch.device("cpu"), (budget := snugfit.Budget("8MiB")):
        stack_step(stack(), rows=2048)
    assert budget.report().dropped_by_module


def test_tensors_with_no_module_show_their_device(device):
    with (budget := snugfit.Budget("1GiB")):
        weight = nn.Parameter(torch.ones(512, 512))
        optimizer = torch.optim.Adam([weight])
        (weight @ weight).sum().backward()
        optimizer.step()
    assert budget.report().by_kind["optimizer_state"] >= 2 * weight.nbytes


def test_a_patch_that_a_library_makes_during_the_block_outlasts_it(monkeypatch):
    calls = []
    monkeypatch.setattr(nn.Module, "__setstate__", nn.Module.__setstate__)
    with snugfit.Budget("1MiB"):
        inner = nn.Module.__setstate__
        nn.Module.__setstate__ = lambda *args: calls.append(inner(*args))
    assert copy.deepcopy(nn.Linear(2, 3)).out_features == 3 and len(calls) == 1
