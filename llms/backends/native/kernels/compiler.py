"""How kernels are compiled."""

import functools
from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core.ccallback import CFunc

from llms.backends.native.kernels.disk_cache import DiskCache

# No fastmath: LLVM may not reorder a sum, so a row's bits never depend on the rows beside it.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

_entry_points: list[Any] = []


def kernel(function: Callable[..., Any]) -> Any:
    """A function that only other kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)


def entry_point(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It releases the GIL."""
    return _keep_on_disk(numba.njit(function, nogil=True, **_OPTIONS), function)


def stage_kernel(function: Callable[[int, int, int, int], None]) -> Callable[[], int]:
    """One unit of a stage: `function(arguments, rows, unit, scratch)`.

    The result gives the machine code's address. It compiles on first use, so a start pays only for its precision.
    """

    @functools.cache
    def address() -> int:
        compiled: Any = CFunc(function, ((types.intp,) * 4, types.void), locals={}, options=dict(_OPTIONS))
        _keep_on_disk(compiled, function).compile()
        return int(compiled.address)

    return address


def compiled_count() -> int:
    """How many functions this process had to compile, because the disk cache lacked them."""
    return sum(
        1 - function.cache_hits if isinstance(function, CFunc) else len(function.stats.cache_misses)
        for function in _entry_points
    )


def _keep_on_disk(compilable: Any, function: Callable[..., Any]) -> Any:
    compilable._cache = DiskCache(function)
    _entry_points.append(compilable)
    return compilable
