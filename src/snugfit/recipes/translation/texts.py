"""Opens the pairs of texts that flags name, and reports how many are kept. Loads without torch."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from snugfit.errors import InputError
from snugfit.text.lines import AlignedFiles, TextPair
from snugfit.text.spool import Spool
from snugfit.training.display import counted, log

BLANK = "dropped for a blank side"


def aligned(
    source: Path | None, target: Path | None, source_flag: str, target_flag: str, encoding: str
) -> AlignedFiles | None:
    if source is None and target is None:
        return None
    if source is None or target is None:
        raise InputError(f"{source_flag} and {target_flag} go together: give both")
    files = AlignedFiles(source, target, encoding)
    files.require_aligned()
    return files


def written(texts: Iterable[TextPair]) -> Iterator[TextPair]:
    return filter(all, texts)


def counted_aloud(name: str, spool: Spool, tally: Counter[str]) -> Spool:
    fates = ", ".join(f"{count:,} {fate}" for fate, count in tally.items())
    if not spool:
        raise InputError(f"{name}: every example is filtered out ({fates})")
    log.info("%s: %s", name, counted(len(spool), "example"))
    if tally:
        log.warning("%s: %s", name, fates)
    return spool
