"""Checks a request's options against the model, and turns them into a task."""

import secrets
from collections.abc import Callable, Iterable, Sequence

import attrs

from configs.errors import ContextLengthError, InvalidValueError
from configs.generation import GenerationOptions
from configs.request import Request
from llms.aliases import also_called
from llms.engine.task import Task
from llms.text.filters import TextFilter
from llms.text.tokenizer import Tokenizer

_LONGEST_WORD = 256


@also_called(end_ids="stop_ids")
@attrs.frozen(kw_only=True)
class Prompt:
    """What the model is given."""

    ids: Sequence[int]
    encoder_ids: Sequence[int] | None = None
    lead: int = 0
    """How many of the first ids tabstop added, such as a start token. They are neither echoed nor truncated."""
    stop_ids: frozenset[int] = frozenset()
    """Tokens that end this reply, beside the model's usual ones."""
    taken_back: Sequence[int] = ()
    """The tokens that healing removed from the end."""
    is_fitted: bool = False
    """It is an editor's, and has been trimmed to its own budget."""
    truncated: bool = False
    endings: Callable[[], Sequence[TextFilter]] = tuple
    """Filters that come after all others."""
    scored: int = 0
    """How many of the last ids are a continuation to score."""


@attrs.frozen(kw_only=True)
class Planner:
    tokenizer: Tokenizer
    stop_ids: frozenset[int]
    context_length: int
    max_time: float | None = None
    speculation: bool = True

    def plan(self, request: Request, prompt: Prompt, filters: Callable[[], Sequence[TextFilter]]) -> Task:
        options = request.options
        if options.truncation_length and not prompt.is_fitted:
            prompt = self._truncate(prompt, options)
        needed = max(len(prompt.ids), len(prompt.encoder_ids or ()))
        if needed > self.context_length:
            raise ContextLengthError(needed, self.context_length)
        self.check_ids("prompt", [*prompt.ids, *(prompt.encoder_ids or ())])

        # A prompt that fills the context still predicts one token.
        room = max(1, min(self.context_length, options.truncation_length or self.context_length) - len(prompt.ids))
        echo_from = len(prompt.ids) - prompt.scored if request.continuation else prompt.lead if options.echo else None
        limits = [limit for limit in (options.max_time, self.max_time) if limit is not None]
        banned = self.check_ids("suppress_tokens", options.suppress_tokens)
        return Task(
            prompt=prompt.ids,
            encoder_ids=prompt.encoder_ids,
            options=options,
            max_tokens=room if options.max_tokens < 0 else min(options.max_tokens, room),
            seed=seed_of(options),
            salt=options.cache_salt,
            stop_ids=self._stop_ids(options) | (frozenset() if options.ignore_eos else prompt.stop_ids),
            banned_ids=banned | self.stop_ids if options.ban_eos_token else banned,
            bias=self._bias(options),
            echo_from=echo_from,
            first_offset=0 if options.echo else self._length(request.prompt),
            starts_text=not prompt.taken_back and (len(prompt.ids) if echo_from is None else echo_from) <= prompt.lead,
            taken_back=prompt.taken_back,
            longest=len(prompt.ids) + room,
            truncated=prompt.truncated,
            urgent=prompt.is_fitted,
            speculation=self.speculation,
            max_time=min(limits, default=None),
            filters=lambda: [*filters(), *prompt.endings()],
            logits_processors=request.logits_processors,
            stopping_criteria=request.stopping_criteria,
        )

    def check_ids(self, name: str, ids: Iterable[int]) -> frozenset[int]:
        distinct = frozenset(ids)
        if distinct and not 0 <= min(distinct) <= max(distinct) < self.tokenizer.size:
            raise InvalidValueError(f"Each token id in {name} must be from 0 to {self.tokenizer.size - 1}.", name)
        return distinct

    def _truncate(self, prompt: Prompt, options: GenerationOptions) -> Prompt:
        ids = _keep_end(prompt.ids, prompt.lead, prompt_room(options, self.context_length))
        limit = min(options.truncation_length or self.context_length, self.context_length)
        read = prompt.encoder_ids and _keep_end(prompt.encoder_ids, len(self.tokenizer.start_ids), limit)
        return attrs.evolve(
            prompt, ids=ids, encoder_ids=read, truncated=(ids, read) != (prompt.ids, prompt.encoder_ids)
        )

    def _length(self, prompt: str | Sequence[int]) -> int:
        return len(prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt))

    def _stop_ids(self, options: GenerationOptions) -> frozenset[int]:
        # A special token leaves no text, so a stop string that spells one can only mean the token.
        spelt = {token for stop in options.stop if (token := self.tokenizer.added_id(stop)) is not None}
        asked = self.check_ids("stop_token_ids", options.stop_token_ids) | (spelt & self.tokenizer.special_ids)
        return asked if options.ignore_eos else asked | self.stop_ids

    def _bias(self, options: GenerationOptions) -> dict[int, float]:
        bias: dict[int, float] = {}
        for key, amount in options.logit_bias.items():
            if isinstance(key, int) or (key.isascii() and key.removeprefix("-").isdigit() and len(key) < 20):
                ids = [int(key)]
            elif len(key) > _LONGEST_WORD:
                raise InvalidValueError(
                    f"A word in logit_bias may have at most {_LONGEST_WORD} characters.", "logit_bias"
                )
            else:
                ids = self.tokenizer.encode(key, markers=True)
            for token in self.check_ids("logit_bias", ids):
                bias[token] = bias.get(token, 0) + amount
        return bias


def seed_of(options: GenerationOptions) -> int:
    """Its own, or a new one."""
    return secrets.randbits(31) if options.seed is None or options.seed == -1 else options.seed


def prompt_room(options: GenerationOptions, context_length: int) -> int:
    """The tokens that `truncation_length` leaves for the prompt. A reply that would leave it nothing gets half."""
    limit = min(options.truncation_length or context_length, context_length)
    return limit - (options.max_tokens if 0 <= options.max_tokens < limit else limit // 2)


def _keep_end(ids: Sequence[int], lead: int, count: int) -> Sequence[int]:
    return ids if len(ids) <= max(count, lead + 1) else [*ids[:lead], *ids[-max(1, count - lead) :]]
