"""Verifies replays where that is cheap, and compares an accelerator's checksums without waiting for it.

Programs repeat, so a write that no mode sees usually happens in every step. It changes what a replay gives,
which the checksum of the dropped tensor then shows.
"""

import functools
from collections import Counter
from collections.abc import Callable

from snugfit.runtime.errors import RecomputeError
from snugfit.runtime.pytorch import checksums, internals
from snugfit.runtime.pytorch.checksums import Checksum, Comparison
from snugfit.runtime.pytorch.operators import Operator
from snugfit.runtime.tape.records import Value
from snugfit.runtime.tape.tape import Tape

# A place in a step is verified the first two times that its result is dropped: a custom operator is watched
# in its first call, and first runs by itself in the second step. After that, a step in this many is verified.
_FIRST_DROPS, _STEPS_BETWEEN_CHECKS = 2, 256
_MOST_PLACES = 100_000


def _changed_in(function: str) -> RecomputeError:
    return RecomputeError(
        f"the custom Function {function} wrote a tensor out of snugfit's sight, which it had not done in "
        "earlier steps. The Budget now knows this, and running the step again gives the right result"
    )


class Verification:
    """Chooses the dropped values whose replays are verified, and keeps the comparisons that can wait."""

    def __init__(self, tape: Tape, is_on: bool) -> None:
        self._tape, self._is_on = tape, is_on
        self._drops: Counter[tuple[Operator, int]] = Counter()  # by operator and place in the step
        self._steps = self._step_start = 0
        self._waiting: list[tuple[Checksum | None, Checksum | None, Callable[[], Exception]]] = []
        self._settles_after = -1  # this call of backward
        # Custom Functions by name: those that have run, those that had before this step, and the writers.
        self._functions: set[str] = set()
        self._earlier_functions: set[str] = set()
        self._writers: set[str] = set()

    def begin_step(self) -> None:
        self._steps, self._step_start = self._steps + 1, self._tape.length
        self._earlier_functions = set(self._functions)
        if not any(self._tape.saved_values):  # nothing can be replayed from what those were about
            self._waiting = []
        if len(self._drops) > _MOST_PLACES:
            self._drops.clear()

    def before_drop(self, value: Value) -> None:
        if value.checksum is None and self._is_due(value) and (storage := value.storage()) is not None:
            value.checksum = checksums.of_all(storage)

    def _is_due(self, value: Value) -> bool:
        if self._tape.verifies:
            return True
        if not (self._is_on and value.is_fully_written and (node := value.node) is not None):
            return False
        place = node.operator, node.position - self._step_start
        self._drops[place] += 1
        return self._drops[place] <= _FIRST_DROPS or self._steps % _STEPS_BETWEEN_CHECKS == 0

    def later(self, error: Callable[[], Exception]) -> Comparison:
        """A comparison that takes an accelerator's checksums for equal. If they were not, `settle` raises."""

        def compare(one: Checksum | None, other: Checksum | None) -> bool:
            if checksums.are_ready(one, other) or self._tape.verifies:
                return checksums.are_equal(one, other)
            self._waiting.append((one, other, error))
            return True

        return compare

    def for_function(self, name: str) -> Comparison:
        """For the tensors of a custom Function. Its comparisons wait only if it has never written any."""
        self._functions.add(name)
        if name in self._earlier_functions and name not in self._writers:
            return functools.partial(self._noting, name, self.later(functools.partial(self._blame, name)))
        return functools.partial(self._noting, name, checksums.are_equal)

    def _noting(self, name: str, compare: Comparison, one: Checksum | None, other: Checksum | None) -> bool:
        if not (are_equal := compare(one, other)):
            self._writers.add(name)
        return are_equal

    def _blame(self, name: str) -> Exception:
        self._writers.add(name)
        return _changed_in(name)

    def after_replays(self) -> None:
        """Have the waiting comparisons made before any gradient from these replays can be used."""
        if not self._waiting:
            return
        if (backward := internals.backward_id()) < 0:
            self.settle()
        elif backward != self._settles_after:
            self._settles_after = backward
            internals.after_backward(self.settle)

    def settle(self) -> None:
        waiting, self._waiting = self._waiting, []
        # The last comes first, so that there is one wait.
        errors = [error() for one, other, error in reversed(waiting) if not checksums.are_equal(one, other)]
        if errors:
            raise errors[-1]
