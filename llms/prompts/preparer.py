"""Checks a request against a model, and turns it into a task."""

import functools
from collections.abc import Sequence
from typing import Protocol

import attrs

from configs import fim
from configs.base import FimFormat
from configs.generation import GenerationOptions
from configs.request import MAX_KEYSTROKE_WIDTH, LogitsProcessor, Priority, Request
from configs.settings import Settings
from llms.editor.repository import Repository
from llms.engine.stream import Runner
from llms.engine.task import Task
from llms.prompts import chat, editor_requests, limits
from llms.prompts.building import PromptBuilder
from llms.prompts.client_layouts import ClientLayouts
from llms.prompts.layout import Layout
from llms.prompts.prompt import Prompt
from llms.prompts.token_rules import TokenRules, check_ids
from llms.text.filters import BlankLines, StopStrings, TextFilter


class Hooks(Protocol):
    """A family's say in a request. `LLM` describes each."""

    def apply_conventions(self, request: Request) -> Request: ...

    def preprocess(self, prompt: str, options: GenerationOptions) -> str: ...

    def postprocess(self, options: GenerationOptions) -> TextFilter | None: ...

    def logits_processors(self, options: GenerationOptions) -> Sequence[LogitsProcessor]: ...


class Preparer:
    """One for each loaded model. Any thread may call it."""

    def __init__(
        self,
        layout: Layout,
        stop_ids: frozenset[int],
        *,
        formats: Sequence[FimFormat] = (),
        is_order_assumed: bool = False,
        settings: Settings,
        context_length: int,
        editor_context: int,
        repository: Repository | None = None,
        prefiller: Runner | None = None,
    ) -> None:
        self._repository = repository
        self._tokenizer, self._settings, self._context_length = layout.tokenizer, settings, context_length
        self._client_layouts = ClientLayouts(layout, formats, is_order_assumed)
        self._builder = PromptBuilder(layout, editor_context, context_length, prefiller)
        self._rules = TokenRules(layout.tokenizer, stop_ids)

    def prepare(self, request: Request, hooks: Hooks) -> Task:
        sent = chat.rendered(request, self._tokenizer)
        if not isinstance(sent.prompt, str):
            check_ids(self._tokenizer, "prompt", sent.prompt)
        request = hooks.apply_conventions(self._with_passages(editor_requests.recognise(sent, self._client_layouts)))
        if self._settings.fim_format == fim.NO_FORMAT:  # a family's own layout need not use markers
            request = attrs.evolve(request, options=attrs.evolve(request.options, fill_in_the_middle=False))
        if isinstance(request.prompt, str):
            request = attrs.evolve(request, prompt=hooks.preprocess(request.prompt, request.options))
        prompt = self._builder.build(chat.with_typed_markers_escaped(request, self._tokenizer))
        check_ids(self._tokenizer, "prompt", [*prompt.ids, *(prompt.encoder_ids or ())])

        options, echo_from = request.options, _echo_from(request, prompt)
        room = limits.reply_room(prompt, options, self._context_length)
        text_starts_at = len(prompt.ids) if echo_from is None else echo_from
        return Task(
            prompt=prompt.ids,
            encoder_ids=prompt.encoder_ids,
            taken_back=prompt.taken_back,
            truncated=prompt.truncated,
            passages=prompt.passages,
            options=options,
            seed=options.draw_seed(),
            salt=options.cache_salt,
            max_tokens=room if options.max_tokens < 0 else min(options.max_tokens, room),
            max_length=len(prompt.ids) + room,
            max_time=min(
                (each for each in (options.max_time, self._settings.max_time) if each is not None), default=None
            ),
            stop_ids=self._rules.stop_ids(options, prompt),
            banned_ids=self._rules.banned_ids(options),
            bias=self._rules.bias(options),
            echo_from=echo_from,
            first_offset=self._first_offset(sent),
            starts_text=not prompt.taken_back and text_starts_at <= prompt.lead,
            priority=_priority(request),
            owner=request.owner,
            speculation=self._settings.speculation,
            filters=functools.partial(self._filters, request, prompt, hooks),
            logits_processors=(*hooks.logits_processors(options), *request.logits_processors),
            stopping_criteria=request.stopping_criteria,
        )

    def _with_passages(self, request: Request) -> Request:
        """A client's own come before the server's, since it knows its open buffers."""
        editor, options = request.editor, request.options
        if editor is None:
            return request
        passages = editor.passages
        if options.raw or not options.use_repository:
            passages = ()
        elif self._repository and not passages:
            if request.waits_for_repository:
                self._repository.wait_until_read()
            passages = self._repository.passages(str(request.prompt), request.suffix or "", editor.path)
        return attrs.evolve(request, editor=attrs.evolve(editor, passages=passages))

    def _first_offset(self, sent: Request) -> int:
        """Offsets count from the start of the prompt as it was sent."""
        if sent.options.echo:
            return 0
        return len(sent.prompt if isinstance(sent.prompt, str) else self._tokenizer.decode(sent.prompt))

    def _filters(self, request: Request, prompt: Prompt, hooks: Hooks) -> list[TextFilter]:
        """New ones for one reply, in the order in which they act."""
        options = request.options
        stops = (*options.stop, *(chat.end_of_turn(self._tokenizer) if request.is_chat else ()))
        chain = (
            hooks.postprocess(options),
            StopStrings(stops) if stops else None,
            BlankLines() if options.stop_at_blank_line else None,
            *prompt.endings(),
        )
        return [each for each in chain if isinstance(each, TextFilter)]


def _priority(request: Request) -> Priority:
    options = request.options
    # An editor's request for no tokens only warms the cache.
    is_keystroke = request.editor is not None and options.max_tokens != 0 and options.width <= MAX_KEYSTROKE_WIDTH
    return request.priority or (Priority.KEYSTROKE if is_keystroke else Priority.NORMAL)


def _echo_from(request: Request, prompt: Prompt) -> int | None:
    if request.continuation:
        return len(prompt.ids) - prompt.scored
    return prompt.lead if request.options.echo else None
