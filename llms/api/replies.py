"""Turns a generation into a response."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llms.api.errors import error_body, log_error
from llms.api.responses import LargeJSONResponse, gathered, json_pieces, while_connected
from llms.engine.task import Event, Task
from llms.serving.generation import Generation


async def whole_reply(generation: Generation, content: Any) -> LargeJSONResponse:
    return await LargeJSONResponse.of(content, _headers(generation))


class EventStream(Response):
    """Sends a generation as server-sent events. A chunk is a JSON value, or a string to send as it is."""

    media_type = "text/event-stream"
    describe_error = staticmethod(error_body)
    before, after = "data: ", "\n\n"

    def __init__(
        self, generation: Generation, chunks: Callable[[Event], Iterable[Any]], closing: Callable[[], list[Any]] = list
    ) -> None:
        """`chunks` turns one event into the protocol's chunks, and `closing` gives those that end the stream."""
        self.status_code, self._batches, self._chunks, self._closing = 200, generation.stream(), chunks, closing
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no", **_headers(generation)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        with contextlib.suppress(ClientDisconnect):
            await while_connected(receive, self._send_body(send))

    async def _send_body(self, send: Send) -> None:
        try:
            async with contextlib.aclosing(self._batches):
                async for events in self._batches:
                    await self._write(send, [chunk for event in events for chunk in self._chunks(event)])
            await self._write(send, self._closing())
        except Exception as error:
            log_error("A stream ended early", error)
            await self._write(send, [self.describe_error(error)])
        await send({"type": "http.response.body"})

    async def _write(self, send: Send, chunks: list[Any]) -> None:
        if set(map(type, chunks)) == {str}:  # the usual case, and short enough to need no pacing
            text = self.before + (self.after + self.before).join(chunks) + self.after
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            return
        async for text in gathered(self._framed(chunks)):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    def _framed(self, chunks: list[Any]) -> Iterator[str]:
        for chunk in chunks:
            yield self.before
            yield from [chunk] if isinstance(chunk, str) else map(without_data_prefix, json_pieces(chunk))
            yield self.after


class NamedEventStream(EventStream):
    """Each chunk is a JSON object, whose `type` is also the event's name."""

    def _framed(self, chunks: list[Any]) -> Iterator[str]:
        for chunk in chunks:
            yield f"event: {chunk['type']}\n"
            yield from super()._framed([chunk])


def without_data_prefix(json_text: str) -> str:
    """Returns the same JSON value without the text `data:`, since twinny loses an event that has it twice."""
    return json_text.replace("data:", "data\\u003a")


def _headers(generation: Generation) -> dict[str, str]:
    return {"x-tabstop-truncated": "true"} if generation.truncated else {}


def listed_passages(task: Task) -> dict[str, Any]:
    """Returns the reply's `passages` field, if `return_passages` asks for it."""
    return {"passages": [attrs.asdict(each) for each in task.passages]} if task.options.return_passages else {}
