"""Decoding in which each choice goes its own way: greedy or sampled, with `n` and `best_of`."""

import functools
import itertools
import math
from collections.abc import Iterable

import attrs
from rapidfuzz.distance import LCSseq

from configs.request import Priority
from llms.engine.constraints import Constraint, new_constraint, restricted
from llms.engine.drafting import Drafter
from llms.engine.jobs.base import Job, require_finite
from llms.engine.queries import Draw
from llms.engine.reply import Reply
from llms.engine.rows import Row, Scores
from llms.engine.sampler import Sampler, uniform
from llms.engine.sequence import Sequence, Work

_LONGEST_REMEMBERED = 256


@attrs.frozen
class _Choice:
    index: int
    sampler: Sampler
    reply: Reply
    constraint: Constraint
    drafter: Drafter | None


class SamplingJob(Job):
    def start(self) -> None:
        super().start()
        self._choices: list[_Choice] = []
        self._live: dict[Sequence, _Choice] = {}
        self._speculates = self.task.speculation and self._scheduler.cache is not None
        self._remembered = self._last_suggestion() if self._speculates else []
        if self._speculates and self.task.options.width == 1:
            self._propose(self._sequences[0], self._new_drafter().draft())

    def _last_suggestion(self) -> list[int]:
        """If the user typed its start, the cache holds its rest. Or else the healed word probably starts as it did."""
        task, cache = self.task, self._scheduler.cache
        if not cache or task.priority is not Priority.KEYSTROKE or task.options.width > 1:
            return []
        rest = cache.continuation(task.salt, list(task.prompt), _LONGEST_REMEMBERED)
        agrees = self._tokenizer.join(rest).startswith(self._tokenizer.join(task.taken_back))
        return rest if agrees else list(task.taken_back[:-1])

    def _new_drafter(self) -> Drafter:
        task = self.task
        return Drafter(task.prompt[task.placeholders :], task.options.greedy, task.prediction, self._remembered)

    @functools.cached_property
    def _device_sampler(self) -> Sampler:
        """One serves all choices, since a sampler with a state stays on the host."""
        return Sampler(self.task.options)

    @property
    def needs_whole_rows(self) -> bool:
        task = self.task
        return bool(task.grammar or task.logits_processors or task.stopping_criteria or self._device_sampler.needs_host)

    def _draws(self, work: Work) -> list[list[Draw]]:
        """A draft's row is used only if the draft is right up to there, so its history is known beforehand."""
        if self.needs_whole_rows or not self.task.max_tokens:
            return super()._draws(work)
        task, tokens = self.task, work.sequence.tokens
        if choice := self._live.get(work.sequence):
            indexes, new, owed = [choice.index], choice.reply.length, choice.reply.owed
        else:
            indexes, new, owed = list(range(task.options.width)), 0, self._tokenizer.join(task.taken_back)
        draws = []
        for offset in range(1 + len(work.draft)):
            if offset:
                length = len(self._tokenizer.token_bytes(work.draft[offset - 1]))
                new, owed = new + (not owed or length > len(owed)), owed[length:]
            edits = self._adjust.edits(tokens, new, work.draft[:offset])
            quantiles = {} if owed else {index: self._quantile(index, len(tokens) + offset) for index in indexes}
            draws.append([Draw(index, self._device_sampler, quantile, edits) for index, quantile in quantiles.items()])
        return draws

    def _quantile(self, choice: int, position: int) -> float:
        return uniform(self.task.seed, choice, position - len(self.task.prompt))

    def _advance(self, work: Work, logits: list[Row], hidden: Scores | None) -> None:
        sequences = [work.sequence]
        if not self._choices:
            # The prompt is prefilled once, and its last row serves every choice.
            self._open_choices()
            sequences += [self._fork(work.sequence) for _ in self._choices[1:]]
            self._live = dict(zip(sequences, self._choices, strict=True))
        for sequence in sequences:
            if not self.done:  # with no tokens to write, the first choice of a `best_of` already ends the job
                self._extend(sequence, logits, work.draft)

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
                Sampler(options),
                self._new_reply(),
                new_constraint(self.task, self._tokenizer),
                self._new_drafter() if self._speculates else None,
            )
            for index in range(options.best_of or options.n)
        ]

    def _extend(self, sequence: Sequence, logits: list[Row], draft: tuple[int, ...]) -> None:
        """Writes one token, and one more for each token of the draft that turns out right."""
        choice = self._live[sequence]
        for index, guess in enumerate((*draft, None)):
            if choice.reply.finish_reason:
                break
            if index:
                require_finite(logits[index])
                self._scheduler.record(sequence, len(sequence.tokens))
                sequence.logits_from = len(sequence.tokens)
            self._write(sequence, choice, logits[index])
            if choice.reply.finish_reason:
                break
            self._report(choice)
            if sequence.tokens[-1] != guess:
                self._propose(sequence, choice.constraint.improve(choice.drafter.draft()) if choice.drafter else [])
                return
        del self._live[sequence]
        self._count_predicted(sequence)
        self._retire(sequence)
        self._report(choice)

    def _write(self, sequence: Sequence, choice: _Choice, row: Row) -> None:
        reply, scores = choice.reply, row
        if (token := row.drawn.get(choice.index)) is None:
            scores = self._adjust(row, sequence.tokens, reply.length)
            if choice.constraint.is_active:
                scores = restricted(scores, row, choice.constraint.ceilings())
            token = choice.sampler.choose(scores, self._quantile(choice.index, len(sequence.tokens)))
        sequence.tokens.append(token)
        choice.constraint.accept(token)
        if choice.drafter:
            choice.drafter.observe(token)
        before = reply.length
        reply.add(self._describe(token, row), self._probability(token, row, reply.owed))
        self._completion_tokens += reply.length - before
        if self._meets_criteria(sequence.tokens, scores) or choice.constraint.has_ended:
            reply.finish("stop")
        if len(sequence.tokens) >= self.task.max_length:
            reply.finish("length")

    def _probability(self, token: int, row: Row, owed: bytes) -> float:
        """The model's own, among the tokens that start with what the user typed."""
        if not self.task.options.min_confidence:
            return 1.0
        if not owed:
            return math.exp(row.logprob(token))
        rivals = Row(row.values[self._tokenizer.starting_with(owed) or [token]])
        return math.exp(min(0.0, float(row.values[token]) - rivals.normaliser))

    def _propose(self, sequence: Sequence, draft: list[int]) -> None:
        to_write = self.task.max_tokens + len(self.task.taken_back) - (len(sequence.tokens) - len(self.task.prompt))
        room = max(0, min(to_write, self.task.max_length - len(sequence.tokens)) - 1)
        sequence.draft = draft[:room]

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
        tokens, owed = list(tokens), len(self._tokenizer.join(self.task.taken_back))
        ends = itertools.accumulate(len(self._tokenizer.token_bytes(token)) for token in tokens)
        return [token for token, end in zip(tokens, ends, strict=True) if end > owed]

    def _report(self, choice: _Choice) -> None:
        if len(self._choices) == self.task.options.n:
            self._send(choice.index, choice.reply)
        elif not self.done and all(each.reply.finish_reason for each in self._choices):
            replies = sorted((each.reply for each in self._choices), key=lambda r: -r.total_logprob / max(r.length, 1))
            for index, reply in enumerate(replies[: self.task.options.n]):
                self._send(index, reply)
