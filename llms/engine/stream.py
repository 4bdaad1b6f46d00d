"""A request's events, for `for` and for `async for`."""

from __future__ import annotations

import asyncio
import contextlib
import queue
from collections.abc import AsyncGenerator, Generator
from typing import TYPE_CHECKING

from llms.engine.task import Deliver, Event, Task, Usage

if TYPE_CHECKING:
    from llms.engine.jobs.base import Job
    from llms.engine.loop import Engine


class Stream:
    """The work starts with the loop over it, and ends within a step when that loop is left."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self.task = task
        self._engine = engine
        self._job: Job | None = None

    @property
    def usage(self) -> Usage:
        """So far."""
        return self._job.usage if self._job else Usage()

    def __iter__(self) -> Generator[Event, None, None]:
        inbox: queue.SimpleQueue[Event | Exception] = queue.SimpleQueue()
        self.start(inbox.put)
        try:
            while True:
                yield (event := _unwrap(inbox.get()))
                if event.usage:
                    return
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncGenerator[Event, None]:
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Event | Exception]()

        def deliver(item: Event | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and the reader with it
                loop.call_soon_threadsafe(inbox.put_nowait, item)

        self.start(deliver)
        try:
            while True:
                yield (event := _unwrap(await inbox.get()))
                if event.usage:
                    return
        finally:
            self.cancel()

    def start(self, deliver: Deliver) -> None:
        """For a caller with its own loop: `deliver` gets each event, or one error, on the engine's thread."""
        if self._job:
            raise RuntimeError("A stream can be read only once.")
        self._job = self._engine.submit(self.task, deliver)

    def cancel(self) -> None:
        if self._job:
            self._job.cancelled = True


def _unwrap(item: Event | Exception) -> Event:
    if isinstance(item, Exception):
        raise item
    return item
