"""JSON and event streams, in the exact form that picky clients need."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Coroutine, Mapping
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

T = TypeVar("T")

# A client that reads nothing for this long loses its stream, and with it its place in the queue.
WRITE_SECONDS = 60

# llama.vim drops a reply that has a space after a colon. ASCII keeps U+2028 from looking like a line end.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class JSONResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


class EventStream(Response):
    """Server-sent events. Each item is a JSON value, or a string to send as it is."""

    media_type = "text/event-stream"

    def __init__(self, items: AsyncGenerator[Any, None], headers: Mapping[str, str] | None = None) -> None:
        self.status_code, self._items = 200, items
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no", **(headers or {})})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        with contextlib.suppress(ClientDisconnect, TimeoutError):
            await while_connected(receive, self._send_items(send))

    async def _send_items(self, send: Send) -> None:
        async with contextlib.aclosing(self._items):
            async for item in self._items:
                # twinny loses an event that holds "data:" a second time.
                line = item if isinstance(item, str) else to_json(item).replace("data:", "data\\u003a")
                async with asyncio.timeout(WRITE_SECONDS):
                    await send({"type": "http.response.body", "body": f"data: {line}\n\n".encode(), "more_body": True})
        async with asyncio.timeout(WRITE_SECONDS):
            await send({"type": "http.response.body"})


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
        working.cancel()
        watching.cancel()
