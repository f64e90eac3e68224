"""Runs a test that was written with no device in mind on an accelerator, real or simulated."""

import contextlib
import sys
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils._device import DeviceContext, _device_constructors

import snugfit
from tests.simulated_device import device as simulated

_UNHELPED = tuple(str(Path(package.__file__).parent) for package in (snugfit, torch.optim))


class DefaultForTests(DeviceContext):
    """Like `with torch.device(...)`, but what snugfit or an optimizer makes without naming a device stays on
    the CPU. So it does for a user who calls `model.to(device)`, and a default would hide that fault.
    """

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in _device_constructors() and _caller_of(func).startswith(_UNHELPED):
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


def _caller_of(func):
    """The file that called the function. Modes that only pass the call on hold it in a variable."""
    frame = sys._getframe(1)
    while any(value is func for value in frame.f_locals.values()) and frame.f_code.co_name.startswith("_"):
        frame = frame.f_back
    return frame.f_code.co_filename


@contextlib.contextmanager
def running_on(device):
    torch.use_deterministic_algorithms(True, warn_only=True)  # or plain PyTorch would not repeat itself
    try:
        allocate_product_workspaces(device)
        with DefaultForTests(device):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def allocate_product_workspaces(device):
    """cuBLAS keeps up to 32 MiB for each thread, from its first product on. That is more than most tests'
    limits, so it is allocated before they measure.
    """
    weight = torch.ones(8, 8, device=device, requires_grad=True)
    product = F.linear(weight, weight, weight[0]) @ weight  # with a bias, it goes through cuBLASLt
    product.register_hook(lambda slope: F.linear(slope, slope, slope[0]))  # as a replay would
    product.sum().backward()


def free_product_workspaces(device):
    """For a test about that workspace: each thread's next product allocates it again, at its real size."""
    if device.type == simulated.NAME:
        simulated.free_product_workspaces()
    elif device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
