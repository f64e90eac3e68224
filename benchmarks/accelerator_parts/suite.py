"""The part that runs the tests that use the device, with a case for each file."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from accelerator_parts.case import Case, Part
from accelerator_parts.supervisor import CHECKOUT

_FOLDERS = ("tests/runtime", "tests/diagnostics", "tests/recipes", "tests/training")
# A test asks for the device by one of these two fixtures, as an argument or in `usefixtures`.
_USES_DEVICE = re.compile(r"""[ ("](device|accelerator)[,)"]""")
_KEPT_ERROR = 1500  # characters, from the end


class _Recorder:
    """A pytest plugin that keeps the tests that are on the case's device, and notes each one's outcome."""

    def __init__(self, case: Case) -> None:
        self._case = case

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [
            item
            for item in items
            if hasattr(item, "callspec") and item.callspec.params.get("device") == self._case.device
        ]

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._note(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._note(report)

    def _note(self, report: Any) -> None:
        if report.skipped:
            self._case.skip(f"{report.nodeid}: {report.longreprtext[-_KEPT_ERROR:]}")
        elif report.failed:
            self._case.check(report.nodeid, False, error=report.longreprtext[-_KEPT_ERROR:])
        else:
            self._case.check(report.nodeid, True)


def run_file(path: Path, case: Case) -> None:
    import pytest

    status = pytest.main([str(path), "-v", "--tb=short", "-p", "no:cacheprovider"], [_Recorder(case)])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        case.skip("it has no test that uses the device")
    elif status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        case.check("pytest runs to the end", False, exit_status=int(status))


_FILES = [
    path
    for folder in _FOLDERS
    for path in sorted((CHECKOUT / folder).rglob("test_*.py"))
    if _USES_DEVICE.search(path.read_text(encoding="utf-8"))
]
PART = Part(
    {path.relative_to(CHECKOUT).as_posix(): partial(run_file, path) for path in _FILES},
    case_seconds=300,
    is_timed=False,
)
