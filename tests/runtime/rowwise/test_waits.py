"""Tiles are queued like any other work, so an accelerator is never left idle while the host reads a value."""

import pytest
from torch.nn import functional as F

import snugfit
from tests.runtime.rowwise.classifier import Classifier, batch
from tests.simulated_device import device as simulated
from tests.support import MiB

pytestmark = [pytest.mark.simulated_only, pytest.mark.usefixtures("device")]

CLASSES = 4096
LOSSES = {
    "cross-entropy": lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
    "gather": lambda logits, labels: logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).mean(),
    "masked": lambda logits, labels: (logits.logsumexp(-1) * (labels >= 0)).sum(),
}


def waits_of(loss, rows):
    model, (ids, labels) = Classifier(CLASSES, 16), batch(CLASSES, rows)
    with simulated.waits() as found, snugfit.Budget(6 * MiB, model):
        loss(model(ids), labels).backward()
    return found


@pytest.mark.parametrize("name", LOSSES)
def test_more_tiles_bring_no_more_waits(name):
    few, many = (waits_of(LOSSES[name], rows) for rows in (512, 2048))
    assert sorted(many) == sorted(few)
