"""`explain=True`: a report lists the largest tensors at the peak, their origins and why they stayed."""

import torch
from torch import nn

import snugfit
from tests.support import MiB


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(64, 256), nn.Linear(256, 8)

    def forward(self, x):
        hidden = self.wide(x).sin().cos()
        with torch.no_grad():
            gate = torch.rand(len(x), 512)
        return self.narrow(hidden * gate[:, :256])


def report_of(**options):
    model, x = nn.Sequential(Gated()), torch.randn(1024, 64)
    with snugfit.Budget(64 * MiB, model, **options) as budget:
        model(x).sum().backward()
    return budget.report()


def test_each_tensor_has_its_size_shape_module_line_and_reason():
    report = report_of(explain=True)
    found = report.largest_tensors
    assert [each.size for each in found] == sorted((each.size for each in found), reverse=True)
    assert sum(each.size for each in found) <= report.peak
    gate = found[0]
    assert (gate.size, gate.shape, gate.dtype, gate.module) == (2 * MiB, (1024, 512), torch.float32, "0")
    assert gate.line == f"{__file__}:{Gated.forward.__code__.co_firstlineno + 3}"
    assert gate.reason == "computed with gradients off"
    reasons = {(each.shape, each.module): each.reason for each in found}
    assert reasons[(1024, 256), "0.wide"] == "saved for backward, and kept while there was room"
    assert reasons[(1024, 64), "0.wide"] == "an input from outside the block"
    assert reasons[(256, 64), "0.wide"] == "a weight or buffer"
    assert f"2.0 MiB float32[1024, 512] in 0 at {gate.line}: computed with gradients off" in str(report)


def test_asking_changes_nothing_else():
    asked, unasked = report_of(explain=True), report_of()
    assert asked.to_dict() == unasked.to_dict()
    assert unasked.largest_tensors == () and "largest" not in str(unasked)
