"""Runs a snugfit command on the CPU, and prints its peak by PyTorch's allocator.

    python benchmarks/peak.py transformer train ... --steps 5

The profiler keeps every event, so give the command few steps.
"""

from contextlib import suppress

from snugfit.cli import main
from snugfit.diagnostics.allocator import allocator_peak
from snugfit.sizes import format_size


def run_command() -> None:
    with suppress(SystemExit):
        main()


if __name__ == "__main__":
    print(f"allocator peak {format_size(allocator_peak(run_command))}")
