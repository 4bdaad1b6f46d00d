"""A run of tokens that the model extends, and the order in which sequences take turns."""

import operator
import sys
from collections.abc import Hashable, Iterable, Iterator

import attrs
from more_itertools import map_reduce, roundrobin

from configs.request import Owner, Priority
from llms.engine.pages import Page


@attrs.define(eq=False, kw_only=True)
class Sequence:
    id: int
    request: int
    """Requests are numbered as they arrive."""
    tokens: list[int]
    logits_from: int
    """The first position whose logits are still wanted. The cache keeps no logits, so reuse stops here."""
    max_length: int = sys.maxsize
    salt: Hashable = ""
    priority: Priority = Priority.NORMAL
    owner: Owner = Owner()
    draft: list[int] = attrs.Factory(list)
    """A guess at the next tokens, to check in the next step."""
    computed: int = 0
    pages: list[Page] = attrs.Factory(list)

    last_step: int = 0
    """The number of the step that last ran it, or in which it arrived."""
    steps_in_front: int = 0
    """How often it has gone first as a keystroke."""
    steps_passed_over: int = 0
    """How often it was the oldest of all, and still had to wait for pages."""

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def runnable(self) -> bool:
        """False while a search waits for the sequence's siblings."""
        return self.logits_from < len(self.tokens)

    @property
    def call(self) -> Hashable:
        return (self.request,) if self.owner.call is None else self.owner.call


@attrs.frozen
class Work:
    """One sequence's part of a step."""

    sequence: Sequence
    start: int
    stop: int
    draft: tuple[int, ...] = ()

    @property
    def rows(self) -> int:
        return self.stop - self.start + len(self.draft)


arrival = operator.attrgetter("request", "id")


def by_key(sequences: Iterable[Sequence]) -> Iterable[list[Sequence]]:
    return map_reduce(sequences, operator.attrgetter("owner.key")).values()


def by_call(sequences: Iterable[Sequence]) -> Iterable[list[Sequence]]:
    return map_reduce(sequences, operator.attrgetter("call")).values()


def in_turns(sequences: Iterable[Sequence]) -> Iterator[Sequence]:
    """Keys take turns, and within a key's turns its calls do. Otherwise the order is kept."""
    return roundrobin(*(roundrobin(*by_call(own)) for own in by_key(sequences)))
