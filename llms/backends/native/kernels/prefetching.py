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


@kernel
def prefetch_ahead(start: int, stop: int, end: int) -> None:
    """Asks for as many bytes as are being read from `start` to `stop`, but `_DISTANCE` further on.

    Windows are counted back from `end`, past which lies another thread's unit.
    """
    turn = (start + _DISTANCE - end) & -_TURN_BYTES
    while turn + _TURN_BYTES <= min(0, stop + _DISTANCE - end):
        line = end + (turn & -_WINDOW) + (turn & (_WINDOW - 1)) // _PAGES
        for page in range(_PAGES):
            prefetch(line + page * _PAGE)
        turn += _TURN_BYTES
