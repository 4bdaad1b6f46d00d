"""Decides which tokens of the running sequences each step computes. It holds no tensors.

A step has a budget of rows, one for each token. It is the keystrokes' turn, or the others', or else idle work's.
"""

import collections
import itertools
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs
from more_itertools import roundrobin

from configs.request import Priority
from llms.backends.base import Backend
from llms.engine.admission import Admission
from llms.engine.pages import PageCache
from llms.engine.sequence import Sequence, Work, arrival, by_call, by_key, in_turns
from llms.engine.turns import Turns

# A keystroke goes first in this many steps, which is enough for a line of code. Then it counts as normal.
KEYSTROKE_STEPS = 24
# While other work waits, keystrokes get this many rows for each one of its rows.
KEYSTROKE_WEIGHT = 3
# They may run ahead of that share by this many full steps.
KEYSTROKE_BURST = 4
# For this long after a keystroke, another is likely.
TYPING_SECONDS = 2

Batch = dict[Sequence, Work]


class Scheduler:
    def __init__(
        self, backend: Backend, clock: Callable[[], float] = time.monotonic, turns: Turns | None = None
    ) -> None:
        self._backend, self._clock, self._turns = backend, clock, turns or Turns()
        self.cache = PageCache(backend.page_count, backend.page_size, backend.copy_page) if backend.page_count else None
        self._admission = Admission(backend, self.cache)
        self._ids = itertools.count()
        self._step = 0
        self._keystroke_debt = 0
        """The rows by which keystrokes are ahead of their share."""

    @property
    def running(self) -> list[Sequence]:
        return self._admission.running

    @property
    def waiting(self) -> list[Sequence]:
        return self._admission.waiting

    @property
    def priorities(self) -> set[Priority]:
        return {each.priority for each in (*self.running, *self.waiting)}

    def add(self, **fields: Any) -> Sequence:
        """Takes the fields of a `Sequence`."""
        self._admission.add(sequence := Sequence(id=next(self._ids), last_step=self._step, **fields))
        return sequence

    def fork(self, parent: Sequence) -> Sequence:
        child = attrs.evolve(parent, id=next(self._ids), tokens=list(parent.tokens), pages=[], draft=[])
        self._admission.add_fork(child, parent)
        return child

    def retire(self, sequence: Sequence) -> None:
        self._admission.remove(sequence)

    def record(self, sequence: Sequence, stop: int) -> None:
        """Notes that the sequence has run up to position `stop`."""
        if self.cache:
            written = sequence.tokens[sequence.computed : stop]
            self.cache.record(sequence.salt, sequence.pages, sequence.computed, written)
        sequence.computed = stop

    def schedule(self) -> list[Work]:
        self._admission.update()
        self._step += 1
        ready = sorted((each for each in self.running if each.runnable), key=operator.attrgetter("last_step"))
        awaited = [each for each in ready if each.priority is not Priority.IDLE]
        keystrokes = [each for each in awaited if each.priority is Priority.KEYSTROKE]
        # One that is nearly all cached does not wait for another that opens a file.
        in_front = [each for each in keystrokes if each.remaining <= self._short_step] or keystrokes
        others = [each for each in awaited if each not in in_front]
        if not awaited:
            batch = self._deal(ready, self._idle_step)
        elif in_front and (not others or self._keystroke_debt < KEYSTROKE_BURST * self._backend.step_tokens):
            batch = self._keystrokes_turn(in_front, others)
        else:
            batch = self._others_turn(in_front, others)
        for sequence in batch:
            sequence.last_step = self._step
        return list(batch.values())

    # Sizes of steps, in rows

    @property
    def _short_step(self) -> int:
        """A request that arrives must wait for the step that is under way. This one is soon over."""
        return max(1, self._backend.step_tokens // 4)

    @property
    def _idle_step(self) -> int:
        """Shorter still, since a keystroke may be kept waiting by work that nobody asked for."""
        return max(1, self._short_step // 2)

    @property
    def _smallest_step(self) -> int:
        """Fewer rows than this save no time, since the weights are read anyway."""
        return max(1, min(self._backend.cheap_tokens, self._backend.step_tokens) // 3)

    @property
    def _budget(self) -> int:
        is_typing = self._clock() - self._turns.typed_at < TYPING_SECONDS
        return self._short_step if is_typing else self._backend.step_tokens

    # Turns

    def _keystrokes_turn(self, in_front: list[Sequence], others: list[Sequence]) -> Batch:
        if any(each.steps_in_front == 0 and each.remaining <= self._short_step for each in in_front):
            self._turns.typed_at = self._clock()
        batch = self._deal(in_front, self._budget)
        self._add_drafts(batch)
        self._keystroke_debt = self._keystroke_debt + self._cost(batch) if others else 0
        for sequence in batch:
            sequence.steps_in_front += 1
            if sequence.steps_in_front == KEYSTROKE_STEPS:
                sequence.priority = Priority.NORMAL
        return batch | self._deal(others, self._smallest_step - _rows(batch))

    def _others_turn(self, in_front: list[Sequence], others: list[Sequence]) -> Batch:
        batch = self._deal(others, budget := self._budget)
        self._keystroke_debt = max(0, self._keystroke_debt - KEYSTROKE_WEIGHT * self._cost(batch))
        batch |= self._deal(in_front, budget - _rows(batch))
        self._add_drafts(batch)
        return batch

    def _cost(self, batch: Batch) -> int:
        return max(_rows(batch), self._smallest_step)

    # Filling a step

    def _deal(self, sequences: list[Sequence], budget: int) -> Batch:
        """Deals rows out to the keys, one at a time. `sequences` starts with those that have waited longest."""
        dealt = collections.Counter[Sequence]()
        turns = roundrobin(*(self._turns_within_key(own, dealt) for own in by_key(sequences)))
        for sequence in itertools.islice(turns, max(0, budget)):
            dealt[sequence] += 1
        works = (Work(each, each.computed, each.computed + rows) for each, rows in dealt.items())
        return {work.sequence: work for work in works if self._reserve(work)}

    def _turns_within_key(self, sequences: list[Sequence], dealt: collections.Counter[Sequence]) -> Iterator[Sequence]:
        """Three queues take turns: decode, the call with the least left to prefill, and the oldest prompt."""
        decoding = list(in_turns(each for each in sequences if each.remaining == 1))
        oldest = sorted((each for each in sequences if each.remaining > 1), key=arrival)
        calls = sorted(by_call(oldest), key=lambda call: sum(each.remaining for each in call))
        shortest = [each for call in calls for each in call]
        queues = sorted(filter(None, (decoding, shortest, oldest)), key=lambda queue: queue[0].last_step)
        return roundrobin(*(self._one_by_one(queue, dealt) for queue in queues))

    def _one_by_one(self, queue: list[Sequence], dealt: collections.Counter[Sequence]) -> Iterator[Sequence]:
        """Asks for rows for each sequence until it has all that it needs."""
        for sequence in queue:
            if sequence in dealt or not any(self._can_reuse(sequence, other) for other in dealt):
                while dealt[sequence] < sequence.remaining:
                    yield sequence

    def _can_reuse(self, sequence: Sequence, other: Sequence) -> bool:
        """Whether `other` is about to compute the sequence's next page of tokens."""
        if not self.cache or other.computed != sequence.computed or sequence.computed >= sequence.logits_from:
            return False
        stop = min(sequence.logits_from, sequence.computed + self.cache.size)
        return other.salt == sequence.salt and other.tokens[:stop] == sequence.tokens[:stop]

    def _add_drafts(self, batch: Batch) -> None:
        """Drafts get only pages that no sequence holds, and beside other sequences only rows that are nearly free."""
        drafting = [work for each, work in batch.items() if each.draft and work.stop == len(each.tokens)]
        if not drafting or not self.cache:
            return
        rows = self._backend.cheap_tokens
        if rows and len(batch) == 1:
            rows = max(rows, self._short_step)
        if _rows(batch) <= self._backend.graph_tokens:  # no draft is worth losing the graph
            rows = min(rows, self._backend.graph_tokens)
        unused = min(rows, self._backend.step_tokens) - _rows(batch)
        # One sequence gains from its draft while all wait for it, so the fuller the batch, the shorter the drafts.
        worthwhile = rows // len(batch) - 1
        spare = max(0, min(unused, worthwhile))
        for place, work in enumerate(drafting):
            share = spare // (len(drafting) - place)
            longer = attrs.evolve(work, draft=tuple(work.sequence.draft[:share]))
            if longer.draft and self._reserve(longer):
                batch[work.sequence] = longer
                spare -= len(longer.draft)

    def _reserve(self, work: Work) -> bool:
        return not self.cache or self.cache.reserve(work.sequence.pages, work.start, work.start + work.rows)


def _rows(batch: Batch) -> int:
    return sum(work.rows for work in batch.values())
