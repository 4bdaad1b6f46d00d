"""How kernels are compiled, and where the result is kept."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.ccallback import CFunc

# No fastmath: LLVM may not reorder a sum, so a row's bits never depend on the rows beside it.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

_entry_points: list[Any] = []


def kernel(function: Callable[..., Any]) -> Any:
    """A function that only other kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)


def entry_point(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It releases the GIL."""
    return _keep_on_disk(numba.njit(function, nogil=True, **_OPTIONS))


def stage_kernel(function: Callable[[int, int, int, int], None]) -> Callable[[], int]:
    """One unit of a stage: `function(arguments, rows, unit, scratch)`.

    The result gives the machine code's address. It compiles on first use, so a start pays only for its precision.
    """

    @functools.cache
    def address() -> int:
        compiled = _keep_on_disk(CFunc(function, ((types.intp,) * 4, types.void), locals={}, options=dict(_OPTIONS)))
        compiled.compile()
        return int(compiled.address)

    return address


def compiled_count() -> int:
    """How many functions this process had to compile, because the disk cache lacked them."""
    return sum(
        1 - function.cache_hits if isinstance(function, CFunc) else len(function.stats.cache_misses)
        for function in _entry_points
    )


def _keep_on_disk(function: Any) -> Any:
    # Numba reads the folder from a global, which the program that imports us may be using too.
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_folder()
    try:
        function.enable_caching()
    finally:
        numba.config.CACHE_DIR = theirs
    _entry_points.append(function)
    return function


@functools.cache
def _cache_folder() -> str:
    # Numba notices an edit to a function's own file, but not to a callee's.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(root, "tabstop", "kernels", hashlib.sha256(sources).hexdigest()[:16])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return tempfile.mkdtemp(prefix="tabstop-kernels-")
    return str(folder)
