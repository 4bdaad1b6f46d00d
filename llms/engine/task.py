"""What goes into the engine, and what comes out."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from configs.generation import GenerationOptions
from configs.request import Owner, Passage, Priority
from llms.text.filters import TextFilter

if TYPE_CHECKING:
    from llguidance import LLMatcher

FinishReason = Literal["stop", "length", "tool_calls"]
DraftSource = Literal["text", "model"]


@attrs.frozen
class CompiledGrammar:
    matcher: LLMatcher
    """At its start. Each choice gets a copy."""
    end_ids: frozenset[int]
    option: str
    """The one that asked for it."""


class ScoreHooks(Protocol):
    """A request's logits processors and stopping criteria."""

    def process(self, tokens: list[int], scores: NDArray[np.float32]) -> NDArray[np.float32]: ...

    def should_stop(self, tokens: list[int], scores: NDArray[np.float32]) -> bool: ...


@attrs.frozen(kw_only=True)
class Task:
    """A request in tokens. Everything in it has been checked."""

    prompt: Sequence[int]
    options: GenerationOptions
    max_tokens: int
    seed: int
    encoder_ids: Sequence[int] | None = None
    embeddings: NDArray[np.float32] | None = attrs.field(default=None, eq=False)
    """One for each of `encoder_ids` if there are any, or else of `prompt`. Those ids are then only placeholders."""
    salt: Hashable = ""
    """Sequences share cached tokens only with the same salt."""
    stop_ids: frozenset[int] = frozenset()
    banned_ids: frozenset[int] = frozenset()
    bias: NDArray[np.float32] | None = None
    """An amount for each token. Tasks may share it."""
    grammar: CompiledGrammar | None = None
    shown_ids: frozenset[int] = frozenset()
    """Special tokens that stay in the text, for `event_parser`."""
    event_parser: Callable[[], Callable[[Event], Event]] | None = None
    """Makes a function that moves thinking and tool calls out of one stream's text."""
    echo_from: int | None = None
    """The reply starts with the prompt's tokens from here on."""
    first_offset: int = 0
    """Where the reply's text starts, counted from the start of the prompt."""
    starts_text: bool = False
    """No text comes before the reply's, so a space that the tokenizer implies there is dropped."""
    taken_back: Sequence[int] = ()
    """The prompt's last tokens, which healing removed. The reply must start with their bytes."""
    max_length: int = sys.maxsize
    """The most tokens in the prompt and the reply together."""
    truncated: bool = False
    passages: tuple[Passage, ...] = ()
    """Those of a repository that the prompt holds, the best first."""
    answers_user: bool = False
    """It is a chat whose last message is the user's. At the next such, a template may rewrite all that follows."""
    priority: Priority = Priority.NORMAL
    owner: Owner = Owner()
    speculation: bool = False
    prediction: Sequence[int] = ()
    """What the reply will probably be. It changes only the speed."""
    reports_prediction: bool = False
    """The client gave it, and is told how much of it was right."""
    next_prompts: Callable[[], Iterator[Task | None]] | None = None
    """Gives the prompts that later keystrokes will probably need, the soonest first. None is a pause in the search."""
    max_time: float | None = None
    filters: Callable[[], Sequence[TextFilter]] = tuple
    hooks: ScoreHooks | None = None

    @property
    def placeholders(self) -> int:
        """How many of a sequence's first tokens only stand for embeddings. Penalties, drafts and hooks skip them."""
        return 0 if self.embeddings is None or self.encoder_ids else len(self.embeddings)


# There is one of these and an `Event` for each token, and frozen classes are three times as slow to make.
@attrs.define(unsafe_hash=True)
class Token:
    id: int
    bytes: bytes
    logprob: float | None = None
    """The model's own, before any bias, penalty or temperature. None unless asked for, and for a first token."""
    alternatives: tuple[Token, ...] = ()
    """The likeliest tokens at this place, best first."""
    offset: int = 0
    """Characters from the start of the prompt."""

    @property
    def text(self) -> str:
        try:
            return self.bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes)


@attrs.frozen
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seed: int | None = None
    wait: float = 0.0
    """Seconds until the first token."""
    duration: float = 0.0
    accepted_prediction_tokens: int = 0
    """The tokens of the prediction that the reply has too, in the same order."""
    rejected_prediction_tokens: int = 0
    draft_tokens: Mapping[tuple[DraftSource, str], int] = attrs.field(factory=dict, eq=False, repr=False)
    """How many tokens of each source's drafts were `accepted`, and how many `rejected`."""

    @property
    def tokens_per_second(self) -> float:
        """After the first token."""
        writing = self.duration - self.wait
        return (self.completion_tokens - 1) / writing if self.completion_tokens > 1 and writing > 0 else 0.0


@attrs.frozen
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]


@attrs.frozen
class CallPart:
    """The next piece of a tool call's arguments, as JSON. Each call's parts come before those of the next call."""

    index: int
    id: str
    name: str
    arguments: str
    is_first: bool


@attrs.define(unsafe_hash=True)
class Event:
    """What is new in one choice. A choice's last event has its finish reason, and the very last has the usage."""

    index: int = 0
    text: str = ""
    tokens: tuple[Token, ...] = ()
    finish_reason: FinishReason | None = None
    stopped_by: int | str | None = None
    """The end token's id or the stop string, if one ended the choice."""
    usage: Usage | None = None
    retyped_ids: tuple[int, ...] = ()
    """Tokens before `tokens` that only wrote again what healing took back."""
    reasoning: str = ""
    """In a chat, the model's thinking. It is not in `text`."""
    tool_calls: tuple[ToolCall, ...] = ()
    """In a chat, on a choice's last event."""
    call_parts: tuple[CallPart, ...] = ()
    """The same calls as they are written. One that is cut off or broken never ends, and is not in `tool_calls`."""

    @property
    def written_ids(self) -> list[int]:
        return [*self.retyped_ids, *(token.id for token in self.tokens)]


@attrs.frozen
class Occupancy:
    """How full the engine is."""

    waiting_sequences: int = 0
    pages: int = 0
    pages_in_use: int = 0


Deliver = Callable[[Event | Exception], None]


@attrs.frozen(kw_only=True)
class PoolingTask(Task):
    answer_ids: tuple[int, ...] = ()
    """The vector is these tokens' logits at the prompt's end. Without any, it is the hidden state there."""


@attrs.define(kw_only=True)
class Pooled(Event):
    """A pooling task's only event."""

    vector: NDArray[np.float32]


def join_events(events: Sequence[Event]) -> list[Event]:
    """One event for each choice, in the order of their indexes."""
    choices: dict[int, list[Event]] = {}
    for event in events:
        choices.setdefault(event.index, []).append(event)
    return [
        attrs.evolve(
            parts[-1],
            text="".join(part.text for part in parts),
            reasoning="".join(part.reasoning for part in parts),
            tokens=tuple(token for part in parts for token in part.tokens),
            retyped_ids=tuple(token for part in parts for token in part.retyped_ids),
            call_parts=(),
        )
        for _, parts in sorted(choices.items())
    ]
