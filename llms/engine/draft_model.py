"""Drafts that a smaller model writes. It holds no tensors.

The draft model has its own scheduler and pages, in which a *shadow* follows each sequence that it drafts for. A shadow
samples with its sequence's options and random numbers, so where the two models agree they draw the same token.
"""

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import attrs
from rapidfuzz.distance import Prefix

from configs.request import Priority
from llms.backends.base import Backend, BackendLostError, Span
from llms.backends.sampling.sampler import Sample
from llms.engine.draft_control import LONGEST, DraftControl, Outlook
from llms.engine.jobs.base import Job
from llms.engine.scheduler import Scheduler
from llms.engine.sequence import Sequence, Work
from llms.text.tokenizer import Tokenizer

logger = logging.getLogger("tabstop")


@attrs.define(eq=False)
class _Follower:
    """What the draft model has for one of the target's sequences."""

    sequence: Sequence
    job: Job
    cached: int
    """How many of its tokens were in the draft model's cache when it began to decode."""
    shadow: Sequence | None = None
    guesses: list[Sample] = attrs.Factory(list)
    """For the tokens after the shadow's. All but the last are in its pages, though not yet recorded there."""
    is_probe: bool = False
    room: int = 0
    """How many more tokens its reply could take from a draft."""
    draft: list[int] = attrs.Factory(list)
    chance: float = 1.0
    """That all of `draft` is right."""

    @property
    def is_greedy(self) -> bool:
        return not self.sequence.sampling.temperature

    @property
    def behind(self) -> int:
        return len(self.sequence.tokens) - max(self.cached, self.shadow.computed if self.shadow else 0)


class DraftModel:
    """The engine calls `add_drafts` before it launches a step, `observe_step` when that is over, and then `settle`."""

    def __init__(self, backend: Backend, target: Backend, tokenizer: Tokenizer) -> None:
        backend.vocabulary_size = tokenizer.size
        self.backend, self.scheduler, self.control = backend, Scheduler(backend), DraftControl(target.cheap_tokens)
        self.clock: Callable[[], float] = time.perf_counter
        self._markers = tokenizer.special_ids
        self._followers: dict[Sequence, _Follower] = {}
        self._launched_at = 0.0
        self._has_failed = False

    def add_drafts(self, batch: list[Work], target: Scheduler, jobs: Mapping[int, Job]) -> None:
        """Gives drafts to the step's sequences where that pays, in place of any that are less likely to be right."""
        if target.has_room_for_drafts and self.control.target.is_measured and not self._has_failed:
            try:
                self.settle()
                self._add_drafts(batch, target, jobs)
            except BackendLostError:
                raise
            except Exception:  # no reply needs a draft
                logger.exception("The draft model failed, and is not used until the model is loaded again.")
                self._has_failed = True
                self._followers.clear()
        self._launched_at = self.clock()

    def observe_step(self, batch: list[Work]) -> None:
        rows = sum([work.stop - work.start + len(work.draft) for work in batch])
        is_decoding = all(work.stop - work.start == 1 for work in batch)
        self.control.observe_target(rows, self.clock() - self._launched_at, is_decoding)

    def settle(self) -> None:
        """Scores the guesses whose true tokens are known by now, and forgets the sequences that have ended."""
        for sequence, follower in list(self._followers.items()):
            if follower.guesses and follower.shadow and len(sequence.tokens) > len(follower.shadow.tokens):
                self._score(follower, follower.shadow)
            if sequence.is_retired:
                task = follower.job.task
                self.control.observe_reply(task.priority, len(sequence.tokens) - len(task.prompt))
                del self._followers[sequence]
                if follower.shadow:
                    self.scheduler.retire(follower.shadow)

    def _score(self, follower: _Follower, shadow: Sequence) -> None:
        guesses, follower.guesses = follower.guesses, []
        written = follower.sequence.tokens[len(shadow.tokens) :]
        right = Prefix.similarity([guess.token for guess in guesses], written)
        for place, guess in enumerate(guesses[: min(right + 1, len(written))]):
            self.control.observe_guess(follower.is_greedy, guess.logprob or 0.0, place < right)
        if follower.is_probe and right:
            self.control.reward_probe(follower.is_greedy)
        # A hybrid's guesses left its state alone, and an MTP head's lacked the true hidden states, so they run again.
        may_keep = not (self.scheduler.snapshots or self.backend.reads_target)
        kept = min(right, len(guesses) - 1, len(written) - 1)
        if kept and may_keep and shadow.computed == len(shadow.tokens):
            shadow.tokens += written[:kept]
            self.scheduler.record(shadow, len(shadow.tokens))

    # Choosing whom to draft for

    def _add_drafts(self, batch: list[Work], target: Scheduler, jobs: Mapping[int, Job]) -> None:
        control = self.control
        works = {follower: work for work in batch if (follower := self._candidate(work, jobs[work.sequence.job]))}
        if len(self._followers) > 1:
            works = {follower: works[follower] for follower in self._fitting() if follower in works}
        replaced = sum(len(work.draft) for work in works.values())
        rows = sum(work.stop - work.start + len(work.draft) for work in batch) - replaced
        room = min(target.most_rows_with_drafts(len(batch), rows) - rows, self.backend.step_tokens)
        if room <= 0 or not works:
            return
        followers = list(works)[:room]
        rate = statistics.fmean(control.rate(each.is_greedy) for each in followers)
        outlook = control.outlook(rate, rows, len(batch), len(followers), room)
        if chosen := [each for each in followers if self._pays(each, outlook)]:
            # The others keep the drafts that they have.
            room -= sum(len(work.draft) for each, work in works.items() if each not in chosen)
            self._draft(chosen, outlook, room)
            room -= sum(len(each.draft) for each in chosen)
            for follower in chosen:
                # While its prompt is still being prefilled, it too keeps the draft that it has.
                if follower.guesses or (room := room - len(works[follower].draft)) < 0:
                    target.replace_draft(works[follower], follower.draft)
        elif control.may_probe((nearest := min(followers, key=lambda each: each.behind)).behind):
            began, nearest.is_probe = self.clock(), True
            if self._catch_up([nearest]) and not replaced and (token := nearest.guesses[0].token) >= 0:
                target.replace_draft(works[nearest], [token])
            control.observe_probe(self.clock() - began)

    def _fitting(self) -> Iterator[_Follower]:
        """The oldest that the cache holds together. More would preempt each other, and be prefilled again and again."""
        pages = self.backend.page_count
        for follower in itertools.islice(self._followers.values(), self.backend.max_sequences):
            if (needed := -(-(len(follower.sequence.tokens) + LONGEST) // self.backend.page_size)) <= pages:
                pages -= needed
                yield follower

    def _candidate(self, work: Work, job: Job) -> _Follower | None:
        sequence, task = work.sequence, job.task
        if work.stop - work.start > 1 or not work.reaches_end or task.priority is Priority.IDLE or task.placeholders:
            return None
        if (room := min(job.room_for_draft(sequence), self.backend.context_length - len(sequence.tokens))) <= 0:
            return None
        if (follower := self._followers.get(sequence)) is None:
            cached = self.scheduler.cached_length(sequence.salt, sequence.tokens[:-1])
            follower = self._followers[sequence] = _Follower(sequence, job, cached)
        follower.room, follower.draft, follower.chance, follower.is_probe = room, [], 1.0, False
        # A draft that is looked up costs nothing to make.
        return None if work.draft and sequence.draft_chance >= self.control.rate(follower.is_greedy) else follower

    def _pays(self, follower: _Follower, outlook: Outlook) -> bool:
        task = follower.job.task
        written = len(follower.sequence.tokens) - len(task.prompt)
        return self.control.is_worth_catching_up(outlook, follower.behind, task.priority, written, follower.room)

    # Running the draft model

    def _draft(self, followers: list[_Follower], outlook: Outlook, room: int) -> None:
        control, live = self.control, self._catch_up(followers)
        while live:
            going_on = []
            for follower in live:
                guess = follower.guesses[-1]
                longer = [*follower.draft, guess.token]
                if room <= 0 or guess.token < 0 or not follower.job.may_draft(follower.sequence, longer):
                    continue
                follower.chance *= control.chance(follower.is_greedy, guess.logprob or 0.0)
                if control.is_worth_checking(outlook, follower.chance):
                    follower.draft, room = longer, room - 1
                    going_on.append(follower)
            chances = {each: each.chance * control.rate(each.is_greedy) for each in going_on}
            live = [each for each in going_on if control.is_worth_checking(outlook, chances[each])]
            live = [each for each in live if len(each.draft) < min(each.room, LONGEST)][: max(0, room)]
            live = self._guess(live) if control.is_worth_guessing(outlook, [chances[each] for each in live]) else []

    def _catch_up(self, followers: list[_Follower]) -> list[_Follower]:
        """Runs one step of the tokens that the shadows lack. Returns those that have caught up, each with one guess."""
        by_shadow = {self._wake(follower): follower for follower in followers}
        batch = self.scheduler.schedule()
        spans = [self._span(by_shadow[work.sequence], work.start, work.stop, work.reaches_end) for work in batch]
        if self.scheduler.snapshots:
            self.scheduler.snapshots.assign(batch, spans)
        results = self._run(spans)
        for work, samples in zip(batch, results, strict=True):
            self.scheduler.record(work.sequence, work.stop)
            by_shadow[work.sequence].guesses = samples
        for shadow in by_shadow:
            shadow.logits_from = len(shadow.tokens)  # it rests until it is woken again
        return [follower for follower in followers if follower.guesses]

    def _wake(self, follower: _Follower) -> Sequence:
        sequence, shadow = follower.sequence, follower.shadow
        if shadow and shadow.computed >= len(sequence.tokens):  # the target's step failed, and is being repeated
            self.scheduler.retire(shadow)
            shadow = None
        if shadow is None:
            shadow = follower.shadow = self.scheduler.add(
                job=sequence.job,
                tokens=list(sequence.tokens),
                logits_from=0,
                max_length=min(sequence.max_length, self.backend.context_length),
                salt=sequence.salt,
                owner=sequence.owner,
                sampling=attrs.evolve(sequence.sampling, logprobs=0),
            )
            if self.scheduler.snapshots:
                self.scheduler.snapshots.plan(shadow, follower.job.task, self._markers)
        shadow.tokens += sequence.tokens[len(shadow.tokens) :]
        shadow.logits_from, follower.guesses, follower.cached = len(shadow.tokens) - 1, [], 0
        return shadow

    def _guess(self, followers: list[_Follower]) -> list[_Follower]:
        """Gives each one more guess, and returns those that had the pages for it."""
        assert self.scheduler.cache
        going_on, spans = [], []
        for follower in followers:
            shadow = follower.shadow
            assert shadow
            stop = shadow.computed + len(follower.draft)
            if self.scheduler.cache.reserve(shadow.pages, shadow.computed, stop):
                # A hybrid's state stays where the draft begins, so each step runs the whole draft.
                span = self._span(follower, shadow.computed if shadow.state else stop - 1, stop, True)
                span.source_state = shadow.state.number if shadow.state else 0
                going_on.append(follower)
                spans.append(span)
        for follower, samples in zip(going_on, self._run(spans), strict=True):
            follower.guesses += samples
        return going_on

    def _span(self, follower: _Follower, start: int, stop: int, wants_guess: bool) -> Span:
        shadow = follower.shadow
        assert shadow
        known = len(shadow.tokens)
        tokens = shadow.tokens[start:stop] if start < known else follower.draft[start - known : stop - known]
        span = Span(shadow.id, tokens, start, wanted=int(wants_guess))
        shadow.send_changes(span)
        if self.backend.reads_target and start < known:
            span.target_pages = [page.number for page in follower.sequence.pages]
        if wants_guess and (edits := follower.job.edits_after(follower.sequence, follower.draft)):
            span.edits = [edits]
        return span

    def _run(self, spans: list[Span]) -> list[list[Sample]]:
        if not spans:
            return []
        began = self.clock()
        self.backend.launch(spans)
        results = self.backend.collect()
        self.control.observe_draft(sum([len(span.tokens) for span in spans]), self.clock() - began)
        return results
