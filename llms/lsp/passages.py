"""Keeps the passages steady while someone types on in one place, so that no keystroke pays for a change of them.

Passages stand before the prefix, so new ones void the server's KV cache. Better ones are prefilled in the typist's
pauses, and take over once that is done.
"""

import asyncio
import collections
from collections.abc import Callable, Collection, Coroutine
from typing import Any

import attrs

from configs.request import Passage
from llms.lsp.document import Document

Passages = tuple[Passage, ...]

_REMEMBERED_PLACES = 64
_TELLING_LINES, _TELLING_CHARACTERS = 24, 4000
_FEW_LINES = 4


@attrs.define(eq=False)
class Place:
    """Where someone types."""

    document: Document
    lines: frozenset[str] | None
    """Those above the cursor's. None for a file that was only opened, since the cursor may be anywhere."""
    cached: Passages
    """What to send. After a reply, only those that the server had room for."""
    best: Passages
    """What the search gives now."""
    cached_from: Passages
    """The result of the search that `cached` came from."""
    was_shown: bool = False
    """The server has had `cached`, and must now show it as it is."""

    def is_near(self, lines: frozenset[str]) -> bool:
        return self.lines is None or 2 * len(self.lines & lines) >= max(len(self.lines), len(lines))


class SteadyPassages:
    """Only the event loop uses it."""

    def __init__(self) -> None:
        self._places = collections.deque[Place](maxlen=_REMEMBERED_PLACES)
        self._warm_up: tuple[Place, Passages, asyncio.Task[None]] | None = None

    def on_opening(self, document: Document, name: str, found: Passages) -> Place:
        others = tuple(each for each in found if each.path != name)  # the cursor may be in any of the file's own
        self._places.appendleft(place := Place(document, None, others, others, others))
        return place

    def at_cursor(self, document: Document, name: str, prefix: str, suffix: str, found: Passages) -> Place:
        lines = _lines_above(prefix)
        place = next((each for each in self._places if each.document is document and each.is_near(lines)), None)
        if place:
            self._places.remove(place)
        if not place or _has_stale_copy([each for each in place.cached if each.path == name], prefix, suffix):
            place = Place(document, lines, found, found, found)
        place.lines, place.best = lines, found
        if self._warm_up and self._warm_up[:2] != (place, found):
            self._stop_warming()
        if place.cached or len(lines) >= _FEW_LINES:  # else the cache holds next to nothing
            self._places.appendleft(place)
        return place

    def improve(self, place: Place, prefill: Callable[[Passages], Coroutine[Any, Any, Passages | None]]) -> None:
        """Runs `prefill` in the background if there are better passages. It gives those that were shown, or None."""

        async def take_over(better: Passages) -> None:
            if (shown := await prefill(better)) is not None:
                place.cached, place.cached_from, place.was_shown = shown, better, True
            self._warm_up = None

        if place.best != place.cached_from and not self._warm_up:
            self._warm_up = place, place.best, asyncio.create_task(take_over(place.best))

    def forget(self, document: Document) -> None:
        for place in [each for each in self._places if each.document is document]:
            self._places.remove(place)
        if self._warm_up and self._warm_up[0].document is document:
            self._stop_warming()

    def forget_all(self) -> None:
        self._places.clear()
        self._stop_warming()

    def _stop_warming(self) -> None:
        """What has been prefilled stays cached."""
        if self._warm_up:
            self._warm_up[2].cancel()
        self._warm_up = None


def _has_stale_copy(own: Collection[Passage], prefix: str, suffix: str) -> bool:
    """Whether a passage of the file itself has been edited since, or the cursor has entered it."""
    if not own:
        return False
    lines = {line.rstrip() for line in (*prefix.split("\n")[:-1], *suffix.split("\n")[1:], "")}
    return not all(lines.issuperset(map(str.rstrip, each.text.split("\n"))) for each in own)


def _lines_above(prefix: str) -> frozenset[str]:
    above = prefix[max(0, (end := prefix.rfind("\n") + 1) - _TELLING_CHARACTERS) : end]
    return frozenset([line for line in above.split("\n") if line.strip()][-_TELLING_LINES:])
