"""What other systems do differently, brought about on this one."""

import subprocess
import sys

import psutil
import pytest
import torch

from snugfit import processes
from snugfit.diagnostics import allocator
from snugfit.training import devices


@pytest.mark.parametrize(
    ("platform", "expected"), [("win32", {"creationflags": 0x200}), ("darwin", {"start_new_session": True})]
)
def test_a_second_process_is_out_of_reach_of_ctrl_c(monkeypatch, platform, expected):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
        patch.setattr(subprocess, "Popen", lambda arguments, env, **options: options)
        options = processes.start_module("any")
    assert options == expected


def test_the_process_has_a_peak_where_the_kernel_shows_none(monkeypatch, tmp_path):
    (status := tmp_path / "status").write_text("Name:\tpython\nVmSize:\t1024 kB\nVmRSS:\t512 kB\n")
    monkeypatch.setattr(allocator, "_STATUS", status)
    resident = psutil.Process().memory_info().rss
    assert 0.9 * resident < allocator.process_peak() < psutil.virtual_memory().total


@pytest.mark.parametrize("flags", ["", "--largest 1GiB"])
def test_bench_refuses_a_device_whose_allocator_keeps_no_peak(cli, monkeypatch, flags):
    def as_on_mps():
        raise RuntimeError("INTERNAL ASSERT FAILED. Allocator for mps is not a DeviceAllocator.")

    monkeypatch.setattr(devices, "choose_device", lambda name: torch.device("mps", 0))
    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", as_on_mps)
    cli.attempt(f"bench words {flags}").assert_refused("mps", "--device cpu")
