"""What a block used."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Self

from snugfit.runtime.tape.holders import LiveTensor
from snugfit.runtime.tape.timeline import Timeline
from snugfit.sizes import format_size

_MODULES_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Report:
    """One block's memory. Sizes are bytes.

    `peak` counts kernel workspace at its bound, so the allocator's own peak is at or below it.
    `by_kind` divides the peak. `dropped_by_module` adds up what was dropped, by the module that saved it.
    `recompute_share` is the time spent replaying over the time of the block. With offload,
    `moved_bytes` is what went to and from slower memory.
    """

    limit: int
    peak: int
    recompute_share: float
    by_kind: dict[str, int]
    dropped_by_module: dict[str, int]
    moved_bytes: int = 0

    def to_dict(self) -> dict[str, Any]:
        """The fields by name. `moved_bytes` is among them only with offload."""
        fields = dataclasses.asdict(self)
        if self.offloaded_to is None and not self.moved_bytes:
            del fields["moved_bytes"]
        return fields

    @property
    def offloaded_to(self) -> str | None:
        """With offload, the folder or "host memory"."""
        return getattr(self, "_offloaded_to", None)

    @property
    def written_bytes(self) -> int:
        """The part of `moved_bytes` that went to slower memory. For a folder, it bounds the disk's writes."""
        return getattr(self, "_written_bytes", 0)

    @property
    def seconds(self) -> float:
        """The time of which `recompute_share` is a share. On an accelerator it is an estimate."""
        return getattr(self, "_seconds", 0.0)

    @property
    def whole_logits_at(self) -> tuple[str, ...]:
        """The lines that needed logits whole, where they would otherwise have been tiled."""
        return getattr(self, "_whole_logits_at", ())

    @property
    def largest_tensors(self) -> tuple[LiveTensor, ...]:
        """With `Budget(..., explain=True)`, the 20 largest that were alive at the peak. Otherwise none."""
        return getattr(self, "_largest_tensors", ())

    @property
    def took_fast_lane(self) -> bool:
        """Whether the block's last backward repeated a recorded one, and so ran mostly unwatched."""
        return self.why_no_fast_lane is None

    @property
    def why_no_fast_lane(self) -> str | None:
        reason: str | None = getattr(self, "_why_no_fast_lane", "this report is of no block")
        return reason

    def _with_details(self, **details: Any) -> Self:
        # These are not dataclass fields, so that `to_dict` and `==` see only the plain values.
        vars(self).update({f"_{name}": value for name, value in details.items()})
        return self

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw memory through the block by kind, with the limit and the replays. Needs matplotlib."""
        from snugfit.plots import plot_block

        timeline: Timeline | None = getattr(self, "_timeline", None)
        if timeline is None:
            raise ValueError("only a report from Budget.report() can be plotted")
        samples = timeline.samples()
        by_kind = dict(zip(self.by_kind, samples[:, 2:].T, strict=True))
        plot_block(Path(path), samples[:, 0] - samples[0, 0], samples[:, 1] > 0, by_kind, self.limit)

    def __str__(self) -> str:
        dropped = sorted(self.dropped_by_module.items(), key=lambda item: -item[1])
        rows = [
            ("limit", format_size(self.limit)),
            ("peak", format_size(self.peak)),
            *(
                (f"  {kind.replace('_', ' ')}", format_size(size))
                for kind, size in self.by_kind.items()
                if size
            ),
            ("recompute share", f"{self.recompute_share:.1%}"),
            ("dropped", format_size(sum(self.dropped_by_module.values()))),
            *((f"  {module}", format_size(size)) for module, size in dropped[:_MODULES_SHOWN]),
        ]
        if rest := dropped[_MODULES_SHOWN:]:
            rows.append((f"  {len(rest)} more", format_size(sum(size for _, size in rest))))
        if self.offloaded_to is not None:
            rows += [("moved", format_size(self.moved_bytes)), ("  written", format_size(self.written_bytes))]
        width = max(len(name) for name, _ in rows)
        table = [f"{name:<{width}}  {amount:>12}" for name, amount in rows]
        notes = [f"The logits were needed whole at {at}" for at in self.whole_logits_at]
        if self.offloaded_to is not None:
            notes.append(f"Offloaded to {self.offloaded_to}")
        reason = self.why_no_fast_lane
        notes.append("Took the fast lane" if reason is None else f"Did not take the fast lane: {reason}")
        if self.largest_tensors:
            notes += ["The largest tensors at the peak:", *(f"  {each}" for each in self.largest_tensors)]
        return "\n".join([*table, *notes])


class Reports:
    """The last report, and the one with the highest peak."""

    def __init__(self, until: str) -> None:
        self._until = until
        self._last: Report | None = None
        self._worst: Report | None = None

    def add(self, report: Report) -> None:
        self._last = report
        if self._worst is None or report.peak > self._worst.peak:
            self._worst = report

    def get(self, worst: bool) -> Report:
        report = self._worst if worst else self._last
        if report is None:
            raise RuntimeError(f"there is nothing to report until {self._until}")
        return report
