"""The results and gradients that wait for a pass over the tiles, and when they stop waiting."""

import math
from dataclasses import dataclass, field

from torch import UntypedStorage

from snugfit.runtime import internals
from snugfit.runtime.head import tiles
from snugfit.runtime.head.cells import Cell, fill, needs_tiles
from snugfit.runtime.head.context import Head
from snugfit.runtime.head.sources import Projection, Source
from snugfit.runtime.head.tables import Account
from snugfit.runtime.weak import WeakList


@dataclass
class Debt:
    """The gradients that one call of backward has yet to give a projection."""

    projection: Projection
    account: Account
    uses: list[tiles.Use] = field(default_factory=list)


class Contents:
    """What a lazy result and its views share. It lives only while one of them does."""

    def __init__(self, results: "PendingResults", cell: Cell) -> None:
        self.results, self.head, self.cell = results, results.head, cell
        self.is_real = False
        results.unfinished.append(self)

    def make_real(self) -> None:
        """Compute all of it into a copy, since buffers derived earlier must not see later writes."""
        if not self.is_real:
            fill(self.head, [(self.cell, slice(None))])
            with self.head.working():
                self.cell, self.is_real = Cell(self.cell.buffer.clone()), True


class PendingResults:
    """One budget's unfinished work. No result is still waiting when something that it reads is written.

    It registers for writes before any `Source` does, so it hears of each one first.
    """

    def __init__(self, head: Head) -> None:
        self.head = head
        self.unfinished: WeakList[Contents] = WeakList()
        self.debts: dict[tuple[int, int], Debt] = {}  # by call of backward and projection
        head.leaves.readers.append(self)

    def finish(self, last_projection: float = math.inf) -> None:
        """Compute the results that someone still holds, while their sources are unchanged."""
        alive = [contents for contents in self.unfinished if not contents.is_real]
        due = [contents for contents in alive if contents.cell.first_projection <= last_projection]
        self.unfinished = WeakList(contents for contents in alive if contents not in due)
        with internals.no_torch_function():
            fill(self.head, [(contents.cell, slice(None)) for contents in due])
            for contents in due:
                contents.make_real()

    def finish_free(self) -> None:
        """Finish each result that backward computed on its way, so that it lets its sources go."""
        for contents in list(self.unfinished):
            if not needs_tiles(contents.cell):
                contents.make_real()

    def before_write(self, storage: UntypedStorage, headroom: int = 0) -> None:
        sources = (reader for reader in self.head.leaves.readers if isinstance(reader, Source))
        if any(source.reads(storage) for source in sources):
            self.finish()

    def before_release(self, storage: UntypedStorage) -> None:
        self.before_write(storage)

    def before_sharing(self, storage: UntypedStorage) -> None:
        """Nothing need finish: each source takes a checksum, and a copy if it fits."""

    def before_block_ends(self) -> None:
        self.debts.clear()  # left by a backward that failed, or stopped short of the head
