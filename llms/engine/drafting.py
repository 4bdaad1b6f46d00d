"""Guesses the next tokens, so that one step can check several. Code repeats itself, so the guess is looked up.

A guess is accepted only where it equals the token that was chosen anyway, so it never changes a reply.
"""

from __future__ import annotations

import array
from collections.abc import Mapping, Sequence
from typing import TypeAlias

Tokens: TypeAlias = "array.array[int]"

# How often a guess is right after a match of each length (longest first), before a request has shown otherwise.
_OWN_TOKENS = {12: 0.85, 6: 0.6, 3: 0.4, 2: 0.25}
_PREDICTION = {12: 0.95, 6: 0.9, 3: 0.8, 2: 0.6, 1: 0.3}
_LAST_SUGGESTION = {12: 0.95}
_PRIOR_WEIGHT = 3
# A match this long is no accident, so the search goes on from there after a difference.
_TRUSTED_MATCH = 6
# A match of one token counts only this soon after that place.
_NEARBY = 32

# A token is drafted if it is this likely to be accepted. A step's first tokens are cheap, and later ones are not.
_CHEAP_TOKENS, _CHANCE_IF_CHEAP, _CHANCE = 11, 0.15, 0.6
LONGEST = 63


def _tokens(ids: Sequence[int]) -> Tokens:
    return array.array("I", ids)


class Source:
    """Tokens that the reply may be copying, the place that it has reached in them, and how far to trust that."""

    def __init__(self, tokens: Tokens, priors: Mapping[int, float], trust: float, matched: int = 0) -> None:
        """With `matched`, the reply is expected to start as the tokens do."""
        self._tokens, self._place, self._matched, self._trusted_place = tokens, 0, matched, 0 if matched else None
        self._right = {length: prior * trust * _PRIOR_WEIGHT for length, prior in priors.items()}
        self._tried = dict.fromkeys(priors, float(_PRIOR_WEIGHT))

    @property
    def chance(self) -> float:
        """That the next token is right."""
        return self._chance_after(self._matched) if self._matched and self._place < len(self._tokens) else 0

    def observe(self, history: Tokens) -> None:
        """Scores its guess at the last token, whether or not a step checked it, and finds its place again."""
        if self.chance:
            is_right, length = self._tokens[self._place] == history[-1], self._prior_for(self._matched)
            self._right[length] += is_right
            self._tried[length] += 1
            if is_right:
                self._place, self._matched = self._place + 1, self._matched + 1
                self._trusted_place = self._place if self._matched >= _TRUSTED_MATCH else self._trusted_place
                return
        self._place, self._matched = self._longest_match(history)

    def lose_place(self) -> None:
        self._matched = 0

    def draft(self, history: Tokens) -> list[int]:
        left, chance = len(self._tokens) - self._place, 1.0
        draft: list[int] = []
        # A match that reaches the end of the history goes round again.
        for index in range(LONGEST if self._tokens is history else min(LONGEST, left)):
            chance *= self._chance_after(self._matched + index)
            if chance < (_CHANCE_IF_CHEAP if index < _CHEAP_TOKENS else _CHANCE):
                break
            draft.append(self._tokens[self._place + index % left])
        return draft

    def _prior_for(self, matched: int) -> int:
        return next(length for length in self._tried if length <= matched)

    def _chance_after(self, matched: int) -> float:
        length = self._prior_for(matched)
        return self._right[length] / self._tried[length]

    def _longest_match(self, history: Tokens) -> tuple[int, int]:
        """Where the last tokens stand here too, and how many do: just after the trusted place, or else the latest."""
        data, resume, best = self._tokens[:-1].tobytes(), self._trusted_place, (0, 0)
        for length in (each for each in reversed(self._tried) if each <= len(history)):
            pattern, end = history[-length:], None
            if resume is not None:
                end = _find(data, pattern, resume + 1 - length, resume + _NEARBY if length == 1 else len(self._tokens))
            if end is None and length > 1 and (end := _find(data, pattern, 0, len(self._tokens), latest=True)) is None:
                break
            best = best if end is None else (end, length)
        return best


def _find(data: bytes, pattern: Tokens, start: int, stop: int, latest: bool = False) -> int | None:
    """Where `pattern` ends, in tokens. A search of bytes is quick, but may also match across their bounds."""
    width, wanted = pattern.itemsize, pattern.tobytes()
    low, high = max(0, start) * width, stop * width
    while (at := (data.rfind if latest else data.find)(wanted, low, high)) >= 0 and at % width:
        low, high = (low, at + len(wanted) - 1) if latest else (at + 1, high)
    return at // width + len(pattern) if at >= 0 else None


class Drafter:
    """One for each choice. It drafts from whichever source is likeliest to be right."""

    def __init__(
        self, prompt: Sequence[int], greedy: bool, prediction: Sequence[int] = (), last_suggestion: Sequence[int] = ()
    ) -> None:
        self._history = _tokens(prompt)
        self._sources = [Source(self._history, _OWN_TOKENS, trust=1.0 if greedy else 0.5)]
        if prediction:
            self._sources.append(Source(_tokens(prediction), _PREDICTION, trust=1.0, matched=3))
        if last_suggestion:
            self._sources.append(Source(_tokens(last_suggestion), _LAST_SUGGESTION, trust=1.0, matched=12))

    @property
    def length(self) -> int:
        """How many tokens it has seen."""
        return len(self._history)

    def observe(self, tokens: Sequence[int]) -> None:
        """Takes the tokens written since the last call. There are several if steps had no room for drafts."""
        self._history.extend(tokens)
        for source in self._sources:
            if len(tokens) > 1:
                source.lose_place()
            source.observe(self._history)

    @property
    def chance(self) -> float:
        """That the first token of its draft is right."""
        return max([each.chance for each in self._sources])

    def draft(self) -> list[int]:
        source = max(reversed(self._sources), key=lambda each: each.chance)
        return source.draft(self._history) if source.chance else []
