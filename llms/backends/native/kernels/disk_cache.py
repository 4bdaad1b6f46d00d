"""Keeps compiled kernels on disk, in place of Numba's cache, which runs whatever bytes it finds there."""

import functools
import hashlib
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

logger = logging.getLogger("tabstop")

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class DiskCache(NullCache):
    """A file for each function, signature and processor. One that is damaged or cannot be written costs a compile."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            data = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            _say_once(
                logging.INFO, "Compiling kernels for this processor. That takes up to a minute, and is done once."
            )
            return None
        checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() != checksum:
            logger.warning("The cached kernel %s is damaged, so it is compiled again.", self._name)
            return None
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        assert not compiled.library.has_dynamic_globals, "A kernel that holds an address cannot be kept."
        path, payload = self._path(signature, compiled.codegen), serialize.dumps(compiled._reduce())
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                (whole := Path(scratch, path.name)).write_bytes(hashlib.sha256(payload).digest() + payload)
                whole.replace(path)
        except OSError as error:
            _say_once(
                logging.WARNING,
                f"Kernels cannot be kept in {path.parent} ({error.strerror}), so each start compiles them.",
            )

    def _path(self, signature: Any, codegen: Any) -> Path:
        key = (signature, codegen.magic_tuple(), numba.__version__, sys.implementation.cache_tag)
        return _folder() / f"{self._name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"


@functools.cache
def _say_once(level: int, message: str) -> None:
    logger.log(level, "%s", message)


@functools.cache
def _folder() -> Path:
    # A kernel's code includes that of the functions that it calls, so an edit to any of them voids all.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "tabstop", "kernels", hashlib.sha256(sources).hexdigest()[:16])
