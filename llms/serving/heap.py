"""Keeps the garbage collector from stalling replies, and gives a closed model's memory back to the system."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """A load makes many objects and little garbage, and each collection would walk them all."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        # A full collection would walk all of Numba's and torch's objects, and stall every reply for half a second.
        gc.collect()
        gc.freeze()
        gc.set_threshold(*thresholds)


def release() -> None:
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)
