"""A request's events, for `for` and for `async for`."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncGenerator, Generator
from typing import Protocol

from llms.engine.task import Deliver, Event, Task, Usage


class Running(Protocol):
    """A task that has started. Any thread may use it."""

    @property
    def usage(self) -> Usage: ...

    def cancel(self) -> None: ...


class Runner(Protocol):
    """The engine, or whatever generates in its place."""

    def submit(self, task: Task, deliver: Deliver) -> Running: ...


class Stream:
    """The work starts with the loop over it, and ends within a step when that loop is left."""

    def __init__(self, runner: Runner, task: Task) -> None:
        self.task = task
        self._runner = runner
        self._running: Running | None = None

    @property
    def usage(self) -> Usage:
        """So far."""
        return self._running.usage if self._running else Usage()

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
        if self._running:
            raise RuntimeError("A stream can be read only once.")
        self._running = self._runner.submit(self.task, deliver)

    def cancel(self) -> None:
        if self._running:
            self._running.cancel()


def _unwrap(item: Event | Exception) -> Event:
    if isinstance(item, Exception):
        raise item
    return item
