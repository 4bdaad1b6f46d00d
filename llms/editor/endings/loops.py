"""Ends a reply that says the same thing over and over. Lines that are alike but differ, as in a table, stay."""

from llms.editor.endings.lines import LineCutter

_LONGEST_PERIOD = 8
# A loop within a line is this many characters, that repeat at least four times over.
_LOOP_IN_A_LINE = 320


def _copies_kept(period: int) -> int:
    return 3 if period == 1 else 2


def _copies_that_prove_a_loop(lines: tuple[str, ...]) -> int:
    """Until then the further copies are held back, since real code repeats itself too. Rows of zeros do so most."""
    if not any(map(str.isalpha, "".join(lines).replace("0x", ""))):
        return 32
    return 8 if len(lines) == 1 else 5


class Loops(LineCutter):
    def __init__(self, line_so_far: str) -> None:
        super().__init__()
        self._line_so_far = line_so_far
        self._lines: tuple[str, ...] = ()
        self._ends: tuple[int, ...] = ()
        self._repeated = (0,) * (_LONGEST_PERIOD + 1)
        """For each period, how many of the last lines are the same as the line that far above."""

    def feed(self, text: str) -> str:
        released = super().feed(text)
        if not self.ended and _is_periodic(self.reply[self.line_start :][-_LOOP_IN_A_LINE:]):
            return released + self.end_at(0)
        return released

    def judge(self, line: str, is_last: bool) -> int | None:
        if not line.strip():
            return None
        text = (line if self.line_start else self._line_so_far + line).rstrip()
        self._lines, self._ends = (*self._lines, text), (*self._ends, self.line_start + len(line))
        self._repeated = tuple(
            count + 1 if 0 < period < len(self._lines) and self._lines[-1 - period] == text else 0
            for period, count in enumerate(self._repeated)
        )
        for period, count in enumerate(self._repeated):
            if count and 1 + count // period >= _copies_that_prove_a_loop(self._lines[-period:]):
                return self._end_of_kept_copies(period) if self._is_shortest(period) else None
        return None

    def safe_length(self, begun: str) -> int:
        periods = range(1, _LONGEST_PERIOD + 1)
        looping = (each for each in periods if self._repeated[each] >= each * (_copies_kept(each) - 1))
        return min(map(self._end_of_kept_copies, looping), default=len(self.reply))

    def _is_shortest(self, period: int) -> bool:
        return all(self._repeated[shorter] < self._repeated[period] for shorter in range(1, period))

    def _end_of_kept_copies(self, period: int) -> int:
        first = len(self._lines) - self._repeated[period] - period
        return self._ends[first + period * _copies_kept(period) - 1]


def _is_periodic(text: str) -> bool:
    period = text.find(text[: _LOOP_IN_A_LINE // 2], 1)
    return len(text) == _LOOP_IN_A_LINE and 0 < period <= len(text) // 4 and text[period:] == text[:-period]
