import pytest

from snugfit.runtime.rowwise.loss.detect import HeadMode


@pytest.fixture
def always_deferred(monkeypatch):
    """Defer even where the whole logits fit, so that uses which need them can be compared."""
    monkeypatch.setattr(HeadMode, "_is_too_large", lambda *_: True)
