import time
from collections.abc import Callable
from typing import Any

import psutil


def wait_until(
    condition: Callable[[], Any], explain: Callable[[], object] = lambda: "it never happened", seconds: float = 120
) -> Any:
    """The limit only keeps a failure from hanging."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, explain()
        time.sleep(min(0.02, 0.002 + waited / 5))  # most waits are short
    return result


def is_gone(process: psutil.Process) -> bool:
    try:
        # The main thread is a zombie while the others, which share its sockets, are still ending.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True
