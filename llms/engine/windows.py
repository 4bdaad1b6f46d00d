"""The KV cache of a model's sliding layers, which only some pages have. It holds no tensors.

A token reads those layers no further back than their window. So they have a smaller pool, of *window pages*. A page has
one while it is in a running sequence's window, and keeps it for longest where a prompt is likely to resume.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable

from llms.backends.base import Backend
from llms.engine.pages import Page, PageCache
from llms.engine.sequence import Sequence

# A later prompt may also part this many tokens before where one is expected to.
_LEEWAY = 128


class WindowedCache(PageCache):
    def __init__(self, backend: Backend, running: Callable[[], Iterable[Sequence]]) -> None:
        super().__init__(backend.page_count, backend.page_size, backend.copy_page)
        self.window_count, self._backend, self._running = backend.window_page_count, backend, running
        self._free = list(reversed(range(self.window_count)))
        # Each page's window page, the next to be evicted first. Those that are only passed through go before any kept.
        self._passed: OrderedDict[Page, int] = OrderedDict()
        self._kept: OrderedDict[Page, int] = OrderedDict()

    def in_window(self, pages: list[Page], position: int) -> list[Page]:
        """Those whose window pages a sequence at `position` reads or will write."""
        return pages[self._first_read(position) :]

    def most_in_window(self, sequence: Sequence, length: int) -> int:
        """How many window pages it may need at once until it has that length. One more may be a copy."""
        reached = max(len(sequence.pages), self.needed_for(length)) - self._first_read(sequence.computed)
        return min(reached + 1, self._backend.window_pages_in_step)

    def last_whole_window(self, pages: list[Page], length: int) -> int:
        """The last position within these cached tokens that has its whole window. It changes nothing."""
        start = length
        for index in reversed(range(len(pages))):
            if index < self._first_read(start):
                break
            if pages[index] not in self._passed and pages[index] not in self._kept:
                start = index * self.size
        return start

    def resume(self, sequence: Sequence, pages: list[Page], length: int) -> tuple[list[Page], int]:
        """Cuts the sequence's cached tokens to those that it can go on from."""
        start = self.last_whole_window(pages, length)
        if length - max(start, sequence.computed) > _LEEWAY:
            sequence.parts_at = length
        if start > sequence.computed and not sequence.pages:
            self.keep(pages, start)
        return pages[: self.needed_for(start)], start

    def keep(self, pages: list[Page], position: int) -> None:
        """Notes that a prompt may resume at about `position`."""
        for page in pages[self._first_read(position - _LEEWAY) : self.needed_for(position)]:
            self._keep(page)

    def keep_written(self, sequence: Sequence, stop: int) -> None:
        """After `record`. By the time that the sequence reaches such a place, what it passed through may be gone."""
        for index in range(sequence.computed // self.size, stop // self.size):
            places = (sequence.prompt_length, sequence.parts_at)
            if any(self._first_read(place - _LEEWAY) <= index < self.needed_for(place) for place in places):
                self._keep(sequence.pages[index])

    def reserve(self, pages: list[Page], start: int, stop: int) -> bool:
        needed = max(0, self.needed_for(stop) - len(pages)) + self.must_copy(pages, start)
        return self._make_room(needed) and super().reserve(pages, start, stop)

    def _first_read(self, position: int) -> int:
        return max(0, position - self._backend.window) // self.size

    def _keep(self, page: Page) -> None:
        if (number := self._detach(page)) is not None:
            self._kept[page] = number

    def _make_room(self, needed: int) -> bool:
        if (missing := needed - len(self._free)) > 0:
            in_use = {page for each in self._running() for page in self.in_window(each.pages, each.computed)}
            unused = (page for pages in (self._passed, self._kept) for page in pages if page not in in_use)
            for page in list(itertools.islice(unused, missing)):
                self._forget(page)
        return needed <= len(self._free)

    def _take(self) -> Page:
        self._forget(page := super()._take())
        self._attach(page, self._free.pop())
        return page

    def _discard(self, page: Page) -> None:
        super()._discard(page)
        self._forget(page)

    def _merge(self, page: Page, twin: Page) -> None:
        if twin not in self._passed and twin not in self._kept and (number := self._detach(page)) is not None:
            self._attach(twin, number)
        super()._merge(page, twin)

    def _attach(self, page: Page, number: int) -> None:
        self._passed[page] = number
        self._backend.give_window_page(page.number, number)

    def _detach(self, page: Page) -> int | None:
        return self._passed.pop(page) if page in self._passed else self._kept.pop(page, None)

    def _forget(self, page: Page) -> None:
        if (number := self._detach(page)) is not None:
            self._free.append(number)
