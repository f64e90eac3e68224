import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
from accelerate.state import AcceleratorState

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_example_runs_within_its_limit(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        with mock.patch.dict(os.environ):
            report = runpy.run_path(str(example))["budget"].report(worst=True)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert report.limit / 2 < report.peak <= report.limit
