"""What every way of decoding shares: the prompt, logprobs, usage and events."""

import abc
import time

import attrs

from configs.errors import GenerationError, InvalidValueError
from llms.engine.adjustments import Adjuster, hook_arguments
from llms.engine.queries import Draw, Query
from llms.engine.reply import Echo, Reply
from llms.engine.rows import Row, Scores
from llms.engine.scheduler import Scheduler
from llms.engine.sequence import Sequence, Work
from llms.engine.task import Deliver, FinishReason, Task, Token, Usage
from llms.text.tokenizer import Tokenizer


class Job(abc.ABC):
    """Only `cancel` and `usage` are for other threads."""

    wants_hidden = False

    def __init__(self, number: int, task: Task, scheduler: Scheduler, tokenizer: Tokenizer, deliver: Deliver) -> None:
        self.number, self.task = number, task
        self.cancelled = self.done = False
        self.deliver = deliver
        self._scheduler, self._tokenizer = scheduler, tokenizer
        self._adjust = Adjuster(task)
        self._sequences: list[Sequence] = []
        self._echo = Echo(task, tokenizer)
        is_scored = task.echo_from is not None and task.options.logprobs is not None
        # Nothing predicts a first token, so it has no logprob.
        self._next_scored = max(1, task.echo_from or 0) if is_scored else len(task.prompt)
        """The place of the next token of the prompt that needs a logprob."""
        self._unfinished = task.options.n
        self._prefill_reached = self._prefilled = self._completion_tokens = 0
        self._accepted_predictions = self._rejected_predictions = 0
        self._arrived = time.monotonic()
        self._first_token: float | None = None
        self._ended: float | None = None

    @abc.abstractmethod
    def _advance(self, work: Work, logits: list[Row], hidden: Scores | None) -> None:
        """Gets the rows after the sequence's last token, and after each token of its draft."""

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
        )

    @property
    def needs_whole_rows(self) -> bool:
        """Whether it takes the slower way on a device, where each of its rows is then copied to the host."""
        return True

    @property
    def is_overdue(self) -> bool:
        return self.task.max_time is not None and time.monotonic() - self._arrived >= self.task.max_time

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
            request=self.number,
            tokens=list(task.prompt),
            logits_from=0 if self.wants_hidden else self._next_scored - 1,
            max_length=min(task.max_length, len(task.prompt) + len(task.taken_back) + task.max_tokens),
            salt=task.salt,
            priority=task.priority,
            owner=task.owner,
        )
        self._sequences.append(sequence)

    def queries(self, work: Work) -> list[Query]:
        """What `accept` will ask of each of the work's rows."""
        sequence, best = work.sequence, self.task.options.logprobs or 0
        scored = self.task.prompt[sequence.logits_from + 1 : work.stop + 1]
        queries = [Query(best, token) for token in scored]
        if work.stop == len(sequence.tokens):
            queries += [Query(best, draws=draws) for draws in self._draws(work)]
        return queries

    def _draws(self, work: Work) -> list[list[Draw]]:
        """Those that a device can make from each of the rows that `_advance` will get."""
        return [[] for _ in range(1 + len(work.draft))]

    def accept(self, work: Work, logits: list[Row], hidden: Scores | None) -> None:
        """Takes one sequence's rows of a step: first any inside the prompt, then its last token's, then its draft's."""
        sequence = work.sequence
        self._scheduler.record(sequence, work.stop)
        if self._first_token is None:
            self._prefill_reached = work.stop
            self._prefilled += work.stop - work.start
        # A draft's rows are checked only if the draft turns out right.
        for row in range(len(logits) - len(work.draft)):
            require_finite(logits[row])

        inside_prompt = range(sequence.logits_from, min(work.stop, len(self.task.prompt) - 1))
        sequence.logits_from = max(sequence.logits_from, work.stop)
        if inside_prompt:
            self._accept_prompt_rows(inside_prompt, logits, hidden)
            logits = logits[len(inside_prompt) :]
            hidden = None if hidden is None else hidden[len(inside_prompt) :]

        if not sequence.remaining:
            self._first_token = self._first_token or time.monotonic()
            self._advance(work, logits, hidden)

    def close(self) -> None:
        self.done, self._ended = True, self._ended or time.monotonic()
        while self._sequences:
            self._scheduler.retire(self._sequences.pop())

    def _accept_prompt_rows(self, positions: range, logits: list[Row], hidden: Scores | None) -> None:
        for row, position in enumerate(positions):
            if position + 1 == self._next_scored:
                self._echo_unscored()
                self._echo.add(self._describe(self.task.prompt[position + 1], logits[row]))
                self._next_scored += 1

    def _echo_unscored(self) -> None:
        if self.task.echo_from is not None and not self._echo.tokens:
            for token in self.task.prompt[self.task.echo_from : self._next_scored]:
                self._echo.add(self._describe(token))

    def _describe(self, token: int, row: Row | None = None) -> Token:
        spell, options = self._tokenizer.token_bytes, self.task.options
        if row is None or (options.logprobs is None and (options.best_of or 0) <= options.n):
            return Token(token, spell(token))
        likeliest = zip(*row.best(options.logprobs), strict=True) if options.logprobs else ()
        alternatives = tuple(
            Token(int(each), spell(int(each)), float(logit) - row.normaliser) for each, logit in likeliest
        )
        return Token(token, spell(token), row.logprob(token), alternatives)

    def _meets_criteria(self, tokens: list[int], scores: Row) -> bool:
        return any(
            bool(criterion(*hook_arguments(self.task, tokens, scores))) for criterion in self.task.stopping_criteria
        )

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


def require_finite(row: Row) -> None:
    if not row.is_finite:
        raise GenerationError("The model's logits are not finite; try a wider precision, such as float32.")
