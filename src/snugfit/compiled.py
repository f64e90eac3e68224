"""How the inner loops of the planner and of word vectors are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])
Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

# These loops allocate nothing, so reference counts are off: they would take most of the time.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_CACHE_LINE = 64  # bytes
# Full fast math would also assume that no number is NaN, and so hide a run that has diverged.
_REORDERING = {"reassoc", "contract", "nsz"}

# Numba compiles a function again for each literal or other type that it is called with. These prevent that.
integer = cast(Callable[[Any], int], np.int64)
boolean = cast(Callable[[Any], bool], np.bool_)


def entry_point(function: Function, **options: Any) -> Function:
    """Callable from Python, and cached on disk. The cache notices edits to the function's own file only."""
    compiled = numba.njit(**_OPTIONS, **options)(function)
    with suppress(RuntimeError):  # nowhere to write, as in some containers
        compiled.enable_caching()
    return cast(Function, compiled)


def inner(function: Function, **options: Any) -> Function:
    """Callable from compiled code alone, which makes it much quicker to compile."""
    return cast(Function, numba.njit(**_OPTIONS, **_NO_WRAPPERS, **options)(function))


def kernel(function: Function) -> Function:
    """An entry point whose sums may be reordered, so that they are vectorised."""
    return entry_point(function, fastmath=_REORDERING)


def inner_kernel(function: Function) -> Function:
    return inner(function, fastmath=_REORDERING, forceinline=True)


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, flag = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer()), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, flag(1), flag(3), flag(1)])  # for writing, kept near, as data

    return numba.void(address), generate


@inner_kernel
def prefetch(row: NDArray[Any]) -> None:
    """Asks the processor to fetch an array that will soon be written, and does not wait for it."""
    for offset in range(0, row.nbytes + _CACHE_LINE - 1, _CACHE_LINE):
        _prefetch(integer(row.ctypes.data) + offset)  # type: ignore[call-arg]
