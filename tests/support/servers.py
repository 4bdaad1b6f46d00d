"""Real server processes on this machine, and a light client for them."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from tests.support import PROJECT


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Server:
    """Runs `command --port N` until the `with` block ends. Entering waits until `probe` answers."""

    def __init__(
        self,
        command: Sequence[object],
        env: Mapping[str, str] | None = None,
        cwd: Path = PROJECT,
        probe: str = "/health",
        port: int | None = None,
    ) -> None:
        self._probe = probe
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._began = time.perf_counter()
        self.process = subprocess.Popen(
            [*map(str, command), "--port", str(self.port)],
            env={**os.environ, "BENTOML_DO_NOT_TRACK": "true", **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self) -> Self:
        while not self._is_ready():
            if self.process.poll() is not None or time.perf_counter() - self._began > 600:
                self.kill()
                raise RuntimeError(f"The server did not start:\n{self.log}")
            time.sleep(0.05)
        self.startup_seconds = time.perf_counter() - self._began
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.kill()

    def kill(self) -> None:
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def processes(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def _is_ready(self) -> bool:
        with contextlib.suppress(OSError):
            return self.status(self._probe) == 200
        return False

    def status(self, path: str, body: bytes | None = None) -> int:
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, body)
            return connection.getresponse().status

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)

    @contextlib.contextmanager
    def response(self, path: str, body: Mapping[str, Any]) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(self.connect()) as connection:
            connection.request("POST", path, json.dumps(body).encode(), {"content-type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"{path} answered {response.status}: {response.read().decode()}")
            yield response

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        with self.response(path, body) as response:
            return json.load(response)

    def stream(self, path: str, body: Mapping[str, Any]) -> Generator[Any, None, None]:
        with self.response(path, {**body, "stream": True}) as response:
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def tabstop(model: object, *flags: object, env: Mapping[str, str] | None = None) -> Server:
    return Server([sys.executable, "-m", "llms.cli", "serve", model, *flags], env)


def memory_status(process: psutil.Process, field: str) -> int:
    """A figure from Linux's /proc/PID/status, such as `RssAnon` or `VmHWM`, in bytes."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:")), 0)
