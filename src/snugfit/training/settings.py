"""What every `train` command can be told. This module loads without torch."""

from dataclasses import dataclass
from pathlib import Path

LATEST, FRESH = "latest", "fresh"


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    out: Path
    steps: int | None  # the total; None trains until interrupted
    budget: str | None
    budget_excludes_state: bool = False  # the limit is on top of weights and optimizer state
    device: str
    precision: str = "fp32"
    seed: int
    restore_from: str = LATEST
    log_every: int
    save_every: int
    val_every: int
    sample_every: int
