"""Chooses the passages of an editor's prompt, so that no keystroke pays for a change of them.

Passages stand before the prefix, so new ones void the KV cache. While someone types on in one place, the prompt keeps
those that it had. Better ones are prefilled as idle work, and take over once that is done.
"""

import collections
import functools
import threading
from collections.abc import Callable, Collection, Hashable

import attrs

from configs.request import Editor, Passage, Request
from llms.editor.fitting import Fitter
from llms.engine.stream import Stream

Passages = tuple[Passage, ...]

_REMEMBERED_PLACES = 64
_TELLING_LINES, _TELLING_CHARACTERS = 24, 4000
_FEW_LINES = 4
_MOST_CHARACTERS = 200_000


@attrs.define(eq=False)
class _Place:
    """Where someone types."""

    file: Hashable
    lines: frozenset[str] | None
    """Those above the cursor's. None for a file that was only opened, since the cursor may be anywhere."""
    offered: Passages
    cached: Passages
    own: set[Passage]
    """Those that were copies of the file's own text when they were chosen."""
    warm_up: Stream | None = None

    def is_near(self, lines: frozenset[str]) -> bool:
        return self.lines is None or 2 * len(self.lines & lines) >= max(len(self.lines), len(lines))

    def is_stale(self, request: Request) -> bool:
        """Whether a cached passage of the file itself has been edited since, or the cursor has entered it."""
        own = self.own.intersection(self.cached)
        return _copies(own, request) != own

    def stop_warming(self) -> None:
        if self.warm_up:
            self.warm_up.cancel()
        self.warm_up = None


class SteadyPassages:
    """Any thread may call it."""

    def __init__(self, fitter: Fitter, has_cache: bool) -> None:
        self._fitter, self._has_cache = fitter, has_cache
        self._places = collections.deque[_Place]()
        self._lock = threading.Lock()

    def choose(
        self, request: Request, editor: Editor, budget: int, with_suffix: bool, warm_up: Callable[[Passages], Stream]
    ) -> Passages:
        """Those of the editor's to show now. `warm_up` makes the idle work that prefills this prompt with others."""
        is_warm_up = request.options.max_tokens == 0
        if is_warm_up:  # the cursor may turn out to be in any passage of the file itself
            editor = attrs.evolve(editor, passages=tuple(each for each in editor.passages if each.path != editor.path))
        best = functools.partial(self._fitter.passages_that_fit, request, editor, budget, with_suffix)
        if not (self._has_cache and request.options.use_repository):
            return best()
        file, lines = (request.options.cache_salt, editor.path, budget), _lines_above(str(request.prompt))
        with self._lock:
            place = self._take_place(file, lines)
            has_moved = place is not None and (place.offered, place.lines) != (editor.passages, lines)
            if place and has_moved:
                place.stop_warming()
            if not place or (has_moved and place.is_stale(request)):
                where = None if is_warm_up and editor.path else lines
                place = _Place(file, where, editor.passages, chosen := best(), _copies(chosen, request))
            elif has_moved:
                place.offered, place.lines = editor.passages, lines
                if set(better := best()) != set(place.cached):
                    place.own = place.own.intersection(place.cached) | _copies(better, request)
                    _take_over_once_prefilled(place, better, warm_up(better))
            if place.cached or len(lines) >= _FEW_LINES:  # else the cache holds next to nothing
                self._places.appendleft(place)
            return place.cached

    def _take_place(self, file: Hashable, lines: frozenset[str]) -> _Place | None:
        """Leaves room for one to be put back."""
        place = next((each for each in self._places if each.file == file and each.is_near(lines)), None)
        if place:
            self._places.remove(place)
        elif len(self._places) == _REMEMBERED_PLACES:
            self._places.pop().stop_warming()
        return place


def _take_over_once_prefilled(place: _Place, better: Passages, prefill: Stream) -> None:
    def take_over(_: object) -> None:  # on the engine's thread, which may not wait for the lock
        if place.warm_up is prefill:
            place.cached = better

    place.warm_up = prefill
    prefill.start(take_over)


def _copies(passages: Collection[Passage], request: Request) -> set[Passage]:
    """Those whose every line stands in the request's text, away from the cursor's line."""
    if not passages:
        return set()
    above = str(request.prompt)[-_MOST_CHARACTERS:].split("\n")[:-1]
    sent = {line.rstrip() for line in (*above, *(request.suffix or "")[:_MOST_CHARACTERS].split("\n")[1:], "")}
    return {each for each in passages if sent.issuperset(map(str.rstrip, each.text.split("\n")))}


def _lines_above(prefix: str) -> frozenset[str]:
    above = prefix[max(0, (end := prefix.rfind("\n") + 1) - _TELLING_CHARACTERS) : end]
    return frozenset([line for line in above.split("\n") if line.strip()][-_TELLING_LINES:])
