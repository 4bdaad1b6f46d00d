"""A run of tokens that the model extends, and its part of a step."""

import operator
import sys
from collections.abc import Hashable, Iterable, Iterator

import attrs
from more_itertools import map_reduce, roundrobin

from configs.request import Owner, Priority
from llms.backends.base import Span
from llms.backends.sampling.sampler import Sampling
from llms.engine.pages import Page
from llms.engine.task import DraftSource


@attrs.frozen
class Stem:
    """A prompt without its last few tokens. Another that starts with it is the same prompt, edited or continued."""

    salt: Hashable
    tokens: list[int]


@attrs.define(eq=False)
class State:
    """Room for one of a hybrid's recurrent states."""

    number: int
    position: int = 0
    users: int = 0
    place: tuple[Hashable, tuple[int, ...]] | None = None
    """Where it is in the page tree, if it is a snapshot."""
    worth: int = 0
    """The snapshot with the least is evicted first: the number of its last request, less its purpose's handicap."""
    is_lasting: bool = False
    starts_answer: bool = False
    stem: Stem | None = None
    """That of the prompt which used it last."""


@attrs.frozen
class Purpose:
    """What a snapshot is taken for."""

    handicap: int
    """It is evicted as if it had last been used this many requests earlier."""
    is_lasting: bool
    """Otherwise it is dropped once its prompt has been edited or continued, and has no more need of it."""
    starts_answer: bool = False
    """The answer to a user's message starts here. It is kept through all of that answer's tool calls."""


@attrs.define(eq=False, kw_only=True)
class Sequence:
    id: int
    job: int
    """The number of the job that it belongs to. Jobs are numbered as they arrive."""
    tokens: list[int]
    logits_from: int
    """The first position whose logits are still wanted. The cache keeps no logits, so reuse stops here."""
    prompt_length: int = attrs.Factory(lambda self: len(self.tokens), takes_self=True)
    max_length: int = sys.maxsize
    salt: Hashable = ""
    priority: Priority = Priority.NORMAL
    owner: Owner = Owner()
    sampling: Sampling = attrs.Factory(Sampling)
    draft: tuple[int, ...] = ()
    """A guess at the next tokens, to check in the next step."""
    draft_chance: float = 0.0
    """That the draft's first token is right."""
    computed: int = 0
    """How many of the tokens are in the KV cache."""
    pages: list[Page] = attrs.Factory(list)
    sent_pages: list[Page] | None = None
    """The page table as the backend has it, or None if the backend does not know the sequence."""
    is_retired: bool = False

    state: State | None = None
    """A hybrid's, after the computed tokens. `snapshots`, `keeps_last_state` and `stem` are only for one too."""
    snapshots: dict[int, Purpose] = attrs.Factory(dict)
    """The positions at which to take one."""
    parts_at: int = 0
    """Where its tokens part from cached ones that it has to compute again."""
    keeps_last_state: bool = False
    stem: Stem | None = None

    last_step: int = 0
    """The number of the step that last ran it, or in which it arrived."""
    keystroke_steps: int = 0
    """How often it has gone first as a keystroke."""
    steps_passed_over: int = 0
    """How often it was the oldest of all, and still had to wait for pages."""

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def runnable(self) -> bool:
        """False while its next token is not known, as when a search waits for the sequence's siblings."""
        return self.logits_from < len(self.tokens)

    def send_changes(self, span: Span) -> None:
        """Adds the page table and the sampling options to its span, unless the backend has them."""
        if self.pages != self.sent_pages:
            self.sent_pages = list(self.pages)
            span.pages, span.sampling = [page.number for page in self.pages], self.sampling


@attrs.define(eq=False)
class Work:
    """One sequence's part of a step: its tokens from `start` to `stop`, and then a draft."""

    sequence: Sequence
    start: int
    stop: int
    reaches_end: bool
    """Whether the step gives the sequence a new token."""
    draft: tuple[int, ...] = ()
    draft_source: DraftSource = "text"


arrival = operator.attrgetter("job", "id")


def by_client(sequences: Iterable[Sequence]) -> Iterable[list[Sequence]]:
    return map_reduce(sequences, operator.attrgetter("owner.client")).values()


def by_request(sequences: Iterable[Sequence]) -> Iterable[list[Sequence]]:
    """The prompts that a client sent together count as one request."""
    return map_reduce(
        sequences, lambda each: (each.job,) if each.owner.request is None else each.owner.request
    ).values()


def round_robin(sequences: Iterable[Sequence]) -> Iterator[Sequence]:
    """One from each client, again and again, and within a client's one from each request."""
    return roundrobin(*(roundrobin(*by_request(own)) for own in by_client(sequences)))
