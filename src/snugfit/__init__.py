"""Train any unmodified PyTorch model inside a memory budget given in bytes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugfit.diagnostics.checks import check
    from snugfit.diagnostics.estimates import estimate
    from snugfit.runtime import Budget, BudgetError, Report

__version__ = "0.1.0"
__all__ = ["Budget", "BudgetError", "Report", "check", "estimate"]

# Loaded on first use, so that `snugfit --help` starts without torch.
_HOMES = {
    "Budget": "runtime",
    "BudgetError": "runtime",
    "Report": "runtime",
    "check": "diagnostics.checks",
    "estimate": "diagnostics.estimates",
}


def __getattr__(name: str) -> Any:
    if name == "integrations":
        return import_module("snugfit.integrations")
    if name not in _HOMES:
        raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
    return getattr(import_module(f"snugfit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
