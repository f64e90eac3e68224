"""Peak memory as PyTorch's own allocator saw it. The tests use this too."""

from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile


def allocator_peak(work: Callable[[], object], device: str = "cpu") -> int:
    """The most bytes that `work` had allocated at once, above what was there before."""
    if device != "cpu":
        before = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        work()
        return torch.accelerator.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak
