"""Decoding in which each choice goes its own way: greedy or sampled, with `n` and `best_of`."""

import math

import attrs
import torch

from configs.request import Priority
from llms.engine import drafting, rows
from llms.engine.drafting import Drafter
from llms.engine.jobs.base import Job, require_finite
from llms.engine.reply import Reply
from llms.engine.sampler import Sampler, uniform
from llms.engine.sequence import Sequence, Work

_LONGEST_REMEMBERED = 256


@attrs.frozen
class _Choice:
    index: int
    sampler: Sampler
    reply: Reply
    drafter: Drafter | None


class SamplingJob(Job):
    def start(self) -> None:
        super().start()
        self._choices: list[_Choice] = []
        self._live: dict[Sequence, _Choice] = {}
        task, cache = self.task, self._scheduler.cache
        self._speculates = task.speculation and cache is not None
        self._remembered: list[int] = []
        if cache and self._speculates and task.priority is Priority.KEYSTROKE and task.options.width == 1:
            # If the user typed the start of the last suggestion, the cache holds its rest. Otherwise the healed
            # word probably starts as it did.
            self._remembered = cache.continuation(task.salt, list(task.prompt), _LONGEST_REMEMBERED)
            if not self._tokenizer.join(self._remembered).startswith(self._tokenizer.join(task.taken_back)):
                self._remembered = list(task.taken_back[:-1])
            self._propose(self._sequences[0], None)

    def _advance(self, work: Work, logits: torch.Tensor, hidden: torch.Tensor | None) -> None:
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
                Drafter(self.task.prompt, options.greedy) if self._speculates else None,
            )
            for index in range(options.best_of or options.n)
        ]

    def _extend(self, sequence: Sequence, logits: torch.Tensor, draft: tuple[int, ...]) -> None:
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
                self._propose(sequence, choice.drafter)
                return
        del self._live[sequence]
        self._retire(sequence)
        self._report(choice)

    def _write(self, sequence: Sequence, choice: _Choice, row: torch.Tensor) -> None:
        reply, scores = choice.reply, self._adjust(row, sequence.tokens, choice.reply.length)
        if reply.owed:
            scores = self._agreeing(scores, row, reply.owed)
        token = choice.sampler.choose(
            scores, uniform(self.task.seed, choice.index, len(sequence.tokens) - len(self.task.prompt))
        )
        sequence.tokens.append(token)
        if choice.drafter:
            choice.drafter.observe(token)
        before = reply.length
        reply.add(self._describe(token, row), self._probability(token, row, reply.owed))
        self._completion_tokens += reply.length - before
        if self._meets_criteria(sequence.tokens, scores):
            reply.finish("stop")
        if len(sequence.tokens) >= self.task.max_length:
            reply.finish("length")

    def _probability(self, token: int, row: torch.Tensor, owed: bytes) -> float:
        """The model's own, among the tokens that start with what the user typed."""
        if not self.task.options.min_confidence:
            return 1.0
        if not owed:
            return math.exp(float(row[token]) - rows.log_sum_exp(row))
        rivals = row[self._tokenizer.starting_with(owed) or [token]]
        return math.exp(min(0.0, float(row[token] - rivals.logsumexp(0))))

    def _agreeing(self, scores: torch.Tensor, row: torch.Tensor, owed: bytes) -> torch.Tensor:
        """Leaves only the tokens that agree with what the user typed. If bans leave none of those, the bans yield."""
        allowed = torch.tensor(self._tokenizer.agreeing_with(owed), device=row.device)
        kept = torch.full_like(scores, -math.inf)
        kept[allowed] = scores[allowed] if scores[allowed].max() > -math.inf else row[allowed]
        return kept

    def _propose(self, sequence: Sequence, drafter: Drafter | None) -> None:
        written = sequence.tokens[len(self.task.prompt) :]
        if written and written != self._remembered[: len(written)]:
            self._remembered = []
        draft = self._remembered[len(written) :][: drafting.LONGEST] or (drafter.draft() if drafter else [])
        to_write = self.task.max_tokens + len(self.task.taken_back) - len(written)
        sequence.draft = draft[: max(0, min(to_write, self.task.max_length - len(sequence.tokens)) - 1)]

    def _report(self, choice: _Choice) -> None:
        if len(self._choices) == self.task.options.n:
            self._send(choice.index, choice.reply)
        elif not self.done and all(each.reply.finish_reason for each in self._choices):
            replies = sorted((each.reply for each in self._choices), key=lambda r: -r.total_logprob / max(r.length, 1))
            for index, reply in enumerate(replies[: self.task.options.n]):
                self._send(index, reply)
