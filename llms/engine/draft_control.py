"""Measures what a draft model costs and gains, and decides how much it drafts. It holds no tensors."""

import collections
import itertools
import math

import attrs

from configs.request import Priority

LONGEST = 16
"""The most tokens that the model drafts for one sequence in one step."""

# Until each is measured: the share of guesses that are right, and a draft step's cost against the target's.
_HOPED_RATE, _HOPED_COST = 0.75, 0.15
_USUAL_LENGTHS = {Priority.KEYSTROKE: 12.0, Priority.NORMAL: 128.0}
# Drafts must promise to save this share of the time, since some of their cost is not measured.
_LEAST_SAVING = 0.04
# While drafts do not pay, this share of the time goes to finding out whether that has changed.
_PROBING_SHARE = 0.01
_MOST_PROBING_SECONDS = 2.0
_CONFIDENCE_BINS = 8


class StepCost:
    """The seconds that a model's step takes, as a fixed part and a part for each row."""

    def __init__(self, cheap_rows: int) -> None:
        self.fixed = self.per_row = 0.0
        self.is_measured = False
        """Whether it has seen a small step. Only those show the fixed part."""
        self._cheap_rows = max(1, cheap_rows)
        self._last: tuple[int, float] | None = None

    def __call__(self, rows: int) -> float:
        return self.fixed + self.per_row * rows

    def observe(self, rows: int, seconds: float) -> None:
        if self._last is None:
            self.per_row = seconds / (rows + self._cheap_rows)
            self.fixed = self.per_row * self._cheap_rows
        elif expected := self(rows):
            seconds = min(seconds, 3 * expected)  # another program may have held the processor
        # A row's cost comes from neighbouring steps, so it does not follow the drift of the machine or the context.
        if self._last and (change := rows - self._last[0]):
            slope = max(0.0, min((seconds - self._last[1]) / change, seconds / rows))
            self.per_row += min(0.5, abs(change) / 16) * (slope - self.per_row)
        self.per_row = min(self.per_row, seconds / rows)
        weight = 0.25 * min(1, self._cheap_rows / rows) ** 2  # a large step says little of the fixed part
        self.fixed = min(seconds, self.fixed + weight * (seconds - self(rows)))
        self._last, self.is_measured = (rows, seconds), self.is_measured or rows <= self._cheap_rows


@attrs.define
class _Mean:
    """It starts at a prior that counts as four values, and forgets all but about the last `memory`."""

    value: float
    memory: int
    count: int = 4

    def add(self, value: float) -> None:
        self.count = min(self.count + 1, self.memory)
        self.value += (value - self.value) / self.count


@attrs.frozen
class Outlook:
    """What drafting would do for one step."""

    seconds_a_token: float
    """With drafts of the best length. This is what one more right token is worth."""
    saving_a_token: float
    """Zero if drafts do not pay."""


class DraftControl:
    """Greedy and sampled replies agree with a draft at different rates, so each kind has its own."""

    def __init__(self, cheap_rows: int) -> None:
        self.target, self._draft = StepCost(cheap_rows), StepCost(cheap_rows)
        self._rates = collections.defaultdict[bool, _Mean](lambda: _Mean(_HOPED_RATE, memory=48))
        self._by_confidence: dict[tuple[bool, int], _Mean] = {}
        self._lengths = {priority: _Mean(length, memory=16) for priority, length in _USUAL_LENGTHS.items()}
        self._probing_seconds = 0.0
        self._is_warm = False

    # Measurements

    def observe_target(self, rows: int, seconds: float, is_decoding: bool) -> None:
        self._probing_seconds = min(self._probing_seconds + _PROBING_SHARE * seconds, _MOST_PROBING_SECONDS)
        if is_decoding:  # a prompt's rows need no logits, and so cost less than a draft's
            self.target.observe(rows, seconds)

    def observe_draft(self, rows: int, seconds: float) -> None:
        if self._is_warm:  # the first step also maps the weights
            self._draft.observe(rows, seconds)
        self._is_warm = True

    def observe_guess(self, is_greedy: bool, logprob: float, is_right: bool) -> None:
        self._rates[is_greedy].add(is_right)
        self._bin(is_greedy, logprob).add(is_right)

    def observe_reply(self, priority: Priority, length: int) -> None:
        self._lengths[priority].add(length)

    def observe_probe(self, seconds: float) -> None:
        self._probing_seconds -= seconds + self.target.per_row

    def reward_probe(self, is_greedy: bool) -> None:
        """A right guess buys two more, so a draft model that has become right is soon back in use."""
        if self.rate(is_greedy) < _HOPED_RATE and self.outlook(_HOPED_RATE, 1, 1, 1, LONGEST).saving_a_token:
            self._probing_seconds += 2 * (self._draft_seconds(1) + self.target.per_row)

    # Estimates

    def rate(self, is_greedy: bool) -> float:
        """The chance that the next guess is right, if those before it are."""
        return self._rates[is_greedy].value

    def chance(self, is_greedy: bool, logprob: float) -> float:
        """The same, for a guess to which the draft model gave this logprob."""
        return self._bin(is_greedy, logprob).value

    def outlook(self, rate: float, rows: int, sequences: int, drafting: int, room: int) -> Outlook:
        """For a step of `rows` with `room` for more, in which `drafting` of the `sequences` may get drafts."""
        plain, each_guess = self.target(rows) / sequences, self._draft_seconds(drafting)
        each_guess += drafting * self.target.per_row
        gains = itertools.accumulate(drafting * rate**length for length in range(1, min(LONGEST, room // drafting) + 1))
        with_drafts = ((self.target(rows) + n * each_guess) / (sequences + gain) for n, gain in enumerate(gains, 1))
        best = min(plain, min(with_drafts, default=plain))
        return Outlook(best, plain - best if best < (1 - _LEAST_SAVING) * plain else 0.0)

    # Decisions

    def is_worth_catching_up(self, outlook: Outlook, behind: int, priority: Priority, written: int, room: int) -> bool:
        """Whether the rest of a reply is likely to repay the prefill of the tokens that the draft model is `behind`."""
        to_come = min(room, max(written, self._lengths[priority].value - written, 2))
        return to_come * outlook.saving_a_token > self._draft_seconds(behind) - self._draft_seconds(1)

    def may_probe(self, behind: int) -> bool:
        # The bound keeps one wild measurement from ending all further ones.
        return self._probing_seconds > min(self._draft_seconds(behind), self.target(behind) / 4)

    def is_worth_checking(self, outlook: Outlook, chance: float) -> bool:
        """`chance` is that of the whole draft up to this token."""
        return chance * outlook.seconds_a_token > self.target.per_row

    def is_worth_guessing(self, outlook: Outlook, chances: list[float]) -> bool:
        """Whether to run one more draft step, for drafts that would then be right with these chances."""
        gain = sum(chance * outlook.seconds_a_token - self.target.per_row for chance in chances)
        return gain > self._draft_seconds(len(chances))

    def _draft_seconds(self, rows: int) -> float:
        return self._draft(rows) if self._draft.is_measured else _HOPED_COST * self.target(rows)

    def _bin(self, is_greedy: bool, logprob: float) -> _Mean:
        place = min(int(math.exp(logprob) * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)
        if (found := self._by_confidence.get((is_greedy, place))) is None:
            found = self._by_confidence[is_greedy, place] = _Mean(
                0.2 + 0.8 * (place + 0.5) / _CONFIDENCE_BINS, memory=128
            )
        return found
