"""What every way of decoding shares: the prompt, logprobs, usage and events."""

import abc
import collections
import math
import time
from collections.abc import Collection

import attrs

from configs.errors import GenerationError, InvalidValueError
from llms.backends.base import Span
from llms.backends.native.arrays import HOST, Logits
from llms.backends.sampling import sampler
from llms.backends.sampling.sampler import ALL_BANNED, NOT_FINITE, Edit, Sample, Sampling, Scores
from llms.engine.penalties import Penalties
from llms.engine.reply import Echo, Reply
from llms.engine.scheduler import Scheduler
from llms.engine.sequence import Sequence, Work
from llms.engine.task import Deliver, DraftSource, FinishReason, Task, Token, Usage
from llms.text.tokenizer import Tokenizer


class Job(abc.ABC):
    """A task while the engine runs it. Only `cancel` and `usage` are for other threads."""

    wants_hidden = False

    def __init__(self, number: int, task: Task, scheduler: Scheduler, tokenizer: Tokenizer, deliver: Deliver) -> None:
        self.number, self.task = number, task
        self.cancelled = self.done = False
        self.deliver = deliver
        self._scheduler, self._tokenizer = scheduler, tokenizer
        self._penalties = Penalties(task)
        self._sampling = Sampling.of(task.options, task.seed, len(task.prompt))
        self._keeps_logprobs = task.options.logprobs is not None or (task.options.best_of or 0) > task.options.n
        self._sequences: list[Sequence] = []
        self._echo = Echo(task, tokenizer)
        is_scored = task.echo_from is not None and task.options.logprobs is not None
        # Nothing predicts a first token, so it has no logprob.
        self._next_scored = max(1, task.echo_from or 0) if is_scored else len(task.prompt)
        """The place of the next token of the prompt that needs a logprob."""
        self._unfinished = task.options.n
        self._prefill_reached = self._prefilled = self._completion_tokens = 0
        self._accepted_predictions = self._rejected_predictions = 0
        self._draft_tokens = collections.Counter[tuple[DraftSource, str]]()
        self._arrived = time.monotonic()
        self.deadline = math.inf if task.max_time is None else self._arrived + task.max_time
        self._first_token: float | None = None
        self._ended: float | None = None

    @abc.abstractmethod
    def _advance(self, work: Work, samples: list[Sample]) -> None:
        """Extends the reply. `samples` has one for the sequence's last token, and one for each token of its draft."""

    @abc.abstractmethod
    def finish_early(self) -> None:
        """Ends every choice where it stands, with `length`."""

    @property
    def usage(self) -> Usage:
        now = self._ended or time.monotonic()
        return Usage(
            prompt_tokens=len(self.task.encoder_ids or self.task.prompt),
            cached_tokens=max(0, self._prefill_reached - self._prefilled),
            completion_tokens=self._completion_tokens,
            seed=self.task.seed,
            wait=(self._first_token or now) - self._arrived,
            duration=now - self._arrived,
            accepted_prediction_tokens=self._accepted_predictions,
            rejected_prediction_tokens=self._rejected_predictions,
            draft_tokens=dict(self._draft_tokens),
        )

    def cancel(self) -> None:
        self.cancelled = True

    def time_out(self) -> None:
        # Scores for part of a prompt would pass for scores of the whole.
        if self._next_scored < len(self.task.prompt):
            raise InvalidValueError("max_time ran out before the prompt was scored.", "max_time")
        self.finish_early()

    def start(self) -> None:
        task = self.task
        sequence = self._scheduler.add(
            job=self.number,
            tokens=list(task.prompt),
            logits_from=0 if self.wants_hidden else self._next_scored - 1,
            max_length=min(task.max_length, len(task.prompt) + len(task.taken_back) + task.max_tokens),
            salt=task.salt,
            priority=task.priority,
            owner=task.owner,
            sampling=self._sampling,
        )
        self._sequences.append(sequence)
        if snapshots := self._scheduler.snapshots:
            snapshots.plan(sequence, task, self._tokenizer.special_ids)

    def span(self, work: Work) -> Span:
        """What the backend needs to know of one sequence's work."""
        sequence = work.sequence
        span = Span(sequence.id, sequence.tokens[work.start : work.stop], work.start)
        sequence.send_changes(span)
        if not self.is_plain(work) or self._penalties.are_on or self.task.encoder_ids:
            self._fill_in(span, work)
        return span

    def _fill_in(self, span: Span, work: Work) -> None:
        """Adds all that plain decoding can do without."""
        sequence, task = work.sequence, self.task
        span.tokens = [*span.tokens, *work.draft]
        span.wanted = max(0, work.stop - sequence.logits_from) + len(work.draft)
        span.scored = task.prompt[sequence.logits_from + 1 : work.stop + 1]
        span.wants_hidden, span.encoder_ids = self.wants_hidden, task.encoder_ids
        if task.embeddings is not None and task.encoder_ids:
            span.encoder_embeddings = task.embeddings
        elif task.embeddings is not None and work.start < task.placeholders:
            span.embeddings = task.embeddings[work.start : work.stop]
        if work.reaches_end:
            self._ask_for_tokens(work, span)

    def _ask_for_tokens(self, work: Work, span: Span) -> None:
        span.wants_logits = True

    def is_plain(self, work: Work) -> bool:
        """Whether the work gives its sequence just the token that the backend samples, with no draft to follow."""
        return False

    def room_for_draft(self, sequence: Sequence) -> int:
        """The most tokens that the sequence could take from a draft."""
        return 0

    def may_draft(self, sequence: Sequence, draft: list[int]) -> bool:
        """Whether the reply could go on after `draft`."""
        return False

    def edits_after(self, sequence: Sequence, draft: Collection[int]) -> list[Edit]:
        """The penalties for the token that follows the sequence and `draft`."""
        return []

    def accept(self, work: Work, samples: list[Sample]) -> None:
        """Takes one sequence's samples: first any inside the prompt, then its last token's, then its draft's."""
        if self._first_token is None:
            self._prefill_reached = work.stop
            self._prefilled += work.stop - work.start
            self._first_token = time.monotonic() if work.reaches_end else None
        if inside_prompt := len(samples) - len(work.draft) - work.reaches_end:
            self._accept_prompt(work.stop + len(work.draft) + 1 - len(samples), samples[:inside_prompt])
        if work.reaches_end:
            self._advance(work, samples[inside_prompt:])

    def close(self) -> None:
        self.done, self._ended = True, self._ended or time.monotonic()
        while self._sequences:
            self._scheduler.retire(self._sequences.pop())

    def _accept_prompt(self, first_position: int, samples: list[Sample]) -> None:
        for position, sample in enumerate(samples, first_position):
            checked(sample.token)
            if position == self._next_scored:
                self._echo_unscored()
                self._echo.add(self._describe(sample))
                self._next_scored += 1

    def _echo_unscored(self) -> None:
        if self.task.echo_from is not None and not self._echo.tokens:
            for token in self.task.prompt[self.task.echo_from : self._next_scored]:
                self._echo.add(self._describe(Sample(token)))

    def _describe(self, sample: Sample) -> Token:
        spell = self._tokenizer.token_bytes
        if not self._keeps_logprobs:
            return Token(sample.token, spell(sample.token))
        alternatives = tuple(Token(token, spell(token), logprob) for token, logprob in sample.alternatives)
        return Token(sample.token, spell(sample.token), sample.logprob, alternatives)

    def _scores(self, logits: Scores, tokens: list[int], new: int) -> Scores:
        """A whole row after the penalties and the logits processors. The last `new` tokens are the reply's."""
        if edits := self._penalties.edits(tokens, new):
            logits = sampler.apply_edits(HOST, logits[None], {0: edits})[0]
        return self.task.hooks.process(tokens[self.task.placeholders :], logits) if self.task.hooks else logits

    def _meets_criteria(self, tokens: list[int], scores: Scores) -> bool:
        return self.task.hooks is not None and self.task.hooks.should_stop(tokens[self.task.placeholders :], scores)

    def _fork(self, parent: Sequence) -> Sequence:
        self._sequences.append(self._scheduler.fork(parent))
        return self._sequences[-1]

    def _retire(self, sequence: Sequence) -> None:
        self._sequences.remove(sequence)
        self._scheduler.retire(sequence)

    def _new_reply(self) -> Reply:
        self._echo_unscored()
        return Reply(self.task, self._tokenizer, self._echo)

    def _send(self, index: int, reply: Reply, finish: FinishReason | None = None) -> None:
        if finish:
            reply.finish(finish)
        if (event := reply.take_event(index)) is None:
            return
        self._unfinished -= event.finish_reason is not None
        if not self._unfinished:
            self.close()
            event = attrs.evolve(event, usage=self.usage)
        self.deliver(event)


def checked(token: int) -> int:
    """Returns a sampled token. If the sampler gave an error's code in its place, raises that error."""
    if token == NOT_FINITE:
        raise GenerationError("The model's logits are not finite; try a wider precision, such as float32.")
    if token == ALL_BANNED:
        raise GenerationError("The request's options ban every token.")
    return token


def require_a_token(best_score: float) -> None:
    if best_score == -math.inf:
        checked(ALL_BANNED)


def whole_row(sample: Sample) -> Logits:
    """For a sample of a span that `wants_logits`."""
    checked(sample.token)
    assert sample.logits is not None
    return Logits(sample.logits)
