"""Writes JSON in the exact form that picky clients need, and notices a client that leaves."""

import asyncio
import json
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np
import orjson
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llms.serving.event_loop import paced

T = TypeVar("T")

_ITEMS_PER_PIECE = 1024
_CHARACTERS_PER_WRITE = 64 << 10

# llama.vim drops a reply that has a space after a colon. ASCII keeps U+2028 from looking like a line end.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class JSONResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


class LargeJSONResponse(Response):
    """JSON of any size, which holds the event loop for a millisecond at a time. An iterator in it becomes an array."""

    media_type = "application/json"

    def __init__(self, parts: list[bytes], headers: Mapping[str, str]) -> None:
        self.status_code, self._parts = 200, parts
        self.init_headers({"content-length": str(sum(map(len, parts))), **headers})

    @classmethod
    async def of(cls, content: Any, headers: Mapping[str, str] | None = None) -> Self:
        return cls([text.encode() async for text in gathered(json_pieces(content))], headers or {})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for number, part in paced(enumerate(self._parts, start=1)):
            await send({"type": "http.response.body", "body": part, "more_body": number < len(self._parts)})


def json_pieces(value: Any) -> Iterator[str]:
    """Yields a value's JSON in short pieces. An iterator stands for an array whose items are made only now."""
    if isinstance(value, list | tuple) and len(value) > _ITEMS_PER_PIECE:
        for start in range(0, len(value), _ITEMS_PER_PIECE):
            yield ("," if start else "[") + to_json(value[start : start + _ITEMS_PER_PIECE])[1:-1]
        yield "]"
    elif isinstance(value, np.ndarray):  # orjson is many times as fast, and writes only the digits that a float32 has
        yield orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode()
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, dict) and any(map(_may_be_large, value.values())):
        for index, (name, item) in enumerate(value.items()):
            yield ("," if index else "{") + to_json(name) + ":"
            yield from json_pieces(item)
        yield "}"
    else:
        yield to_json(value)


def _may_be_large(value: Any) -> bool:
    if value is None or isinstance(value, float | int | str):
        return False
    return not isinstance(value, list | tuple) or len(value) > _ITEMS_PER_PIECE


async def gathered(pieces: Iterable[str]) -> AsyncIterator[str]:
    """Joins short pieces of text into writes of a useful size."""
    held, length = [], 0
    async for piece in paced(pieces):
        held.append(piece)
        if (length := length + len(piece)) >= _CHARACTERS_PER_WRITE:
            yield "".join(held)
            held, length = [], 0
    if length:
        yield "".join(held)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work and raises `ClientDisconnect` if the client leaves first. The body must have been read."""

    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(leaving())
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        watching.cancel()
        if working.cancel():
            await asyncio.wait([working])  # the request counts as open until its work has really ended
