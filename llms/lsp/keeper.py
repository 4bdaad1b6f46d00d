"""The process that runs the editors' shared server, and ends it a while after the last of them has gone.

They meet in a folder of locks. The system frees a lock however its holder ends, so none can go stale.
"""

import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

_POLL_SECONDS, _STOP_SECONDS = 0.2, 30


class SharedFolder:
    """Each editor holds a shared lock on `editors`, and the keeper holds `keeper` alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.editors, self.keeper, self.port, self.log = (path / name for name in ("editors", "keeper", "port", "log"))
        self.pid = path / "pid"

    def join(self) -> IO[str]:
        """The server stays while this file is open."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lease = self.editors.open("a")
        fcntl.flock(lease, fcntl.LOCK_SH)
        return lease

    def is_held(self, lock: Path) -> bool:
        with lock.open("a") as file:
            return not _take(file)

    def start_keeper(self, port: int, linger: float, variables: Mapping[str, str]) -> bool:
        """False if there is one already."""
        with self.keeper.open("a") as lock:
            if not _take(lock):
                return False
            self.port.write_text(str(port))
            with self.log.open("w") as log:
                # -P keeps the user's folder off the import path. The keeper inherits the lock.
                keeper = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, self.path, str(port), str(linger)],
                    env={**os.environ, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
            self.pid.write_text(str(keeper.pid))
        return True


def _take(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _keep(folder: SharedFolder, command: Sequence[str], linger: float) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    server = subprocess.Popen(command)
    try:
        used_at = time.monotonic()
        while server.poll() is None:
            if folder.is_held(folder.editors):
                used_at = time.monotonic()
            elif time.monotonic() - used_at > linger:
                break
            time.sleep(_POLL_SECONDS)
    finally:
        server.terminate()
        try:
            server.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()


if __name__ == "__main__":
    path, port, linger = sys.argv[1:]
    serve = [sys.executable, "-P", "-m", "llms.cli", "serve", "--host", "127.0.0.1", "--port", port]
    _keep(SharedFolder(Path(path)), serve, float(linger))
