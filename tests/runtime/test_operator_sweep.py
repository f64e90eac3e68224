"""PyTorch's own operator samples, run against the assumptions that the runtime makes about operators."""

import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

import snugfit
from snugfit.runtime.pytorch.operators import describe
from snugfit.runtime.pytorch.tensors import is_dense, tensors_in
from tests.runtime.audit import audit, underestimates
from tests.support import drop_everything

pytestmark = pytest.mark.filterwarnings("ignore")

# These return uninitialised memory, race with themselves, or need a GPU.
LEFT_OUT = ("empty", "new_empty", "resize_", "nn.functional.max_unpool", "jiterator")


def samples(dtype, count=3):
    torch.manual_seed(0)
    for op in op_db:
        if dtype in op.supported_dtypes("cpu") and not op.name.startswith(LEFT_OUT):
            has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            # `sample_inputs` gives the same, but inspects the stack, which takes longer than the test.
            inputs = op.sample_inputs_func(op, "cpu", dtype, has_gradient)
            for sample in itertools.islice(inputs, count):
                yield op, sample


def run(op, sample, between=lambda: None):
    """Outputs and gradients, with the inputs made by an operator so that they can be replayed."""
    leaves = [t for t in tensors_in((sample.input, sample.args, sample.kwargs)) if t.requires_grad]
    source = sample.input
    if isinstance(source, torch.Tensor) and is_dense(source) and source.requires_grad:
        source = source.clone() if source.is_contiguous() and not source.storage_offset() else source
    torch.default_generator.manual_seed(0)
    outputs = [t for t in tensors_in(op(source, *sample.args, **sample.kwargs)) if is_dense(t)]
    # Squaring makes autograd save each output.
    losses = [(t * t).sum().real for t in outputs if t.requires_grad]
    copies = [t.detach().clone() for t in outputs]
    del source, outputs
    between()
    gradients = torch.autograd.grad(losses, leaves, allow_unused=True) if losses and leaves else ()
    return copies, list(gradients), torch.get_rng_state()


def runnable(dtype):
    for op, sample in samples(dtype):
        try:
            yield op, sample, run(op, sample)
        except (RuntimeError, NotImplementedError):
            continue  # plain PyTorch cannot differentiate it either


def is_identical(ours, plain):
    try:
        torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_replayed_operators_give_the_same_bits(dtype):
    budget = snugfit.Budget("1GiB", torch.nn.Identity(), exact=True)
    different, replayed = set(), 0
    for op, sample, plain in runnable(dtype):
        with budget:
            ours = run(op, sample, lambda: drop_everything(budget))
        replayed += budget.report().recompute_share > 0
        if not is_identical(ours, plain) and all(is_identical(run(op, sample), plain) for _ in range(20)):
            different.add(op.full_name)
    assert different == set()
    assert replayed > 500


class WriteFinder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.undeclared = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        declared = {t.untyped_storage() for t in describe(func).written(args, kwargs) if is_dense(t)}
        storages = {t.untyped_storage() for t in tensors_in((args, kwargs)) if is_dense(t)} - declared
        before = {storage: self.bytes_of(storage).clone() for storage in storages if storage.data_ptr()}
        result = func(*args, **kwargs)
        if not all(torch.equal(self.bytes_of(storage), old) for storage, old in before.items()):
            self.undeclared.add(func)
        return result

    @staticmethod
    def bytes_of(storage):
        return torch.empty(0, dtype=torch.uint8).set_(storage)


def test_no_operator_writes_unannounced_or_outgrows_its_bound():
    cases = [(op, sample) for op, sample, _ in runnable(torch.float32)]
    with WriteFinder() as finder:
        for case in cases:
            run(*case)
    assert finder.undeclared == set()
    with audit() as calls:
        for case in cases:
            run(*case)
    assert underestimates(calls) == []
