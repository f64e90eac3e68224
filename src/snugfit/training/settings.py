"""What every `train` command can be told. This module loads without torch."""

from dataclasses import dataclass
from pathlib import Path

LATEST, FRESH = "latest", "fresh"
EACH_EPOCH = -1  # in place of a number of steps


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    out: Path
    steps: int | None  # the total; None trains until interrupted
    epochs: int | None = None  # likewise; whichever ends first counts
    budget: str | None
    budget_excludes_state: bool = False  # the limit is on top of weights and optimizer state
    offload: bool = False
    offload_dir: Path | None = None  # None takes a usual folder, or for an accelerator host memory
    fsdp: bool = False
    device: str
    precision: str = "fp32"
    seed: int
    restore_from: str = LATEST
    log_every: int
    save_every: int
    val_every: int
    sample_every: int
    save_seconds: float = 0.0  # if positive, also save when this long has passed
    val_seconds: float = 0.0
    samples_at_end: bool = False
    exports_when_saving: bool = False  # otherwise `model/` is written only at the end
    keep_checkpoints: int = 5
