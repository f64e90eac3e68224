import os
from unittest import mock

import pytest


@pytest.fixture
def fresh_accelerate(tmp_path, monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # TrainingArguments writes its settings there
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
