"""Runs the prompts of one client's request on the engine, and brings their events to the event loop."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import hashlib
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable, Sequence

import attrs

from configs.errors import GenerationError, InvalidValueError
from configs.generation import GenerationOptions
from configs.request import MAX_KEYSTROKE_WIDTH, Owner, Priority, Request
from llms.base import LLM
from llms.engine.stream import Stream
from llms.engine.task import Event, Usage, join_events
from llms.serving.event_loop import paced, waker_of
from llms.serving.host import Host
from llms.serving.keys import Key
from llms.serving.limits import ReplySize
from llms.serving.models import ServedModel

logger = logging.getLogger("tabstop")

MAX_SEQUENCES = 256
# A stream whose client falls this many events behind is ended, so that it cannot fill the memory.
MAX_UNREAD_EVENTS = 4096
# A stream is never silent for more than twice this, since clients and proxies give up on a silent one.
KEEP_ALIVE_SECONDS = 5.0
_EVENTS_PER_BATCH = 256


@attrs.frozen
class Exchange:
    """A client's request to the server, from its arrival until it is answered. It may hold several prompts."""

    host: Host
    model: ServedModel
    route: str
    """The route's pattern. The path itself is the client's text, so it stays out of logs."""
    key: Key | None
    addresses: tuple[str, ...]
    """The socket's peer and any address that a proxy reports, which tell the client's machine from others."""

    @property
    def llm(self) -> LLM:
        """Use it only while the exchange holds the model in the registry."""
        return self.model.llm

    def private_salt(self, cache_salt: str) -> str:
        """No `cache_salt` that a client chooses can reach the cache of another key or another machine."""
        return hashlib.sha256(repr((self.key and self.key.digest, self.addresses, cache_salt)).encode()).hexdigest()


class Generation:
    """The running requests of one exchange. Their choices are numbered by request, and then by sample."""

    def __init__(self, exchange: Exchange, streams: Sequence[Stream]) -> None:
        self._exchange, self.streams = exchange, streams
        self.created = int(time.time())
        self._choices = [stream for stream in streams for _ in range(stream.task.options.n)]

    @classmethod
    async def prepare(cls, exchange: Exchange, make_requests: Callable[[], Sequence[Request]]) -> Generation:
        """Checks every request before any of them starts. If cancelled, it stops after the current prompt."""
        threads = exchange.host.threads
        requests = await threads.run(lambda: _served(make_requests(), exchange))
        size, streams = ReplySize(len(requests), exchange.llm.tokenizer), []
        # A key's batches are tokenised one prompt at a time, so that together they use one core at most.
        lock = exchange.host.batch_locks[exchange.key] if len(requests) > 1 else contextlib.nullcontext()
        for request in requests:
            async with lock:
                stream = await threads.run(exchange.llm.stream_request, request)
            stream.task = size.add(stream.task)
            streams.append(stream)
        return cls(exchange, streams)

    @property
    def truncated(self) -> bool:
        return any(stream.task.truncated for stream in self.streams)

    @property
    def options(self) -> GenerationOptions:
        """The options of the first request."""
        return self.streams[0].task.options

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
            accepted_prediction_tokens=sum(part.accepted_prediction_tokens for part in parts),
            rejected_prediction_tokens=sum(part.rejected_prediction_tokens for part in parts),
            draft_tokens=sum((collections.Counter(part.draft_tokens) for part in parts), collections.Counter()),
        )

    async def collect(self) -> list[Event]:
        """Waits for the whole reply, and returns one event for each choice."""
        choices: list[list[Event]] = [[] for _ in self._choices]
        async with contextlib.aclosing(self._batches(is_streamed=False)) as batches:
            async for batch in batches:
                for event in batch:
                    choices[event.index].append(event)
        return [join_events(choice)[0] async for choice in paced(choices) if choice]

    def stream(self) -> AsyncGenerator[list[Event], None]:
        """Yields the events that have come since the last time. An empty event is a keep-alive."""
        if any((each.task.options.best_of or 0) > each.task.options.n for each in self.streams):
            raise InvalidValueError("best_of cannot be combined with stream.", "best_of")
        return self._batches(is_streamed=True)

    async def _batches(self, is_streamed: bool) -> AsyncGenerator[list[Event], None]:
        loop, inbox, has_news = asyncio.get_running_loop(), collections.deque[Event | Exception](), asyncio.Event()
        waker, unfinished = waker_of(loop), set(range(len(self._choices)))
        # Behind an echo even a quick client falls far back, since the echo takes long to send.
        most_unread = MAX_UNREAD_EVENTS if is_streamed and not self.options.echo else math.inf
        is_silent = is_streamed
        timer: asyncio.TimerHandle

        def deliver(first_index: int, item: Event | Exception) -> None:  # on the engine's thread
            if len(inbox) >= most_unread:
                self._cancel()
                item = GenerationError(f"The client fell more than {most_unread} events behind.")
            if first_index and isinstance(item, Event):
                item = attrs.evolve(item, index=first_index + item.index)
            inbox.append(item)
            if is_streamed or isinstance(item, Exception) or item.usage:
                waker.set(has_news)

        def keep_alive() -> None:
            nonlocal timer, is_silent
            if is_silent and unfinished and not inbox:
                inbox.appendleft(Event(min(unfinished)))
                has_news.set()
            timer, is_silent = loop.call_later(KEEP_ALIVE_SECONDS, keep_alive), is_streamed

        timer = loop.call_later(KEEP_ALIVE_SECONDS, keep_alive)
        outcome, running = "cancelled", len(self.streams)
        try:
            first_index = 0
            async for stream in paced(self.streams):
                stream.start(functools.partial(deliver, first_index))
                first_index += stream.task.options.n
            while running:
                # With a backlog there is no need to wait, but other requests must get their turn.
                await (asyncio.sleep(0) if inbox else has_news.wait())
                has_news.clear()
                batch: list[Event] = []
                while inbox and len(batch) < _EVENTS_PER_BATCH and isinstance(event := inbox[0], Event):
                    inbox.popleft()
                    batch.append(event)
                    running -= event.usage is not None
                    if event.finish_reason:
                        unfinished.discard(event.index)
                if batch:
                    outcome, is_silent = outcome if running else "done", False
                    yield batch
                elif inbox and isinstance(error := inbox[0], Exception):
                    raise error
        except Exception:
            outcome = "failed"
            raise
        finally:
            timer.cancel()
            self._cancel()
            self._log(outcome)

    def _cancel(self) -> None:
        for stream in self.streams:
            stream.cancel()

    def _log(self, outcome: str) -> None:
        exchange, usage = self._exchange, self.usage
        exchange.host.metrics.record(exchange.model.name, exchange.route, outcome, usage)
        logger.info(
            "%s %s: %d tokens in, %d cached, %d out, wait %.0f ms, %.1f tokens/s, seed %s%s, model %s",
            *(exchange.route, outcome, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens),
            *(
                1000 * usage.wait,
                usage.tokens_per_second,
                usage.seed,
                f", key {exchange.key.name}" if exchange.key else "",
            ),
            exchange.model.name,
        )


def require_few_sequences(count: int) -> None:
    if count > MAX_SEQUENCES:
        raise InvalidValueError(f"Prompts times choices may be at most {MAX_SEQUENCES}, not {count}.", "n")


def _served(requests: Sequence[Request], exchange: Exchange) -> list[Request]:
    """Marks the requests as one exchange's, so that they use one share of the model and only their client's cache."""
    width = sum(request.options.width for request in requests)
    require_few_sequences(width)
    owner, for_batch = Owner(exchange.key, request=object()), Priority.NORMAL if width > MAX_KEYSTROKE_WIDTH else None
    # The first request's seed gives the others theirs, so that the one seed in a reply repeats all of it.
    first = requests[0].options.draw_seed()
    served = []
    for index, request in enumerate(requests):
        seed = request.options.seed if len(requests) == 1 else (first + index) % 2**63 if index else first
        options = attrs.evolve(request.options, seed=seed, cache_salt=exchange.private_salt(request.options.cache_salt))
        priority = request.priority or for_batch
        served.append(attrs.evolve(request, options=options, owner=owner, priority=priority, is_served=True))
    return served
