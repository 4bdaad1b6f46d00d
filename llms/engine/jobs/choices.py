"""Decoding in which each choice goes its own way: greedy or sampled, with `n` and `best_of`."""

import itertools
import math
from collections.abc import Collection, Iterable

import attrs
from rapidfuzz.distance import LCSseq

from configs.request import Priority
from llms.backends.base import Span
from llms.backends.native.arrays import HOST, Logits
from llms.backends.sampling import sampler
from llms.backends.sampling.sampler import Draws, Edit, Sample, Scores
from llms.engine.constraints import Constraint, new_constraint, restricted
from llms.engine.drafting import Drafter
from llms.engine.jobs.base import Job, checked, whole_row
from llms.engine.reply import Reply
from llms.engine.sequence import Sequence, Work

_LONGEST_REMEMBERED = 256


@attrs.define
class _Choice:
    index: int
    reply: Reply
    constraint: Constraint
    drafter: Drafter | None
    most_bits: float
    """Mirostat's state: the highest surprisal that the next token may have."""
    needs_logits: bool = False


class SamplingJob(Job):
    def start(self) -> None:
        super().start()
        self._choices: list[_Choice] = []
        self._live: dict[Sequence, _Choice] = {}
        self._is_keystroke = self.task.priority is Priority.KEYSTROKE
        self._speculates = self.task.speculation and self._scheduler.cache is not None
        self._remembered = self._last_suggestion() if self._speculates else []
        if self._speculates and self.task.options.width == 1:
            self._sequences[0].draft = tuple(self._new_drafter().draft()[: self._room(self._sequences[0])])

    def _last_suggestion(self) -> list[int]:
        """The rest of the last suggestion, if the user has typed its start. Otherwise the healed word's own start."""
        task, cache = self.task, self._scheduler.cache
        if not cache or not self._is_keystroke or task.options.width > 1:
            return []
        rest = cache.continuation(task.salt, list(task.prompt), _LONGEST_REMEMBERED)
        agrees = self._tokenizer.join(rest).startswith(self._tokenizer.join(task.taken_back))
        return rest if agrees else list(task.taken_back[:-1])

    def _new_drafter(self) -> Drafter:
        task = self.task
        return Drafter(task.prompt[task.placeholders :], task.options.greedy, task.prediction, self._remembered)

    def _needs_logits(self, constraint: Constraint | None) -> bool:
        """Whether the next token must be chosen here, since the backend does not know enough."""
        task = self.task
        is_constrained = constraint.is_active if constraint else task.grammar or task.taken_back
        is_shared = not constraint and task.options.width > 1  # the prompt's last logits serve every choice
        return bool(task.hooks or task.options.mirostat_mode or is_constrained or is_shared)

    def _ask_for_tokens(self, work: Work, span: Span) -> None:
        """A draft's sample is used only if the draft is right up to there, so its penalties are known beforehand."""
        choice = self._live.get(work.sequence)
        span.wants_logits = choice.needs_logits if choice else self._needs_logits(None)
        if self._penalties.are_on and not span.wants_logits:
            span.edits = [self.edits_after(work.sequence, work.draft[:n]) for n in range(1 + len(work.draft))]

    def edits_after(self, sequence: Sequence, draft: Collection[int]) -> list[Edit]:
        if not self._penalties.are_on:
            return []
        choice = self._live.get(sequence)
        new = len(sequence.tokens) - len(self.task.prompt) - (choice.reply.retyped_count if choice else 0)
        return self._penalties.edits(sequence.tokens, new + len(draft), draft)

    def room_for_draft(self, sequence: Sequence) -> int:
        return self._room(sequence) if self._speculates and sequence in self._live else 0

    def may_draft(self, sequence: Sequence, draft: list[int]) -> bool:
        return draft[-1] not in self.task.stop_ids and self._live[sequence].constraint.improve(draft) == draft

    def is_plain(self, work: Work) -> bool:
        choice, is_decoding = self._live.get(work.sequence), work.reaches_end and work.stop - work.start == 1
        has_draft = work.sequence.draft or work.draft
        return is_decoding and choice is not None and not choice.needs_logits and not has_draft

    def _advance(self, work: Work, samples: list[Sample]) -> None:
        if self._choices:
            self._extend(work.sequence, work, samples)
            return
        self._open_choices()
        self._live = {work.sequence: self._choices[0]}
        for choice in self._choices[1:]:
            fork = self._fork(work.sequence)
            fork.sampling, self._live[fork] = attrs.evolve(self._sampling, choice=choice.index), choice
        for sequence in list(self._live):
            if not self.done:  # with no tokens to write, the first choice of a `best_of` already ends the job
                self._extend(sequence, work, samples)

    def finish_early(self) -> None:
        if not self._choices:
            self._open_choices()
        for sequence in self._live:
            self._count_predicted(sequence)
        for choice in self._choices:
            if not self._live or choice in self._live.values():
                choice.reply.finish("length")
                self._report(choice)

    def _open_choices(self) -> None:
        options = self.task.options
        self._choices = [
            _Choice(
                index,
                self._new_reply(),
                new_constraint(self.task, self._tokenizer),
                self._new_drafter() if self._speculates else None,
                most_bits=2 * options.mirostat_tau,
            )
            for index in range(options.best_of or options.n)
        ]

    def _extend(self, sequence: Sequence, work: Work, samples: list[Sample]) -> None:
        """Writes one token, and one more for each token of the draft that turns out right."""
        choice, accepted = self._live[sequence], 0
        del sequence.tokens[work.stop :]  # the engine may have put the token there already, to schedule ahead
        while not choice.reply.finish_reason:
            self._write(sequence, choice, samples[accepted])
            is_right = accepted < len(work.draft) and sequence.tokens[-1] == work.draft[accepted]
            if work.draft and (choice.reply.finish_reason or not is_right):
                self._draft_tokens[work.draft_source, "accepted"] += accepted + is_right
                self._draft_tokens[work.draft_source, "rejected"] += len(work.draft) - accepted - is_right
            if choice.reply.finish_reason:
                break
            self._report(choice)
            # A keystroke often has a step to itself.
            drafter = choice.drafter if self._scheduler.has_room_for_drafts or self._is_keystroke else None
            if drafter:
                drafter.observe(sequence.tokens[self.task.placeholders + drafter.length :])
            if not is_right:
                sequence.draft = self._look_up(sequence, drafter, choice.constraint) if drafter else ()
                return
            self._scheduler.record(sequence, len(sequence.tokens))
            accepted += 1
        del self._live[sequence]
        self._count_predicted(sequence)
        self._retire(sequence)
        self._report(choice)

    def _write(self, sequence: Sequence, choice: _Choice, sample: Sample) -> None:
        if sample.logits is None:
            self._append(sequence, choice.reply, sample, sample.logprob)
            return
        logits, reply, constraint = whole_row(sample), choice.reply, choice.constraint
        scores = self._scores(logits.values, sequence.tokens, reply.length)
        if constraint.is_active:
            scores = restricted(scores, logits.values, constraint.mask())
        sample = logits.score(self._choose(scores, sequence, choice), self._sampling.logprobs)
        constraint.accept(sample.token)
        choice.needs_logits = self._needs_logits(constraint)
        logprob = self._logprob_given_typed(logits, sample, reply.to_retype)
        is_last = constraint.has_ended
        if self.task.hooks and not is_last:
            is_last = self._meets_criteria([*sequence.tokens, sample.token], scores)
        self._append(sequence, reply, sample, logprob, is_last)

    def _append(
        self, sequence: Sequence, reply: Reply, sample: Sample, logprob: float | None, is_last: bool = False
    ) -> None:
        """`logprob` is what the token counts for against `min_confidence`."""
        sequence.tokens.append(checked(sample.token))
        before = reply.length
        reply.add(self._describe(sample), math.exp(logprob) if logprob else 1.0)
        self._completion_tokens += reply.length - before
        if is_last or len(sequence.tokens) >= self.task.max_length:
            reply.finish("stop" if is_last else "length")

    def _choose(self, scores: Scores, sequence: Sequence, choice: _Choice) -> int:
        options, sampling = self.task.options, sequence.sampling
        if uses_mirostat := options.mirostat_mode and not options.greedy:
            sampling = attrs.evolve(sampling, cutoffs={"epsilon_cutoff": 2.0 ** -max(choice.most_bits, 0)})
        token = checked(int(sampler.choose(HOST, scores[None], Draws([sampling], [len(sequence.tokens)]))[0, 0]))
        if uses_mirostat:
            _, p = sampler.distribution(HOST, scores[None], [sampling])
            choice.most_bits -= options.mirostat_eta * (-math.log2(p[0, token]) - options.mirostat_tau)
        return token

    def _logprob_given_typed(self, logits: Logits, sample: Sample, typed: bytes) -> float | None:
        """For `min_confidence`: while healing, the token competes only with those that start with what was typed."""
        if not (typed and self.task.options.min_confidence):
            return sample.logprob
        rivals = Logits(logits.values[self._tokenizer.starting_with(typed) or [sample.token]])
        return min(0.0, float(logits.values[sample.token]) - rivals.normaliser)

    def _look_up(self, sequence: Sequence, drafter: Drafter, constraint: Constraint) -> tuple[int, ...]:
        found = drafter.draft()
        if not (draft := constraint.improve(found)):
            return ()
        sequence.draft_chance = drafter.chance if draft[:1] == found[:1] else 1.0  # a grammar forces it
        return tuple(draft[: self._room(sequence)])

    def _room(self, sequence: Sequence) -> int:
        """The longest draft that the reply still has room for."""
        to_write = self.task.max_tokens + len(self.task.taken_back) - (len(sequence.tokens) - len(self.task.prompt))
        return max(0, min(to_write, self.task.max_length - len(sequence.tokens)) - 1)

    def _count_predicted(self, sequence: Sequence) -> None:
        """By the texts alone, so the counts do not depend on which drafts a step had room for."""
        if self.task.reports_prediction:
            predicted, written = map(
                self._after_healing, (self.task.prediction, sequence.tokens[len(self.task.prompt) :])
            )
            shared = LCSseq.similarity(predicted, written)
            self._accepted_predictions += shared
            self._rejected_predictions += len(predicted) - shared

    def _after_healing(self, tokens: Iterable[int]) -> list[int]:
        """Without those that only write again what was taken back."""
        tokens, retyped = list(tokens), len(self._tokenizer.join(self.task.taken_back))
        ends = itertools.accumulate(len(self._tokenizer.token_bytes(token)) for token in tokens)
        return [token for token, end in zip(tokens, ends, strict=True) if end > retyped]

    def _report(self, choice: _Choice) -> None:
        if len(self._choices) == self.task.options.n:
            self._send(choice.index, choice.reply)
        elif not self.done and all(each.reply.finish_reason for each in self._choices):
            replies = sorted((each.reply for each in self._choices), key=lambda r: -r.total_logprob / max(r.length, 1))
            for index, reply in enumerate(replies[: self.task.options.n]):
                self._send(index, reply)
