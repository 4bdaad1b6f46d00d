"""Runs a request's blocking work, such as tokenising, off the event loop."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Threads:
    def __init__(self, most_requests: int) -> None:
        # One for each open request, made when needed, so that none waits for another's.
        self._pool = concurrent.futures.ThreadPoolExecutor(most_requests, "tabstop-request")

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """A thread cannot be interrupted. So a cancelled request waits for it, and counts as open until then."""
        running = asyncio.get_running_loop().run_in_executor(self._pool, work, *arguments)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.gather(running, return_exceptions=True)
            raise
