"""Decoding in which each choice goes its own way: greedy or sampled, with `n` and `best_of`."""

import attrs
import torch

from llms.engine.job import Job
from llms.engine.reply import Reply
from llms.engine.sampler import Sampler, uniform
from llms.engine.scheduler import Sequence, Work


@attrs.frozen
class _Choice:
    index: int
    sampler: Sampler
    reply: Reply


class SamplingJob(Job):
    def start(self) -> None:
        super().start()
        self._choices: list[_Choice] = []
        self._live: dict[Sequence, _Choice] = {}

    def _advance(self, work: Work, logits: torch.Tensor, hidden: torch.Tensor | None) -> None:
        if self._choices:
            self._extend(work.sequence, logits[0])
            return
        # The prompt is read once, and its last row serves every choice.
        self._open_choices()
        sequences = [work.sequence, *(self._fork(work.sequence) for _ in self._choices[1:])]
        self._live = dict(zip(sequences, self._choices, strict=True))
        for sequence in sequences:
            self._extend(sequence, logits[0])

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
            _Choice(index, Sampler(options), self._new_reply()) for index in range(options.best_of or options.n)
        ]

    def _extend(self, sequence: Sequence, row: torch.Tensor) -> None:
        choice = self._live[sequence]
        if not choice.reply.finish_reason:
            scores = self._adjust(row, sequence.tokens)
            luck = uniform(self.task.seed, choice.index, len(sequence.tokens) - len(self.task.prompt))
            sequence.tokens.append(choice.sampler.choose(scores, luck))
            self._written += 1
            choice.reply.add(self._describe(sequence.tokens[-1], row))
            if self._meets_criteria(sequence.tokens, scores):
                choice.reply.finish("stop")
        if choice.reply.finish_reason:
            del self._live[sequence]
            self._retire(sequence)
        self._report(choice)

    def _report(self, choice: _Choice) -> None:
        if len(self._choices) == self.task.options.n:
            self._send(choice.index, choice.reply)
        elif not self.done and all(each.reply.finish_reason for each in self._choices):
            replies = sorted((each.reply for each in self._choices), key=lambda r: -r.total_logprob / max(r.length, 1))
            for index, reply in enumerate(replies[: self.task.options.n]):
                self._send(index, reply)
