"""What the models of one server have in common."""

import collections
from typing import Any

from llms.backends.base import Backend
from llms.engine.turns import Turns


class SharedDevices:
    """One pool of threads, and for each device one order of steps."""

    def __init__(self) -> None:
        self._pools: dict[int, Any] = {}
        self._turns = collections.defaultdict[str, Turns](Turns)

    def join(self, backend: Backend) -> Turns:
        backend.share_threads(self._pools)
        return self._turns[backend.device]
