"""Decides which tokens of which sequences each step runs. It holds no tensors."""

import bisect
import itertools
import math
import operator
import time
from collections.abc import Hashable

import attrs

from llms.backends.base import Backend
from llms.engine.pages import Page, PageCache

MAX_RUNNING = 64
# A prompt that waits a step counts as this many tokens shorter, so a long one is never starved.
_AGEING = 16
# For this long after a keystroke's reply, another is likely.
_TYPING_SECONDS = 2


@attrs.define(eq=False, kw_only=True)
class Sequence:
    id: int
    request: int
    """Requests are numbered as they arrive."""
    tokens: list[int]
    logits_from: int
    """The first position whose logits are still wanted. The cache keeps no logits, so reuse stops here."""
    salt: Hashable = ""
    urgent: bool = False
    """Someone is typing and waits for it."""
    draft: list[int] = attrs.Factory(list)
    """A guess at the next tokens, to check in the next step."""
    computed: int = 0
    pages: list[Page] = attrs.Factory(list)
    steps_waited: int = 0

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def runnable(self) -> bool:
        """False while a search waits for the sequence's siblings."""
        return self.logits_from < len(self.tokens)


@attrs.frozen
class Work:
    sequence: Sequence
    start: int
    stop: int
    draft: tuple[int, ...] = ()


_age = operator.attrgetter("request", "id")


def _answers_keystroke(batch: dict[Sequence, Work]) -> bool:
    return any(sequence.urgent and work.stop == len(sequence.tokens) for sequence, work in batch.items())


class Scheduler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.cache = PageCache(backend.page_count, backend.page_size, backend.copy_page) if backend.page_count else None
        self._ids = itertools.count()
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        """Oldest first. These hold no pages."""
        self._typed_at = -math.inf

    def add(
        self, request: int, tokens: list[int], logits_from: int, salt: Hashable = "", urgent: bool = False
    ) -> Sequence:
        sequence = Sequence(
            id=next(self._ids), request=request, tokens=tokens, logits_from=logits_from, salt=salt, urgent=urgent
        )
        bisect.insort(self.waiting, sequence, key=_age)
        return sequence

    def fork(self, parent: Sequence) -> Sequence:
        pages = parent.pages[: self.cache.needed_for(parent.computed)] if self.cache else []
        child = attrs.evolve(parent, id=next(self._ids), tokens=list(parent.tokens), pages=pages, draft=[])
        if parent in self.waiting:
            bisect.insort(self.waiting, child, key=_age)
            return child
        self._backend.fork(parent.id, child.id)
        if self.cache:
            self.cache.hold(pages)
        self.running.append(child)
        return child

    def retire(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._let_go(sequence)

    def record(self, sequence: Sequence, stop: int) -> None:
        """Notes that the sequence has run up to position `stop`."""
        if self.cache:
            written = sequence.tokens[sequence.computed : stop]
            self.cache.record(sequence.salt, sequence.pages, sequence.computed, written)
        sequence.computed = stop

    def schedule(self) -> list[Work]:
        self._admit()
        runnable = [sequence for sequence in self.running if sequence.runnable]
        for sequence in runnable:
            self._reuse(sequence)
            sequence.steps_waited += 1
        decoding = sorted((each for each in runnable if each.remaining == 1), key=lambda each: -each.steps_waited)
        reading = sorted(
            (each for each in runnable if each.remaining > 1),
            key=lambda each: each.remaining - _AGEING * each.steps_waited,
        )

        batch: dict[Sequence, Work] = {}
        budget, trickle = self._backend.step_tokens, max(1, self._backend.step_tokens // 8 - 1)
        for sequence in decoding[: max(1, budget - trickle) if reading else budget]:
            self._include(batch, sequence, 1)
        self._add_prompts(batch, reading, trickle)
        self._add_drafts(batch, budget)
        if _answers_keystroke(batch):
            self._typed_at = time.monotonic()
        return list(batch.values())

    def _add_prompts(self, batch: dict[Sequence, Work], reading: list[Sequence], trickle: int) -> None:
        room = self._backend.step_tokens - len(batch)
        if time.monotonic() - self._typed_at < _TYPING_SECONDS:
            # The next keystroke will have to wait for the step that is under way.
            room = min(room, max(1, self._backend.step_tokens // 4))
        for sequence in reading:
            if _answers_keystroke(batch):
                # The step stays short. Only a prompt that ends in it, as a keystroke does, gets the whole trickle.
                room = min(room, trickle if sequence.remaining <= trickle else max(1, trickle // 5))
            if room and not self._follows_another(batch, sequence):
                self._include(batch, sequence, count := min(room, sequence.remaining))
                room -= count if sequence in batch else 0

    def _admit(self) -> None:
        if not any(sequence.runnable for sequence in self.running):
            for sequence in list(self.running) if self._lacks_room() else ():
                self._preempt(sequence)
        for sequence in [sequence for sequence in self.waiting if sequence.runnable]:
            if sum(each.runnable for each in self.running) >= MAX_RUNNING:
                return
            self._reuse(sequence)
            if self.running and self._lacks_room(sequence):
                self._let_go(sequence)
                return
            self.waiting.remove(sequence)
            self.running.append(sequence)

    def _lacks_room(self, newcomer: Sequence | None = None) -> bool:
        """Whether the free pages are too few for the prompts under way and one more, by default the next in line."""
        newcomer = newcomer or next((sequence for sequence in self.waiting if sequence.runnable), None)
        if not (cache := self.cache) or not newcomer:
            return False
        missing = (cache.needed_for(len(each.tokens)) - len(each.pages) for each in (*self.running, newcomer))
        return sum(max(0, count) for count in missing) > cache.available

    def _reuse(self, sequence: Sequence) -> None:
        if self.cache and sequence.computed < sequence.logits_from:
            pages, length = self.cache.match(sequence.salt, sequence.tokens, sequence.logits_from)
            if length > sequence.computed:
                self.cache.hold(pages)
                self.cache.release(sequence.pages)
                sequence.pages, sequence.computed = pages, length

    def _follows_another(self, batch: dict[Sequence, Work], sequence: Sequence) -> bool:
        """Whether this step already computes the sequence's next page of tokens, which it can then reuse."""
        if not self.cache or sequence.computed >= sequence.logits_from:
            return False
        stop = min(sequence.logits_from, sequence.computed + self.cache.size)
        return any(
            work.start == sequence.computed
            and other.salt == sequence.salt
            and other.tokens[:stop] == sequence.tokens[:stop]
            for other, work in batch.items()
        )

    def _include(self, batch: dict[Sequence, Work], sequence: Sequence, count: int) -> None:
        if sequence not in self.running:
            return
        start = sequence.computed
        while self.cache and not self.cache.reserve(sequence.pages, start, start + count):
            victims = [other for other in self.running if _age(other) > _age(sequence) or not other.runnable]
            if not victims:
                return
            victim = max(victims, key=_age)
            batch.pop(victim, None)
            self._preempt(victim)
        batch[sequence] = Work(sequence, start, start + count)
        sequence.steps_waited = 0

    def _add_drafts(self, batch: dict[Sequence, Work], budget: int) -> None:
        """Drafts get only rows that are nearly free, and never cost another sequence its pages.

        One sequence gains from its draft while all wait for it, so the fuller the batch, the shorter the drafts.
        """
        rows = sum(work.stop - work.start for work in batch.values())
        room = min(min(budget, self._backend.cheap_tokens) - rows, self._backend.cheap_tokens // max(1, len(batch)) - 1)
        drafting = [work for each, work in batch.items() if each.draft and work.stop == len(each.tokens)]
        for place, work in enumerate(drafting):
            draft = tuple(work.sequence.draft[: max(0, room // (len(drafting) - place))])
            if draft and self.cache and self.cache.reserve(work.sequence.pages, work.start, work.stop + len(draft)):
                batch[work.sequence] = attrs.evolve(work, draft=draft)
                room -= len(draft)

    def _preempt(self, sequence: Sequence) -> None:
        self.retire(sequence)
        bisect.insort(self.waiting, sequence, key=_age)

    def _let_go(self, sequence: Sequence) -> None:
        if self.cache:
            self.cache.release(sequence.pages)
        self._backend.release(sequence.id)
        sequence.pages, sequence.computed = [], 0
