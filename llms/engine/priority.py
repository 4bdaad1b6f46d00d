"""Which work goes first: among one model's sequences, and among the models that share a device."""

import collections
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

from configs.request import Priority
from llms.backends.base import Backend

# While normal work waits, keystrokes get this many parts of the device for each one that it gets.
KEYSTROKE_WEIGHT = 3
# Among models, they may run ahead of that share by this long.
_BURST_SECONDS = 2.0


class PriorityPolicy:
    """Keystrokes go first, but leave normal work its share. Idle work runs only when there is no other."""

    def __init__(self, burst: float) -> None:
        """Keystrokes may run ahead of their share by `burst`, in whatever unit `charge` is given."""
        self._burst, self._lead = burst, 0.0

    def choose(self, ready: Collection[Priority]) -> Priority:
        return Priority.NORMAL if self._lead >= self._burst and Priority.NORMAL in ready else min(ready)

    def charge(self, chosen: Priority, cost: float, ready: Collection[Priority]) -> None:
        if chosen is Priority.NORMAL:
            self._lead = max(0.0, self._lead - KEYSTROKE_WEIGHT * cost)
        elif chosen is Priority.KEYSTROKE:
            self._lead = self._lead + cost if Priority.NORMAL in ready else 0.0


class DeviceLock:
    """Lets one engine at a time run a step on a device, by priority and then by the time that each has had.

    An engine's claim outlasts its step. Otherwise a chat's step would slip in between any two steps of a keystroke.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.typed_at = -math.inf
        """When any of the models last had a keystroke."""
        self._clock, self._changed = clock, threading.Condition()
        self._policy = PriorityPolicy(_BURST_SECONDS)
        self._claims: dict[Hashable, Priority] = {}
        self._seconds_used: dict[Hashable, float] = {}
        self._holder: tuple[Hashable, Priority, float] | None = None
        """The engine that has the device, with which priority, and since when."""

    def claim(self, engine: Hashable, priority: Priority | None) -> None:
        """`priority` is that of the engine's most urgent work, or None if it has none."""
        with self._changed:
            if priority is None:
                self._claims.pop(engine, None)
                self._seconds_used.pop(engine, None)
            elif priority is not self._claims.get(engine):
                # It starts level with its rivals, and gets no credit for the time before.
                self._seconds_used[engine] = min(map(self._seconds_used.__getitem__, self._with(priority)), default=0)
                self._claims[engine] = priority
            self._changed.notify_all()

    @contextlib.contextmanager
    def hold(self, engine: Hashable) -> Iterator[None]:
        """Waits until an engine that has a claim is next."""
        self._acquire(engine)
        try:
            yield
        finally:
            self._release()

    def give_way(self) -> None:
        """Called by the holder in the middle of a long step, it lets whoever is next run first."""
        self._acquire(self._release())

    def _acquire(self, engine: Hashable) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._holder and self.next_engine() == engine)
            self._holder = engine, self._claims[engine], self._clock()

    def _release(self) -> Hashable:
        with self._changed:
            assert self._holder
            (engine, priority, began), self._holder = self._holder, None
            seconds = self._clock() - began
            self._seconds_used[engine] += seconds
            self._policy.charge(priority, seconds, self._claims.values())
            self._changed.notify_all()
        return engine

    def next_engine(self) -> Hashable:
        return min(self._with(self._policy.choose(self._claims.values())), key=self._seconds_used.__getitem__)

    def _with(self, priority: Priority) -> list[Hashable]:
        return [engine for engine, claim in self._claims.items() if claim is priority]


class SharedDevices:
    """What the models of one server have in common: one pool of threads, a lock for each device, and weights."""

    def __init__(self) -> None:
        self.weights = weakref.WeakValueDictionary[Hashable, Any]()
        """A model that is served and also writes another's drafts has two backends, which read the same."""
        self._pools: dict[int, Any] = {}
        self._locks = collections.defaultdict[str, DeviceLock](DeviceLock)

    def join(self, backend: Backend) -> DeviceLock:
        backend.share_threads(self._pools)
        lock = self._locks[backend.device]
        backend.give_way = lock.give_way
        return lock
