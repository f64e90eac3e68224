import gc
import os

# oneDNN picks kernels, each with its own workspace, by instruction set. One set makes the measured peaks the
# same on every x86 machine; ONEDNN_MAX_CPU_ISA=ALL checks the bounds on the kernels of the machine at hand.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
# Test processes share the cores, so a waiting thread must not spin on one.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":16:8")  # deterministic, and small beside the tests' limits
# torch.compile would build a trial program for each vector instruction set.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch

# Workspace grows with threads, and the tests' limits are small.
torch.set_num_threads(2)


def pytest_collection_finish():
    gc.freeze()  # every full collection would otherwise walk through all that the libraries define


@pytest.fixture(autouse=True)
def seeded():
    """No test's weights or data depend on which tests its process ran before."""
    torch.manual_seed(0)


_accelerator = torch.accelerator.current_accelerator(check_available=True)


@pytest.fixture(params=["cpu", *([_accelerator.type] if _accelerator else [])])
def device(request):
    """Runs a test on each kind of device, which is where its new tensors and models then go."""
    if request.param == "cpu":
        yield torch.device("cpu")
        return
    torch.use_deterministic_algorithms(True, warn_only=True)  # or plain PyTorch would not repeat itself
    with torch.device(request.param) as chosen:
        yield chosen
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.commands import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, tiny_model):
    """The commands, run in an empty folder that holds only `text.txt`."""
    from tests.commands import TEXT, Commands

    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return Commands(tiny_model, monkeypatch, capsys)


@pytest.fixture
def pairs(cli):
    """The commands, beside the small parallel corpus of `tests.recipes.corpus`."""
    from tests.recipes.corpus import write_corpus

    write_corpus()
    return cli


@pytest.fixture
def untimed_plans(monkeypatch):
    """Any route that repeats is searched for, with costs from the formula, so no clock decides a test."""
    from snugfit.runtime.planning import plans
    from snugfit.runtime.planning.survey import Survey

    note_node = Survey.note_node
    monkeypatch.setattr(
        Survey,
        "note_node",
        lambda survey, node, sources, _: note_node(survey, node, sources, node.footprint.cost),
    )
    monkeypatch.setattr(plans, "SEARCH_SECONDS", 0)


@pytest.fixture
def instant_plans(untimed_plans, monkeypatch):
    """Searches run in this process, in time for the next block."""
    from snugfit.planner.search import plan
    from snugfit.runtime.planning import plans

    class Search:
        is_done = True

        def __init__(self, graph, limit, effort):
            self.found = plan(graph, limit, effort=effort / 10, searches=1)

        def schedule(self):
            return self.found.schedule if self.found.fits else None

    monkeypatch.setattr(plans, "BackgroundSearch", Search)
