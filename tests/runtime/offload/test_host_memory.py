"""An accelerator's offload: `device=`, and copies that take as long as the streams' order allows."""

import copy
from types import SimpleNamespace

import pytest
import torch

import snugfit
from snugfit.runtime.offload import host_store
from snugfit.runtime.offload.host_store import HostStore
from snugfit.runtime.pytorch import internals
from snugfit.runtime.pytorch.tensors import bytes_on, unobserved
from tests.runtime.offload.test_offloaded_models import new_order_each_step, tied
from tests.runtime.offload.training import (
    accumulating_and_clipping,
    assert_exact_in_half_the_weights,
    peak_after,
    stack,
    stack_step,
)
from tests.runtime.test_architectures import build
from tests.support import adamw, never_waiting, weight_bytes


@pytest.fixture
def slow_copies(monkeypatch):
    """A copy ends only when something waits for it or for a later one. Until then its target holds NaN."""
    queues = {}

    def start_copy(store, to, source, stream):
        to.fill_(255)
        # Like a real copy, this keeps only addresses, and reads them when it runs.
        places = [
            (internals.address_of(each.untyped_storage()), each.device, each.nbytes) for each in (to, source)
        ]
        queues.setdefault(stream, []).append(places)
        return stream, places

    def wait_for(store, event):
        stream, awaited = event
        while any(places is awaited for places in queues[stream]):
            with unobserved():
                to, source = (bytes_on(internals.storage_at(*at)) for at in queues[stream].pop(0))
                to.copy_(source)

    monkeypatch.setattr(HostStore, "_start_copy", start_copy)
    monkeypatch.setattr(HostStore, "_wait_for", wait_for)


@pytest.mark.parametrize("architecture", [tied, new_order_each_step])
def test_with_copies_that_are_slow(accelerator, slow_copies, architecture):
    model, loss = build(architecture)
    assert_exact_in_half_the_weights(model, accumulating_and_clipping(loss), steps=3)


def test_a_store_that_did_not_wait_would_be_caught(accelerator, slow_copies, monkeypatch):
    monkeypatch.setattr(HostStore, "_wait_for", lambda *_: None)
    monkeypatch.setenv("SNUGFIT_VERIFY", "0")
    with pytest.raises(AssertionError, match="not equal"):
        assert_exact_in_half_the_weights(stack(), stack_step, steps=1)


def test_a_repeated_step_fetches_its_weights_ahead_and_never_waits(accelerator, monkeypatch):
    model, fetches, begin_fetch = stack(32), [], HostStore.begin_fetch
    monkeypatch.setattr(
        HostStore, "begin_fetch", lambda *args: (fetches.append(args[1:]), begin_fetch(*args))[1]
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    budget = snugfit.Budget(weight_bytes(model) * 3 // 4, model, optimizer, offload=True)
    for _ in range(3):
        fetches.clear()
        with never_waiting(), budget:
            stack_step(model)
            optimizer.step()
            optimizer.zero_grad()
    sizes = [(storage.nbytes(), is_ahead) for storage, is_ahead in fetches]
    assert sum(size for size, is_ahead in sizes if is_ahead) > 0.8 * sum(size for size, _ in sizes) > 0


def test_a_model_that_was_left_on_the_cpu_is_never_whole_on_the_device(accelerator):
    model = stack().cpu()
    model[2].weight = model[0].weight
    plain, limit, found = copy.deepcopy(model).to(accelerator), weight_bytes(model) // 2, []

    def train(model, optimizer, budget):
        torch.manual_seed(1)
        for _ in range(2):
            with budget:
                stack_step(model)
                optimizer.step()
                optimizer.zero_grad()

    def work():
        optimizer = adamw(model)
        found.append(
            snugfit.Budget(limit, model, optimizer, exact=True, offload=True, device=accelerator.type)
        )
        train(model, optimizer, found[0])

    assert peak_after(lambda: None, work) <= limit
    train(plain, adamw(plain), torch.enable_grad())
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert model[2].weight is model[0].weight and found[0].report().offloaded_to == "host memory"


def test_what_cannot_work_on_an_accelerator_is_refused_at_once(accelerator, tmp_path, monkeypatch):
    with pytest.raises(OSError, match="offload=True uses the host's memory"):
        snugfit.Budget("1G", stack(1), offload=tmp_path)
    with pytest.raises(ValueError, match="needs offload=True"):
        snugfit.Budget("1G", stack(1).cpu(), device=accelerator)
    with pytest.raises(ValueError, match="but the model is on"):
        snugfit.Budget("1G", stack(1), offload=True, device="cpu")
    monkeypatch.setattr(host_store.devices, "free_and_total", lambda _: (1000, 2000))
    with pytest.raises(OSError, match="the host has 1000 B"), snugfit.Budget(99_000, stack(), offload=True):
        pass


def test_evaluation_between_steps_unpins_nothing(accelerator, monkeypatch):
    model, pinned, pin = stack(), [], host_store._pinned_bytes
    monkeypatch.setattr(host_store, "_pinned_bytes", lambda *args: (pinned.append(args), pin(*args))[1])
    optimizer = adamw(model)
    budget = snugfit.Budget(weight_bytes(model) // 2, model, optimizer, offload=True)
    for _ in range(3):
        with budget:
            stack_step(model)
            optimizer.step()
            optimizer.zero_grad()
    for _ in range(3):
        with budget, torch.no_grad():
            model(torch.ones(1, model[0].in_features))
    assert pinned
    pinned.clear()
    with budget:
        stack_step(model)
        optimizer.step()
    assert sum(size for size, _ in pinned) < weight_bytes(model) / 100


def test_pinned_buffers_of_sizes_that_do_not_come_again_are_given_back(accelerator):
    store = HostStore(torch.empty(0).device)
    for size in (int(4096 * 1.3**power) for power in range(20)):
        store.new(size, is_reserved=False)
        store.end_block()
    assert size <= sum(each.bytes.nbytes for own in store._buffers.values() for each in own) <= 1.25 * size


@pytest.mark.parametrize(
    ("system", "release", "hip", "registers"),
    [
        ("linux", "6.8.0-45-generic", None, True),
        ("linux", "6.8.0-45-generic", "7.2", False),
        ("linux", "6.6.87.2-microsoft-standard-WSL2", None, False),
        ("win32", "11", None, False),
    ],
)
def test_memory_is_registered_only_where_kernels_can_use_its_address(
    monkeypatch, system, release, hip, registers
):
    monkeypatch.setattr(host_store, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(host_store.platform, "release", lambda: release)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert host_store._can_register(torch.device("cuda")) is registers


def test_the_hosts_room_allows_for_the_rounding_of_pinned_memory(accelerator, monkeypatch):
    monkeypatch.setattr(host_store, "_can_register", lambda _: False)
    monkeypatch.setattr(host_store.devices, "free_and_total", lambda _: (10_000, 20_000))
    store = HostStore(torch.empty(0).device)
    store.begin_block([torch.empty(4097, dtype=torch.uint8).untyped_storage()])
    store.reserve(4097)
    with pytest.raises(OSError, match="the host has"):
        store.reserve(2 * 4097)
