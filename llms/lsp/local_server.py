"""Finds the server on this machine, and starts one if none answers."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

import httpx
from rich.filesize import decimal

from configs.errors import UnavailableError
from llms.lsp import handshake, state_folder
from llms.lsp.keeper import SharedFolder
from llms.lsp.notices import Notices

POLL_SECONDS = 0.5
_ABANDONED_AFTER_SECONDS = 60


class LocalServer:
    def __init__(self, port: int, linger: float, variables: Mapping[str, str]) -> None:
        """`variables` are the settings of a server that this one starts."""
        self._port, self._linger, self._variables = port, linger, variables
        self._folder = SharedFolder(state_folder() / f"server-{port}")
        self._lease: IO[str] | None = None

    async def find(self, http: httpx.AsyncClient, notices: Notices) -> str:
        """Its address, once it is ready."""
        try:
            self._lease = self._lease or self._folder.join()
            if await ask_state(http, address := self.address()) == "ok":
                return address
            async with notices.progress("Starting a server") as report:
                return await self._start(http, report)
        except OSError as error:
            raise UnavailableError(f"No server can be started: {error}.") from None

    async def _start(self, http: httpx.AsyncClient, report: Callable[[str], None]) -> str:
        began, has_started = time.monotonic(), False
        while (state := await ask_state(http, address := self.address())) != "ok":
            if state or self.is_kept:
                step = "Loading the model" if state else _step_before_listening()
                report(f"{time.monotonic() - began:.0f} s. {step}.")
            elif has_started:
                raise UnavailableError(f"The server did not start. {self.cause_of_death()}")
            else:
                has_started = self._folder.start_keeper(_free_port(self._port), self._linger, self._variables)
            await asyncio.sleep(POLL_SECONDS)
        return address

    @property
    def is_kept(self) -> bool:
        """Whether a server that an editor started is running, or on its way."""
        return self._folder.keeper.exists() and self._folder.is_held(self._folder.keeper)

    @property
    def keeper_pid(self) -> str | None:
        """The process whose end stops a server that an editor started. None for any other server."""
        return self._folder.pid.read_text() if self.is_kept and self._folder.pid.exists() else None

    @property
    def log(self) -> Path:
        return self._folder.log

    def address(self) -> str:
        recorded = self.is_kept and self._folder.port.exists() and self._folder.port.read_text()
        return f"http://127.0.0.1:{recorded or self._port}"

    def cause_of_death(self) -> str:
        """A server that has ended cannot be asked, so this quotes the error that it printed."""
        lines = self._folder.log.read_text(errors="replace").splitlines()
        errors = [line.removeprefix("Error: ") for line in map(str.strip, lines) if line.startswith("Error: ")]
        return " ".join([*errors[:1], f"Its log is {self._folder.log}."])


async def ask_state(http: httpx.AsyncClient, address: str) -> str | None:
    """`ok` or `loading`, or None if no tabstop answers."""
    try:
        response = await http.get(f"{address}/health", extensions=handshake.async_extensions(address))
        return str(response.json()["status"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError):
        return None


def _step_before_listening() -> str:
    """A server opens its port only once it has its model, so until then the download's growing files tell."""
    from huggingface_hub import constants

    fetched = 0
    for path in Path(constants.HF_HUB_CACHE).glob("models--*/blobs/*.incomplete"):
        with contextlib.suppress(OSError):  # it is renamed when it is whole
            if time.time() - (file := path.stat()).st_mtime < _ABANDONED_AFTER_SECONDS:
                fetched += file.st_size
    return f"Fetching the model, {decimal(fetched)} so far" if fetched else "Preparing the model"


def _free_port(preferred: int) -> int:
    try:
        probe = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])
