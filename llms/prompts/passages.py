"""Chooses the passages of an editor's prompt, so that no keystroke pays for a change of them.

Passages stand before the prefix, so new ones void the KV cache. While someone types on in one place, the prompt keeps
those that it had. Better ones are prefilled as idle work, and take over once that is done.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable

import attrs

from configs.request import Editor, Passage, Request
from llms.editor.fitting import Fitter
from llms.engine.stream import Stream

Passages = tuple[Passage, ...]

_REMEMBERED_PLACES = 64
_TELLING_LINES, _TELLING_CHARACTERS = 24, 4000


@attrs.define(eq=False)
class _Place:
    """Where someone types."""

    file: Hashable
    lines: frozenset[str] | None = None
    """Those above the cursor's. None for a file that was only opened, since the cursor may be anywhere."""
    offered: Passages | None = None
    cached: Passages = ()
    warm_up: Stream | None = None

    def is_near(self, lines: frozenset[str]) -> bool:
        return self.lines is None or 2 * len(self.lines & lines) >= max(len(self.lines), len(lines))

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
        if not editor.passages:
            return ()
        best = functools.partial(self._fitter.passages_that_fit, request, editor, budget, with_suffix)
        if not self._has_cache:
            return best()
        lines = _lines_above(str(request.prompt))
        with self._lock:
            place = self._place((request.options.cache_salt, editor.path, budget), lines)
            if place.offered is None:
                place.cached = best()
            elif (place.offered, place.lines) != (editor.passages, lines):
                self._aim_for(place, best(), warm_up)
            is_only_opened = request.options.max_tokens == 0 and editor.path and place.offered is None
            place.offered, place.lines = editor.passages, None if is_only_opened else lines
            return place.cached

    def _place(self, file: Hashable, lines: frozenset[str]) -> _Place:
        place = next((each for each in self._places if each.file == file and each.is_near(lines)), None)
        if place:
            self._places.remove(place)
        elif len(self._places) == _REMEMBERED_PLACES:
            self._places.pop().stop_warming()
        self._places.appendleft(place := place or _Place(file))
        return place

    def _aim_for(self, place: _Place, better: Passages, warm_up: Callable[[Passages], Stream]) -> None:
        place.stop_warming()
        if set(better) == set(place.cached):
            return
        place.warm_up = stream = warm_up(better)

        def take_over(_: object) -> None:  # on the engine's thread, which may not wait for the lock
            if place.warm_up is stream:
                place.cached = better

        stream.start(take_over)


def _lines_above(prefix: str) -> frozenset[str]:
    above = prefix[: prefix.rfind("\n") + 1][-_TELLING_CHARACTERS:]
    return frozenset([line for line in above.split("\n") if line.strip()][-_TELLING_LINES:])
