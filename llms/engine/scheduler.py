"""Decides how many tokens of each running sequence a step computes. It holds no tensors.

A step has a budget of tokens, for prefill and decode alike. It goes mainly to one priority, and within that the clients
share it evenly.
"""

import collections
import itertools
import operator
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import attrs
from more_itertools import roundrobin

from configs.request import Priority
from llms.backends.base import Backend
from llms.engine.admission import Admission
from llms.engine.pages import PageCache
from llms.engine.priority import DeviceLock, PriorityPolicy
from llms.engine.sequence import Sequence, Work, arrival, by_client, by_request, round_robin
from llms.engine.snapshots import Snapshots
from llms.engine.windows import WindowedCache

# A keystroke goes first in this many steps, which is enough for a line of code. Then it counts as normal.
KEYSTROKE_STEPS = 24
# Keystrokes may run ahead of their share by this many full steps.
KEYSTROKE_BURST = 4
# For this long after a keystroke, another is likely.
TYPING_SECONDS = 2

Batch = dict[Sequence, Work]


class Scheduler:
    def __init__(
        self, backend: Backend, clock: Callable[[], float] = time.monotonic, device: DeviceLock | None = None
    ) -> None:
        self._backend, self._clock, self._device = backend, clock, device or DeviceLock()
        self.cache = PageCache(backend.page_count, backend.page_size, backend.copy_page) if backend.page_count else None
        self.windows = WindowedCache(backend, lambda: self.running) if backend.window_page_count else None
        self.cache = self.windows or self.cache
        self.snapshots = Snapshots(backend, self.cache) if self.cache and backend.state_count else None
        self._admission = Admission(backend, self.cache, self.snapshots)
        self._policy = PriorityPolicy(KEYSTROKE_BURST)
        self._ids = itertools.count()
        self._step = 0
        self.has_room_for_drafts = True
        """Whether so few sequences run that drafts are worth making."""

    @property
    def running(self) -> list[Sequence]:
        return self._admission.running

    @property
    def waiting(self) -> list[Sequence]:
        return self._admission.waiting

    @property
    def most_urgent(self) -> Priority:
        return min([each.priority for each in (*self.running, *self.waiting)], default=Priority.IDLE)

    def cached_length(self, salt: Hashable, tokens: list[int]) -> int:
        """How many of the first tokens need not be computed. Pages count only up to a snapshot or a whole window."""
        if not self.cache:
            return 0
        pages, length = self.cache.match(salt, tokens, len(tokens))
        if self.snapshots:
            state = self.snapshots.last_within(salt, tokens, pages, length)
            return state.position if state else 0
        return self.windows.last_whole_window(pages, length) if self.windows else length

    def add(self, **fields: Any) -> Sequence:
        """Takes the fields of a `Sequence`."""
        self._admission.add(sequence := Sequence(id=next(self._ids), last_step=self._step, **fields))
        return sequence

    def fork(self, parent: Sequence) -> Sequence:
        tokens = list(parent.tokens)
        child = attrs.evolve(parent, id=next(self._ids), tokens=tokens, pages=[], sent_pages=None, draft=(), state=None)
        self._admission.add_fork(child, parent)
        return child

    def retire(self, sequence: Sequence) -> None:
        self._admission.remove(sequence)

    def restart(self, sequence: Sequence) -> None:
        """For a hybrid's sequence whose step failed. Its state may be spoilt, so it goes back to its last snapshot."""
        assert self.snapshots
        self.snapshots.abandon(sequence)
        self._admission.preempt(sequence)

    def record(self, sequence: Sequence, stop: int) -> None:
        """Notes that the sequence has run up to position `stop`, so that others may reuse those tokens."""
        if self.cache:
            written = sequence.tokens[sequence.computed : stop]
            self.cache.record(sequence.salt, sequence.pages, sequence.computed, written)
        if self.windows:
            self.windows.keep_written(sequence, stop)
        if self.snapshots:
            self.snapshots.record(sequence, stop)
        sequence.computed = stop
        if stop > sequence.logits_from:
            sequence.logits_from = stop

    def schedule(self) -> list[Work]:
        self._admission.update()
        self._step += 1
        self.has_room_for_drafts = 2 * len(self.running) <= self._backend.cheap_tokens
        if not (ready := self._ready_by_priority()):
            return []
        keystrokes, normal = ready.get(Priority.KEYSTROKE, []), ready.get(Priority.NORMAL, [])
        match chosen := self._policy.choose(ready):
            case Priority.KEYSTROKE:
                batch = self._keystroke_batch(keystrokes)
                riders, room = normal, self._smallest_step
            case Priority.NORMAL:
                batch = self._share(normal, self._budget)
                riders, room = keystrokes, self._budget
            case Priority.IDLE:
                # Half a prompt saves a typist little, so one is finished at a time. The newest is needed soonest.
                batch = self._share([max(ready[Priority.IDLE], key=arrival)], self._idle_step)
                riders, room = [], 0
        size = _size(batch)
        self._policy.charge(chosen, max(size, self._smallest_step) / self._backend.step_tokens, ready)
        batch |= self._share(riders, room - size) if riders else {}  # others ride along in what room is left
        if chosen is Priority.NORMAL:
            self._add_drafts(batch)
        for sequence in batch:
            sequence.last_step = self._step
        return list(batch.values())

    def _ready_by_priority(self) -> dict[Priority, list[Sequence]]:
        """Each list starts with the sequences that have waited longest."""
        ready = sorted([each for each in self.running if each.runnable], key=operator.attrgetter("last_step"))
        groups: dict[Priority, list[Sequence]] = collections.defaultdict(list)
        for sequence in ready:
            groups[sequence.priority].append(sequence)
        # Short editor requests run before long ones, so that opening a file never delays typing.
        keystrokes = groups.get(Priority.KEYSTROKE, ())
        long = {each for each in keystrokes if each.remaining > self._short_step}
        if 0 < len(long) < len(keystrokes):
            groups[Priority.KEYSTROKE] = [each for each in keystrokes if each not in long]
            groups[Priority.NORMAL] = [each for each in ready if each in long or each.priority is Priority.NORMAL]
        return groups

    def _keystroke_batch(self, keystrokes: list[Sequence]) -> Batch:
        if any(each.keystroke_steps == 0 and each.remaining <= self._short_step for each in keystrokes):
            self._device.typed_at = self._clock()
        batch = self._share(keystrokes, self._budget)
        self._add_drafts(batch)
        for sequence in batch:
            sequence.keystroke_steps += 1
            if sequence.keystroke_steps == KEYSTROKE_STEPS:
                sequence.priority = Priority.NORMAL
        return batch

    # Sizes of steps, in tokens

    @property
    def _short_step(self) -> int:
        """A request that arrives must wait for the step that is under way, and one of this size is soon over."""
        return max(1, self._backend.step_tokens // 4)

    @property
    def _idle_step(self) -> int:
        """Shorter still, since a keystroke may be kept waiting by work that nobody asked for."""
        return max(1, self._short_step // 2)

    @property
    def _smallest_step(self) -> int:
        """Fewer tokens than this save no time, since the weights are read anyway."""
        return max(1, min(self._backend.cheap_tokens, self._backend.step_tokens) // 3)

    @property
    def _budget(self) -> int:
        is_typing = self._clock() - self._device.typed_at < TYPING_SECONDS
        return self._short_step if is_typing else self._backend.step_tokens

    # Filling a step

    def _share(self, sequences: list[Sequence], budget: int) -> Batch:
        """Hands out the budget a token at a time, to one client after another."""
        if len(sequences) <= budget and all(each.remaining == 1 for each in sequences):
            works = [Work(each, each.computed, each.computed + 1, True) for each in sequences]
        else:
            sequences = self.snapshots.without_followers(sequences) if self.snapshots else sequences
            shares, prefills = collections.Counter[Sequence](), dict[Hashable, Sequence]()
            queue = roundrobin(*(self._client_queue(own, shares, prefills) for own in by_client(sequences)))
            for sequence in itertools.islice(queue, max(0, budget)):
                shares[sequence] += 1
            works = [Work(each, each.computed, each.computed + n, n == each.remaining) for each, n in shares.items()]
        return {work.sequence: work for work in works if self._reserve(work)}

    def _client_queue(
        self, sequences: list[Sequence], shares: dict[Sequence, int], prefills: dict[Hashable, Sequence]
    ) -> Iterator[Sequence]:
        """Yields a sequence for each token that it is to get.

        Three queues alternate: decode, the request with the least left to prefill, and the oldest prompt.
        """

        def token_by_token(queue: list[Sequence]) -> Iterator[Sequence]:
            for sequence in queue:
                if sequence in shares or not self._is_being_prefilled(sequence, prefills):
                    while shares[sequence] < sequence.remaining:
                        yield sequence

        decoding = list(round_robin(each for each in sequences if each.remaining == 1))
        oldest = sorted((each for each in sequences if each.remaining > 1), key=arrival)
        requests = sorted(by_request(oldest), key=lambda request: sum(each.remaining for each in request))
        shortest = [each for request in requests for each in request]
        queues = sorted(filter(None, (decoding, shortest, oldest)), key=lambda queue: queue[0].last_step)
        return roundrobin(*map(token_by_token, queues))

    def _is_being_prefilled(self, sequence: Sequence, prefills: dict[Hashable, Sequence]) -> bool:
        """Whether another in this step computes the sequence's next page. If not, the sequence joins `prefills`."""
        if not self.cache or sequence.computed >= sequence.logits_from:
            return False
        start, stop = sequence.computed, min(sequence.logits_from, sequence.computed + self.cache.size)
        first = prefills.setdefault((sequence.salt, start, *sequence.tokens[start:stop]), sequence)
        return first is not sequence and first.tokens[:start] == sequence.tokens[:start]

    def _add_drafts(self, batch: Batch) -> None:
        """Drafts get only pages that no sequence holds, and beside other sequences only tokens that are nearly free."""
        drafting = [work for each, work in batch.items() if each.draft and work.reaches_end]
        if not drafting or not self.cache:
            return
        size = self._size_for_drafts(len(batch), _size(batch))
        unused = min(size, self._backend.step_tokens) - _size(batch)
        # One sequence gains from its draft while all wait for it, so the fuller the batch, the shorter the drafts.
        worthwhile = size // len(batch) - 1
        spare = max(0, min(unused, worthwhile))
        for place, work in enumerate(drafting):
            share = spare // (len(drafting) - place)
            longer = attrs.evolve(work, draft=work.sequence.draft[:share])
            if longer.draft and self._reserve(longer):
                batch[work.sequence] = longer
                spare -= len(longer.draft)

    def _size_for_drafts(self, sequences: int, rows: int) -> int:
        size = self._backend.cheap_tokens
        if size and sequences == 1:
            size = max(size, self._short_step)
        graph = self._backend.graph_tokens
        return min(size, graph) if rows <= graph else size  # no draft is worth losing the graph

    def most_rows_with_drafts(self, sequences: int, rows: int) -> int:
        """How large drafts may make a step that has `rows` without them."""
        return min(self._size_for_drafts(sequences, rows), self._backend.step_tokens)

    def replace_draft(self, work: Work, draft: list[int]) -> None:
        """Gives scheduled work a draft model's tokens, or no draft if there are no pages for them."""
        work.draft, work.draft_source = tuple(draft), "model"
        if not self._reserve(work):
            work.draft = ()

    def _reserve(self, work: Work) -> bool:
        return not self.cache or self.cache.reserve(work.sequence.pages, work.start, work.stop + len(work.draft))


def _size(batch: Batch) -> int:
    return sum([work.stop - work.start + len(work.draft) for work in batch.values()])
