import copy

import pytest
import torch
from torch import nn

import snugfit
from tests.runtime.test_architectures import ARCHITECTURES, build
from tests.support import adamw


def holding(**attributes):
    inner = nn.Module()
    for name, value in attributes.items():
        setattr(inner, name, value)
    return nn.ModuleDict({"first": nn.Linear(8, 8), "inner": inner})


def assert_found(model, optimizer, *expected):
    """Each of `expected` is a path, and words from its problem and its remedy."""
    findings = snugfit.check(model, optimizer)
    assert [finding.path for finding in findings] == [path for path, _, _ in expected]
    for finding, (_, problem, remedy) in zip(findings, expected, strict=True):
        assert problem in finding.problem and remedy in finding.remedy
        assert all(part in str(finding) for part in (finding.path, problem, remedy))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_stock_models_have_no_findings(architecture):
    model, _ = build(architecture)
    assert snugfit.check(model, adamw(model)) == []


def test_modules_and_parameters_in_plain_containers():
    cycle = [nn.Linear(2, 2)]
    cycle.append(cycle)
    model = holding(layers=cycle, heads={"a": (nn.Dropout(),)}, scales={"b": nn.Parameter(torch.ones(1))})
    assert_found(
        model,
        None,
        ("inner.layers[0]", "plain list", "nn.ModuleList"),
        ("inner.heads['a'][0]", "plain tuple", "nn.ModuleList"),
        ("inner.scales['b']", "plain dict", "nn.ParameterDict"),
    )


def test_second_references_and_cached_results_are_not_findings():
    model = holding(lstm=nn.LSTM(2, 2), mask=torch.ones(2))
    model.inner.aliases = [model, model.first, model.first.weight, nn.Sequential(model.first), nn.ReLU()]
    model.inner.cached = [model.first(torch.ones(8)), model.first.weight.t()]
    assert snugfit.check(model, adamw(model)) == []


def test_a_parameter_that_became_a_tensor():
    model = holding(
        moved=nn.Parameter(torch.ones(2)).to(torch.float64), raw=torch.ones(2, requires_grad=True)
    )
    assert_found(
        model,
        None,
        ("inner.moved", ".to()", "nn.Parameter(tensor.to(device))"),
        ("inner.raw", "plain tensor", "nn.Parameter"),
    )


def test_tensors_left_on_another_device():
    model = holding(end=torch.ones(1), scalar=torch.tensor(2.0), tables=[torch.ones(2)]).to("meta")
    model.late = nn.Linear(1, 1, bias=False)
    assert_found(
        model,
        None,
        ("late.weight", "on cpu", "model.to(device)"),
        ("inner.end", "left on cpu", "register_buffer"),
        ("inner.tables[0]", "left on cpu", "register_buffer"),
    )


def test_a_layer_replaced_after_the_optimizer_was_made():
    model = holding(head=nn.Linear(8, 2, bias=False), frozen=nn.Linear(1, 1).requires_grad_(False))
    optimizer = adamw(model)
    model.inner.head = nn.Linear(8, 3, bias=False)
    assert_found(
        model,
        optimizer,
        ("inner.head.weight", "not in the optimizer", "Make the optimizer"),
        ("optimizer.param_groups[0]['params'][2]", "stale parameter of shape (2, 8)", "replacing"),
    )


def test_several_models_and_optimizers():
    models = [nn.Linear(1, 1), nn.Linear(1, 1, bias=False)]
    assert snugfit.check(models, list(map(adamw, models))) == []
    assert_found(models, adamw(models[0]), ("1.weight", "not in the optimizer", "freeze"))


@pytest.mark.parametrize(
    ("kind", "options", "takes_sparse"),
    [
        (torch.optim.Adam, {}, False),
        (torch.optim.RMSprop, {}, False),
        (torch.optim.Adagrad, {"weight_decay": 0.1}, False),
        (torch.optim.SGD, {"weight_decay": 0.1}, False),
        (torch.optim.SGD, {"momentum": 0.9}, True),
        (torch.optim.Adagrad, {}, True),
        (torch.optim.SparseAdam, {}, True),
    ],
)
def test_sparse_gradients(kind, options, takes_sparse):
    model = nn.Sequential(nn.Embedding(4, 4, sparse=True))
    expected = (
        [] if takes_sparse else [("0.weight", f"sparse gradients, which {kind.__name__}", "SparseAdam")]
    )
    assert_found(model, kind(model.parameters(), **options), *expected)


def test_a_tied_embedding_has_dense_gradients():
    model = nn.Sequential(nn.Embedding(4, 4, sparse=True), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    assert snugfit.check(model, adamw(model)) == []
    assert_found(model, torch.optim.SparseAdam(model.parameters()), ("0.weight", "dense gradients", "Adam"))


def test_evaluation_mode():
    model = holding(norm=nn.BatchNorm1d(2), teacher=nn.Sequential(nn.Linear(2, 2)).requires_grad_(False))
    assert_found(model.eval(), None, ("(model)", "evaluation mode", "model.train()"))
    model.train().inner.eval()
    assert_found(model, None, ("inner", "evaluation mode", "model.train()"))
    model.inner.training = True
    assert snugfit.check(model) == []


def test_it_changes_nothing():
    model = nn.Embedding(4, 4, sparse=True)
    optimizer = adamw(model)
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    assert snugfit.check(model, optimizer)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert not optimizer.state and model.weight.grad is None
