"""Lets the engines of several models take turns on one device, so that their threads never compete."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator

from configs.request import Priority

# While other work waits, keystrokes get this much time for each part that it gets.
_KEYSTROKE_WEIGHT = 3
# They may run ahead of that share by this long.
_BURST_SECONDS = 2.0


class Turns:
    """A claim outlasts the step. Otherwise a chat's step would slip in between any two steps of a keystroke."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.typed_at = -math.inf
        """When any of the models last had a keystroke."""
        self._clock, self._changed = clock, threading.Condition()
        self._claims: dict[Hashable, Priority] = {}
        self._seconds_used: dict[Hashable, float] = {}
        self._keystroke_debt = 0.0
        self._is_taken = False

    def claim(self, engine: Hashable, priority: Priority | None) -> None:
        """`priority` is that of the engine's most urgent work, or None if it has none."""
        with self._changed:
            if priority is None:
                self._claims.pop(engine, None)
                self._seconds_used.pop(engine, None)
            elif priority is not self._claims.get(engine):
                # It starts level with its rivals, and is owed nothing for the time before.
                self._seconds_used[engine] = min(map(self._seconds_used.__getitem__, self._with(priority)), default=0)
                self._claims[engine] = priority
            self._changed.notify_all()

    @contextlib.contextmanager
    def take(self, engine: Hashable) -> Iterator[None]:
        """Waits for the turn of an engine that has a claim."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_taken and self.next_engine() == engine)
            self._is_taken, priority = True, self._claims[engine]
        began = self._clock()
        try:
            yield
        finally:
            with self._changed:
                self._is_taken = False
                self._charge(engine, priority, self._clock() - began)
                self._changed.notify_all()

    def next_engine(self) -> Hashable:
        typing, others, idle = map(self._with, Priority)
        in_front = typing if not others or self._keystroke_debt < _BURST_SECONDS else others
        return min(in_front or others or idle, key=self._seconds_used.__getitem__)

    def _with(self, priority: Priority) -> list[Hashable]:
        return [engine for engine, claim in self._claims.items() if claim is priority]

    def _charge(self, engine: Hashable, priority: Priority, seconds: float) -> None:
        self._seconds_used[engine] += seconds
        if priority is Priority.NORMAL:
            self._keystroke_debt = max(0.0, self._keystroke_debt - _KEYSTROKE_WEIGHT * seconds)
        elif priority is Priority.KEYSTROKE:
            self._keystroke_debt = self._keystroke_debt + seconds if self._with(Priority.NORMAL) else 0.0
