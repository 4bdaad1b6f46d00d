"""Runs a call's requests, and gives their events as one stream."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any, Self

import attrs

from configs.errors import InvalidValueError
from configs.request import Request
from llms.api.call import Call
from llms.api.errors import error_body
from llms.api.overrides import submit
from llms.api.responses import EventStream
from llms.engine.stream import Stream
from llms.engine.task import Event, Usage, join_events

logger = logging.getLogger("tabstop")

MAX_SEQUENCES = 256


class Generation:
    """Choices are numbered by request, then by sample."""

    def __init__(self, call: Call[Any], requests: Sequence[Request], streams: Sequence[Stream]) -> None:
        self.call, self.requests, self.streams = call, requests, streams
        self.created = int(time.time())
        self._choices = [stream for stream in streams for _ in range(stream.task.options.n)]

    @classmethod
    async def prepare(cls, call: Call[Any], requests: Sequence[Request]) -> Self:
        """Checks every request before any of them starts."""
        count = sum(max(each.options.n, each.options.best_of or 1, each.options.num_beams) for each in requests)
        if count > MAX_SEQUENCES:
            raise InvalidValueError(f"Prompts times choices may be at most {MAX_SEQUENCES}, not {count}.", "n")
        # On a thread, so that tokenising a large prompt stalls no other stream.
        return cls(call, requests, await asyncio.to_thread(lambda: [submit(call.llm, each) for each in requests]))

    def stream_of(self, choice: int) -> Stream:
        return self._choices[choice]

    @property
    def usage(self) -> Usage:
        parts = [stream.usage for stream in self.streams]
        return Usage(
            prompt_tokens=sum(part.prompt_tokens for part in parts),
            cached_tokens=sum(part.cached_tokens for part in parts),
            completion_tokens=sum(part.completion_tokens for part in parts),
            seed=self.streams[0].task.seed,
            wait=min(part.wait for part in parts),
            duration=max(part.duration for part in parts),
        )

    async def collect(self) -> list[Event]:
        """One event for each choice."""
        async with contextlib.aclosing(self._events()) as events:
            return join_events([event async for event in events])

    async def respond(
        self, chunks: Callable[[Event], Iterable[Any]], closing: Callable[[], Iterable[Any]] = tuple
    ) -> EventStream:
        """Waits for the first event, so that an early failure still gets its own HTTP status."""
        events = self._events()
        first = await anext(events)

        async def items() -> AsyncGenerator[Any, None]:
            async with contextlib.aclosing(events):
                try:
                    event: Event | None = first
                    while event:
                        for chunk in chunks(event):
                            yield chunk
                        event = await anext(events, None)
                    for chunk in closing():
                        yield chunk
                except Exception as error:
                    yield error_body(error)

        return EventStream(items())

    async def _events(self) -> AsyncGenerator[Event, None]:
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Event | Exception]]()

        def deliver(first_index: int, item: Event | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # the server is shutting down
                loop.call_soon_threadsafe(inbox.put_nowait, (first_index, item))

        outcome, unfinished = "cancelled", len(self.streams)
        try:
            for stream in self.streams:
                stream.start(functools.partial(deliver, self._choices.index(stream)))
            while unfinished:
                first_index, item = await inbox.get()
                if isinstance(item, Exception):
                    raise item
                unfinished -= item.usage is not None
                outcome = outcome if unfinished else "done"
                yield attrs.evolve(item, index=first_index + item.index) if first_index else item
        except Exception:
            outcome = "failed"
            raise
        finally:
            for stream in self.streams:
                stream.cancel()
            self._log(outcome)

    def _log(self, outcome: str) -> None:
        usage = self.usage
        logger.info(
            "%s %s: %d tokens in, %d cached, %d out, wait %.0f ms, %.1f tokens/s, seed %s",
            *(self.call.route, outcome, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens),
            *(1000 * usage.wait, usage.tokens_per_second, usage.seed),
        )
