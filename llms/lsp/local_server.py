"""Finds the server on this machine, and starts one if none answers."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

import httpx

from configs.errors import UnavailableError
from llms.lsp.keeper import SharedFolder
from llms.lsp.notices import Notices

_POLL_SECONDS = 0.5
# A server opens its port some seconds before it answers there.
_SILENT_SECONDS = 20


class LocalServer:
    def __init__(self, port: int, linger: float, variables: Mapping[str, str]) -> None:
        """`variables` are the settings of a server that this one starts."""
        self._port, self._linger, self._variables = port, linger, variables
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        self._folder = SharedFolder(state / "tabstop" / f"server-{port}")
        self._lease: IO[str] | None = None

    async def find(self, notices: Notices) -> str:
        """Its address, once it is ready."""
        try:
            self._lease = self._lease or self._folder.join()
            async with httpx.AsyncClient(timeout=_SILENT_SECONDS, trust_env=False) as http:
                if await _is_ready(http, address := self._address()):
                    return address
                async with notices.progress("Starting a server") as report:
                    address = await self._start(http, report)
        except OSError as error:
            raise UnavailableError(f"No server can be started: {error}.") from None
        models = (line.split()[1] for line in self._log_lines() if line.startswith("model ") and self._is_kept)
        notices.inform(f"The server is ready, with {next(models, 'its model')}.")
        return address

    async def _start(self, http: httpx.AsyncClient, report: Callable[[str], None]) -> str:
        began, has_started = time.monotonic(), False
        while not await _is_ready(http, address := self._address()):
            if self._is_kept:
                report(f"{time.monotonic() - began:.0f} s. {self._last_line()}")
            elif not await _is_tabstop(http, address):  # the user's own may be loading
                if has_started:
                    raise UnavailableError(f"The server did not start. {self._cause()}")
                has_started = self._folder.start_keeper(_free_port(self._port), self._linger, self._variables)
            await asyncio.sleep(_POLL_SECONDS)
        return address

    @property
    def _is_kept(self) -> bool:
        return self._folder.is_held(self._folder.keeper)

    def _address(self) -> str:
        recorded = self._is_kept and self._folder.port.exists() and self._folder.port.read_text()
        return f"http://127.0.0.1:{recorded or self._port}"

    def _log_lines(self) -> list[str]:
        text = self._folder.log.read_text(errors="replace") if self._folder.log.exists() else ""
        return [line.strip() for line in text.splitlines() if line.strip()]

    def _last_line(self) -> str:
        return "".join(self._log_lines()[-1:])[:100]

    def _cause(self) -> str:
        errors = [line.removeprefix("Error: ") for line in self._log_lines() if line.startswith("Error: ")]
        return " ".join([*errors[:1], f"Its log is {self._folder.log}."])


async def _is_tabstop(http: httpx.AsyncClient, address: str) -> bool:
    """Many programs use port 3000, and no other may be sent code or a key."""
    try:
        return bool((await http.get(f"{address}/openapi.json")).json()["info"]["title"] == "tabstop")
    except (httpx.HTTPError, ValueError, LookupError, TypeError):
        return False


async def _is_ready(http: httpx.AsyncClient, address: str) -> bool:
    with contextlib.suppress(httpx.HTTPError):
        return (await http.get(f"{address}/health")).is_success and await _is_tabstop(http, address)
    return False


def _free_port(preferred: int) -> int:
    try:
        probe = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])
