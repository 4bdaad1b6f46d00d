"""One choice on its way out: tokens become text, and the rules for ending are applied."""

from collections.abc import Sequence

import attrs

from llms.engine.task import Event, FinishReason, Task, Token
from llms.text.filters import StopStrings
from llms.text.pipeline import Piece, TextPipeline
from llms.text.tokenizer import Tokenizer


class Reply:
    def __init__(self, task: Task, tokenizer: Tokenizer, echoed: Sequence[Token] = ()) -> None:
        self._task = task
        self._hidden_ids = tokenizer.special_ids if task.options.skip_special_tokens else frozenset()
        self._drops_space = task.starts_text and tokenizer.adds_space
        self._offset = task.first_offset
        self._text: list[str] = []
        self._tokens: list[Token] = []
        self._retyped: list[int] = []
        self.owed = tokenizer.join(task.taken_back)
        """The bytes that healing took back, and that have not been written again yet."""
        self._stopped_by: int | str | None = None
        self.finish_reason: FinishReason | None = None
        self.length = 0
        self.total_logprob = 0.0

        echo = TextPipeline[Token]()
        for token in echoed:
            self._collect(echo.push(token, self._without_implied_space(token.bytes)))
        self._collect(echo.finish())
        self._pipeline = TextPipeline[Token](task.filters())
        if task.max_tokens == 0:
            self.finish("length")

    def add(self, token: Token) -> None:
        self.total_logprob += token.logprob or 0.0
        if owed := self.owed:
            self.owed = owed[len(token.bytes) :]
            if len(token.bytes) <= len(owed):
                self._retyped.append(token.id)
                return
            token = _without(token, owed)
        self.length += 1
        is_end = token.id in self._task.stop_ids
        data = b"" if is_end or token.id in self._hidden_ids else self._without_implied_space(token.bytes)
        self._collect(self._pipeline.push(token, data))
        if is_end or self._pipeline.ended_by:
            self._stopped_by = token.id if is_end else None
            self.finish("stop")
        elif self.length >= self._task.max_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if self.finish_reason:
            return
        self._collect(self._pipeline.finish())
        ended_by = self._pipeline.ended_by
        self.finish_reason = "stop" if ended_by else reason
        if isinstance(ended_by, StopStrings):
            self._stopped_by = ended_by.found

    def take_event(self, index: int) -> Event | None:
        """What has not gone out yet, if there is enough of it."""
        if not self.finish_reason and (not any(self._text) or self.length % self._task.options.stream_interval):
            return None
        event = Event(
            index,
            "".join(self._text),
            tuple(self._tokens),
            self.finish_reason,
            self._stopped_by,
            retyped_ids=tuple(self._retyped),
        )
        self._text, self._tokens, self._retyped = [], [], []
        return event

    def _collect(self, pieces: list[Piece[Token]]) -> None:
        for token, text in pieces:
            if token:
                self._tokens.append(attrs.evolve(token, offset=self._offset))
            self._text.append(text)
            self._offset += len(text)

    def _without_implied_space(self, data: bytes) -> bytes:
        drops, self._drops_space = self._drops_space, False
        return data.removeprefix(b" ") if drops else data


def _without(token: Token, typed: bytes) -> Token:
    """A token that straddles the cursor shows only its new part."""
    alternatives = tuple(_without(each, typed) for each in token.alternatives)
    return attrs.evolve(token, bytes=token.bytes.removeprefix(typed), alternatives=alternatives)
