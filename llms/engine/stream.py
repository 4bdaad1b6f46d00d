"""A request's events, for `for` and for `async for`."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncGenerator, Callable, Generator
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


# None tells the reader that the stream was cancelled.
_Item = Event | Exception | None


class Stream:
    """The work starts with the loop over it, and ends within a step when that loop is left or on `cancel`."""

    def __init__(self, runner: Runner, task: Task) -> None:
        self.task = task
        self._runner = runner
        self._running: Running | None = None
        self._wake_reader: Callable[[_Item], None] | None = None
        self._cancelled = False

    @property
    def usage(self) -> Usage:
        """So far."""
        return self._running.usage if self._running else Usage()

    def __iter__(self) -> Generator[Event, None, None]:
        inbox = queue.SimpleQueue[_Item]()
        self._start_for_reader(inbox.put)
        try:
            while not self._cancelled and (item := inbox.get()) is not None:
                yield (event := _unwrap(item))
                if event.usage:
                    return
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncGenerator[Event, None]:
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[_Item]()

        def put(item: _Item) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and the reader with it
                loop.call_soon_threadsafe(inbox.put_nowait, item)

        self._start_for_reader(put)
        try:
            while not self._cancelled and (item := await inbox.get()) is not None:
                yield (event := _unwrap(item))
                if event.usage:
                    return
        finally:
            self.cancel()

    def start(self, deliver: Deliver) -> None:
        """For a caller with its own loop: `deliver` gets each event, or one error, on the engine's thread."""
        if self._running:
            raise RuntimeError("A stream can be read only once.")
        if self.task.event_parser:
            deliver = _through(self.task.event_parser(), deliver)
        self._running = self._runner.submit(self.task, deliver)
        if self._cancelled:
            self._running.cancel()

    def cancel(self) -> None:
        """Ends the work, and the loop over the stream. Any thread may call it."""
        self._cancelled = True
        if self._running:
            self._running.cancel()
        if self._wake_reader:
            self._wake_reader(None)

    def _start_for_reader(self, put: Callable[[_Item], None]) -> None:
        self.start(put)
        self._wake_reader = put


def _through(parse: Callable[[Event], Event], deliver: Deliver) -> Deliver:
    return lambda item: deliver(item if isinstance(item, Exception) else parse(item))


def _unwrap(item: Event | Exception) -> Event:
    if isinstance(item, Exception):
        raise item
    return item
