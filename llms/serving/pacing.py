"""Lets long work on the event loop leave room for everything else.

A thread would not do: it would compete for the GIL, and the engine would wait for it after every kernel.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.001


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """After each millisecond of making and using items, sleeps for as long."""
    began = time.perf_counter()
    for item in items:
        yield item
        if time.perf_counter() - began > _SLICE_SECONDS:
            await asyncio.sleep(_SLICE_SECONDS)
            began = time.perf_counter()
