"""What differs between devices: capacity, the allocator's habits, speed and random state."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

import psutil
import torch

from snugfit.sizes import DeviceShare

# What "auto" leaves free for Python, for libraries and for memory that the allocator holds but cannot use.
_AUTO_SHARE = 0.85
_CGROUP = Path("/sys/fs/cgroup")
# (folder, limit, usage, reclaimable cache in memory.stat) in versions 2 and 1 of Linux control groups.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_and_total(device: torch.device) -> tuple[int, int]:
    return _host_memory() if device.type == "cpu" else _accelerator_memory(device)


def resolve_share(limit: DeviceShare, device: torch.device, held: int) -> int:
    free, total = free_and_total(device)
    if limit.share is not None:
        return int(total * limit.share)
    # The ranks that a launcher starts on one machine share its memory, but have an accelerator each.
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1
    return held + int(free * _AUTO_SHARE) // ranks


def _accelerator_memory(device: torch.device) -> tuple[int, int]:
    free, total = torch.accelerator.get_memory_info(device)
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return free + cached, total


def _host_memory() -> tuple[int, int]:
    memory = psutil.virtual_memory()
    free, total = memory.available, memory.total
    for limit, used in _container_limits():
        free, total = min(free, max(0, limit - used)), min(total, limit)
    return free, total


def _container_limits(
    root: Path = _CGROUP, membership: Path = Path("/proc/self/cgroup")
) -> list[tuple[int, int]]:
    """Limit and usage of this process's control group and of each one above it."""
    if not membership.exists():
        return []
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in membership.read_text().splitlines()}
    found = []
    for group in {above for own in groups for above in (own, *own.parents)}:
        for controller, limit_file, usage_file, cache_name in _CGROUP_FILES:
            folder = root / controller / group
            if (folder / limit_file).exists() and (
                limit := (folder / limit_file).read_text().strip()
            ) != "max":
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage_file).read_text()) - int(stats.get(cache_name, 0))
                found.append((int(limit), used))
    return found


def allocated_size(size: int, device: torch.device) -> int:
    """The most that the device's allocator may charge for a request."""
    if device.type == "cpu":
        return size
    # The caching allocator rounds to 512 bytes, and leaves up to 1 MiB unsplit on a block above 1 MiB.
    return -(-size // 512) * 512 + (2**20 if size > 2**20 else 0)


def allocator_counters(device: torch.device) -> tuple[int, int] | None:
    """Bytes allocated now and ever, where the allocator tells. Reading them resets nothing of the user's."""
    if device.type not in ("cuda", "xpu"):
        return None
    stats = torch.accelerator.memory_stats(device)
    return stats.get("allocated_bytes.all.current", 0), stats.get("allocated_bytes.all.allocated", 0)


def may_be_tuning(predicted: int, measured: int) -> bool:
    """With `benchmark`, cuDNN's first call tries each algorithm's workspace, unlike later calls."""
    return bool(torch.backends.cudnn.benchmark) and measured > predicted


def rough_seconds(flops: int, traffic: int, device: torch.device) -> float:
    """A cost for ranking replays. It is a formula, so that what is dropped never depends on timings."""
    flop_rate, byte_rate = (1e11, 8e9) if device.type == "cpu" else (5e13, 1e12)
    return 2e-5 + flops / flop_rate + traffic / byte_rate


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    generators = getattr(torch.get_device_module(device), "default_generators", None)
    if not generators:
        return None
    generator: torch.Generator = generators[
        torch.accelerator.current_device_index() if device.index is None else device.index
    ]
    return generator


def forked_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Puts back the random state of the CPU and of this device."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
