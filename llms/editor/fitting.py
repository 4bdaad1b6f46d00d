"""Trims an editor's context to a budget, and picks the anchor, the line at which the prefix gives way to the middle.

A cut that moved with each keystroke would void the cache each time. So of all the places that would do, the one
whose text has the lowest hash is chosen. It stays until it leaves the range, or a lower one enters.

Cuts and the anchor lag: they depend only on *settled* text, which ends some way above the cursor. So where
they will move next is known while the user is still typing, and that prompt can be prefilled. `ahead` is such a look
into the future, as the characters that will have been typed by then.
"""

import bisect
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator

import attrs

from configs.request import Editor, File, Passage
from llms.text.tokenizer import Tokenizer

ANCHOR_LINES = 8
# In characters before the cursor's line. A new anchor voids the suffix, and a new cut everything, so cuts lag more.
ANCHOR_LAG = 80
# For each lag of a cut, the tokens that are set aside for what has not settled. A smaller budget takes a shorter lag.
_CUT_LAGS = {288: 192, 144: 96}

# Text beyond this many characters a token of budget is never tokenised, so a huge file costs no more than a long one.
_CHARACTERS_PER_TOKEN = 8
_HASHED_CHARACTERS = 48
# What has not settled is charged in steps of this many tokens, so that typing seldom changes what is left for the rest.
_LINE_STEP = 64
_MARKER_TOKENS = 4
_MOST_DELETED_LINES, _NEARLY_EMPTY_LINE = 3, 4
# Code has at least about this many, so that much of it is sure to fit.
_FEW_CHARACTERS_PER_TOKEN = 2
_MOST_MISFITS = 3


@attrs.frozen
class Excerpt:
    """The part of a request's text that the model is shown."""

    prefix: str
    suffix: str
    editor: Editor | None
    truncated: bool


@attrs.frozen(slots=False)
class Fitter:
    tokenizer: Tokenizer

    def fit(self, prefix: str, suffix: str, editor: Editor, budget: int, ahead: int = 0) -> Excerpt:
        # The files come first in a prompt, so their share may not depend on the text at the cursor.
        path, repository = editor.path[-budget // 16 :], editor.repository[-budget // 16 :]
        files, spent = self._newest_files(editor.files, budget // 4)
        passages = self._passages_that_fit(editor, budget)
        spent += sum(map(self._cost, passages))
        budget = max(2, budget - spent - self._count(path + repository) - 2 * _MARKER_TOKENS)

        short_suffix, suffix_cost = self._start_of(suffix, budget // 4)
        for_suffix = suffix_cost if short_suffix == suffix else budget // 4
        short_prefix, prefix_cost = self._end_of_prefix(prefix, budget - for_suffix, ahead)
        if short_suffix != suffix and short_prefix == prefix and budget - prefix_cost > budget // 4:
            short_suffix, _ = self._start_of(suffix, budget - prefix_cost)
        truncated = (short_prefix, short_suffix, files) != (prefix, suffix, editor.files)
        shown = Editor(path=path, repository=repository, files=files, passages=passages)
        return Excerpt(short_prefix, short_suffix, shown, truncated)

    def _passages_that_fit(self, editor: Editor, budget: int) -> tuple[Passage, ...]:
        room = budget * 3 // 8 if editor.files else budget // 2
        kept, misfits = [], 0
        for passage in editor.passages:
            if (cost := self._cost(passage)) <= room:
                kept.append(passage)
                room -= cost
            elif (misfits := misfits + 1) == _MOST_MISFITS:
                break
        return tuple(kept)

    @functools.cached_property
    def _cost(self) -> Callable[[Passage], int]:
        return functools.lru_cache(1024)(lambda each: _MARKER_TOKENS + self._count(f"{each.path}\n{each.text}"))

    def _newest_files(self, files: tuple[File, ...], budget: int) -> tuple[tuple[File, ...], int]:
        kept: list[File] = []
        spent = 0
        for file in reversed(files):
            overhead = _MARKER_TOKENS + self._count(file.path[-200:])
            if budget - spent - overhead < 8:
                break
            text, cost = self._end_of(file.text, budget - spent - overhead)
            kept.append(File(file.path[-200:], text))
            spent += overhead + cost
            if text != file.text:
                break
        return tuple(reversed(kept)), spent

    def _end_of_prefix(self, prefix: str, budget: int, ahead: int) -> tuple[str, int]:
        # The smallest budgets have room to set aside only the cursor's line.
        choices = [(lag - ahead, usual, budget // 3) for lag, usual in _CUT_LAGS.items()] + [(0, 0, budget // 2)]
        for lag, usual, most in choices:
            end = _settled_end(prefix, lag)
            if len(recent := prefix[end:]) > budget * _CHARACTERS_PER_TOKEN:
                continue
            count = self._count(recent)
            if (set_aside := usual if count < usual else (count // _LINE_STEP + 1) * _LINE_STEP) <= most:
                settled, cost = self._end_of(prefix[:end], budget - set_aside)
                return settled + recent, cost + set_aside
        return self._end_of(prefix, budget)

    def _end_of(self, text: str, budget: int) -> tuple[str, int]:
        """The end of `text` that fits, and its tokens."""
        near = text[-budget * _CHARACTERS_PER_TOKEN :]
        starts = self.tokenizer.token_starts(near)
        if (len(starts) <= budget and len(near) == len(text)) or not starts:
            return near, len(starts)
        kept = starts[-budget:]
        cut = _steady_cut(near, kept[: len(kept) // 4 + 1], kept[-1])
        return near[cut:], len(starts) - bisect.bisect_left(starts, cut)

    def _start_of(self, text: str, budget: int) -> tuple[str, int]:
        near = text[: budget * _CHARACTERS_PER_TOKEN]
        starts = self.tokenizer.token_starts(near)
        if (len(starts) <= budget and len(near) == len(text)) or not starts:
            return near, len(starts)
        kept = starts[: budget + 1]
        cut = _steady_cut(near, kept[-(len(kept) // 4 + 1) :], 0)
        return near[:cut], bisect.bisect_left(starts, cut)

    def _count(self, text: str) -> int:
        return len(self.tokenizer.encode(text)) if text else 0


def without_repeats(passages: Iterable[Passage], prefix: str, suffix: str, budget: int) -> tuple[Passage, ...]:
    """Leaves out the passages whose text is so near the cursor that the prompt shows it anyway."""
    near = budget // 2 * _FEW_CHARACTERS_PER_TOKEN
    shown = prefix[: prefix.rfind("\n") + 1][-near:] + suffix.partition("\n")[2][: near // 4]
    return tuple(each for each in passages if each.text not in shown)


def _steady_cut(text: str, token_starts: list[int], towards: int) -> int:
    """A line's start within the range of these tokens, or else the nearest on the way `towards` what is kept.

    Only where there is none is a line cut, at a token.
    """
    first, last = token_starts[0], token_starts[-1]
    lines = [at + 1 for at in range(max(0, first - 1), last) if text[at] == "\n"]
    nearest = (
        text.find("\n", last, (last + towards) // 2)
        if towards > last
        else text.rfind("\n", (first + towards) // 2, first)
    )
    places = lines or ([nearest + 1] if nearest >= 0 else token_starts)
    return _lowest((place, text[place : place + _HASHED_CHARACTERS]) for place in places)


def _settled_end(prefix: str, lag: int) -> int:
    """The last start of a line that lies at least `lag` characters before the cursor's."""
    return prefix.rfind("\n", 0, max(0, prefix.rfind("\n") + 1 - max(0, lag))) + 1


def turning_points(prefix: str) -> list[int]:
    """Each `ahead` at which one more line settles, so that the anchor or a cut may move."""
    lags, cursor_line = (ANCHOR_LAG, *_CUT_LAGS), prefix.rfind("\n") + 1
    above = prefix[max(0, cursor_line - max(lags)) : cursor_line]
    distances = [distance for distance, character in enumerate(reversed(above)) if character == "\n"]
    return sorted({lag - distance for lag in lags for distance in distances if distance < lag})


def at_line_ends_above(prefix: str) -> Iterator[str]:
    """The prefix once the cursor's line is deleted, and then each nearly empty line before it."""
    for _ in range(_MOST_DELETED_LINES):
        if not (prefix := prefix.rpartition("\n")[0].removesuffix("\r")):
            return
        yield prefix
        if len(prefix.rpartition("\n")[2].strip()) > _NEARLY_EMPTY_LINE:
            return


def anchor(prefix: str, ahead: int = 0) -> int:
    """The start of one of the last few settled lines, chosen by the text that precedes each."""
    starts = [_settled_end(prefix, ANCHOR_LAG - ahead)]
    while len(starts) <= ANCHOR_LINES and starts[-1] > 0:
        starts.append(prefix.rfind("\n", 0, starts[-1] - 1) + 1)
    # Two lines at most, so that a client's own sliding window cannot change a hash.
    return _lowest(
        (start, "\n".join(prefix[max(0, start - _HASHED_CHARACTERS) : start].split("\n")[-3:]))
        for start in reversed(starts)
    )


def _lowest(places: Iterable[tuple[int, str]]) -> int:
    return min(places, key=lambda place: zlib.crc32(place[1].encode()))[0]
