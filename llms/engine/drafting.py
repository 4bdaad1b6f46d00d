"""Guesses the next tokens, so that one step can check several. Code repeats itself, so the guess is looked up.

A guess is accepted only where it equals the token that was chosen anyway, so it never changes a reply.
"""

import array
from collections.abc import Sequence

# How often a guess is right after a match of each length (longest first), before a request has shown otherwise.
_PRIORS = {12: 0.85, 6: 0.6, 3: 0.4, 2: 0.25}
_PRIOR_WEIGHT = 3
# What checking one more token costs, as a share of a step.
_COST = 0.15
LONGEST = 11


class Drafter:
    """One for each choice. It learns how far to trust a match."""

    def __init__(self, prompt: Sequence[int], greedy: bool) -> None:
        self._history = array.array("I", prompt)
        trust = 1.0 if greedy else 0.5
        self._right = {length: prior * trust * _PRIOR_WEIGHT for length, prior in _PRIORS.items()}
        self._tried = dict.fromkeys(_PRIORS, float(_PRIOR_WEIGHT))
        self._match: tuple[int, int] | None = None

    def observe(self, token: int) -> None:
        """Scores the guess that the best match implied, whether or not a step checked it."""
        if self._match:
            length, source = self._match
            self._right[length] += token == self._history[source]
            self._tried[length] += 1
        self._history.append(token)
        self._match = self._longest_match()

    def draft(self) -> list[int]:
        if not self._match:
            return []
        matched, source = self._match
        period = len(self._history) - source
        draft: list[int] = []
        chance = 1.0
        while len(draft) < LONGEST:
            length = next(each for each in _PRIORS if each <= matched + len(draft))
            chance *= self._right[length] / self._tried[length]
            if chance < _COST:
                break
            draft.append(self._history[source + len(draft) % period])
        return draft

    def _longest_match(self) -> tuple[int, int] | None:
        """How many of the last tokens stand earlier too, and where the latest such run ends."""
        data, width, best = self._history.tobytes(), self._history.itemsize, None
        for length in reversed(_PRIORS):
            pattern, end = data[-length * width :], len(data) - width
            while (at := data.rfind(pattern, 0, end)) > 0 and at % width:
                end = at + len(pattern) - 1
            if at < 0:
                break
            best = (length, at // width + length)
        return best
