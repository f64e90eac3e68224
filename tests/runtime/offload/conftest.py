import pytest


@pytest.fixture(autouse=True)
def shared_predictions(sizes_worked_out_once):
    """Every module here makes many short-lived budgets."""
