"""How many requests may be open at once."""

import collections
import contextlib
from collections.abc import Iterator

from configs.errors import UnavailableError
from configs.settings import Settings
from llms.serving.keys import Key


class KeyBusyError(UnavailableError):
    """The server has room, but this key has used up its own."""

    code = "rate_limit_exceeded"


class Places:
    """Only the event loop uses it."""

    def __init__(self, settings: Settings) -> None:
        self._in_all, self._per_key = settings.max_queue, settings.max_requests_per_key
        self._taken = collections.Counter[Key | None]()

    @property
    def taken(self) -> int:
        return self._taken.total()

    @contextlib.contextmanager
    def hold(self, key: Key | None) -> Iterator[None]:
        if key and self._taken[key] >= self._per_key:
            raise KeyBusyError(f"This key has max_requests_per_key ({self._per_key}) requests open.")
        if self.taken >= self._in_all:
            raise UnavailableError(f"The server has max_queue ({self._in_all}) requests open; try again soon.")
        self._taken[key] += 1
        try:
            yield
        finally:
            self._taken -= collections.Counter([key])
