"""Asks memory for weights before a tile needs them.

An Intel core reads 1.2 times as fast from eight pages at once as from one. So the lines of a window of eight pages are
asked for page by page in turn, while the tiles read the window before it in order. AMD's Zen is the other way round:
it reads 1.3 times as fast in order, a short way ahead.
"""

from llms.backends.native.kernels.compiler import kernel
from llms.backends.native.kernels.machine import prefetch
from llms.backends.native.kernels.processor import CACHE_LINE, IS_ZEN

_PAGE, _PAGES = 4096, 1 if IS_ZEN else 8
_WINDOW = _PAGE * _PAGES
_DISTANCE = _PAGE // 2 if IS_ZEN else _WINDOW

# A turn asks for one line of each page.
_TURN_BYTES = _PAGES * CACHE_LINE

# Where a tile starts asking, how many bytes it asks for with each of its steps, and where its unit's weights end.
Lookahead = tuple[int, int, int]


@kernel
def lookahead(panel: int, panel_bytes: int, steps: int, tile: int, tiles: int, end: int) -> Lookahead:
    """Several tiles on one panel share the asking for the next, so that memory works all the while they do."""
    distance = _DISTANCE if tiles == 1 else _DISTANCE + panel_bytes
    return panel + distance + tile * panel_bytes // tiles, panel_bytes // (tiles * steps) + 1, end


@kernel
def prefetch_step(ahead: Lookahead, step: int) -> None:
    """Windows are counted back from the end, past which lies another thread's unit."""
    start, pace, end = ahead
    position = start - end + step * pace
    turn = position & -_TURN_BYTES
    while turn + _TURN_BYTES <= min(0, position + pace):
        line = end + (turn & -_WINDOW) + (turn & (_WINDOW - 1)) // _PAGES
        for page in range(_PAGES):
            prefetch(line + page * _PAGE)
        turn += _TURN_BYTES
