"""Asks memory for weights before a tile needs them.

An Intel core reads 1.2 times as fast from eight pages at once as from one. So the lines of a window of eight pages are
asked for page by page in turn, while the tiles read the window before it in order. AMD's Zen is the other way round:
it reads 1.3 times as fast in order, a short way ahead.
"""

from typing import Any

from llms.backends.native.kernels.compiler import kernel
from llms.backends.native.kernels.machine import prefetch
from llms.backends.native.kernels.processor import CACHE_LINE, IS_ZEN

_PAGE, _PAGES = 4096, 8
_WINDOW = _PAGE * _PAGES
# A turn asks for one line of each page.
_TURN_BYTES = _PAGES * CACHE_LINE
_ZEN_DISTANCE = 4096


def prefetcher(most_bytes: int) -> Any:
    """A kernel `f(start, stop, end)` that asks for the bytes some way past those from `start` to `stop`."""

    @kernel
    def in_order(start: int, stop: int, end: int) -> None:
        # Asking for a line twice costs less than counting the lines.
        for offset in range(0, most_bytes, CACHE_LINE):
            prefetch(start + _ZEN_DISTANCE + offset)

    return in_order if IS_ZEN else _page_by_page


@kernel
def _page_by_page(start: int, stop: int, end: int) -> None:
    """Windows are counted back from `end`, past which lies another thread's unit."""
    turn = (start + _WINDOW - end) & -_TURN_BYTES
    while turn + _TURN_BYTES <= min(0, stop + _WINDOW - end):
        line = end + (turn & -_WINDOW) + (turn & (_WINDOW - 1)) // _PAGES
        for page in range(_PAGES):
            prefetch(line + page * _PAGE)
        turn += _TURN_BYTES
