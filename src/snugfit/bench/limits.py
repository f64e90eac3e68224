"""The limits that snugfit races at. This module loads without torch."""

from snugfit.sizes import parse_size

FLOOR, CHECKPOINT = "floor", "checkpoint"
USUAL = ("200%", "50%", CHECKPOINT, FLOOR)
QUICK = ("75%", CHECKPOINT)
_MOST_PERCENT = 10_000


def parse(text: str) -> str | float | int:
    """One of the two words, a share of the plain peak, or bytes."""
    text = text.strip()
    if text.lower() in (FLOOR, CHECKPOINT):
        return text.lower()
    try:
        if not text.endswith("%"):
            return parse_size(text)
        if 0 < (percent := float(text[:-1])) <= _MOST_PERCENT:
            return percent / 100
    except ValueError:
        pass
    raise ValueError(
        f"{text!r} is not a size (570MiB), a share of the plain peak (50%), {CHECKPOINT} or {FLOOR}"
    )
