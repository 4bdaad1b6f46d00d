"""Checks a request against a model, and turns it into a task."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from configs import fim
from configs.base import FimFormat
from configs.chat import Function
from configs.errors import InvalidValueError
from configs.generation import DefaultConfidence, GenerationOptions
from configs.request import MAX_KEYSTROKE_WIDTH, LogitsProcessor, Priority, Request
from configs.settings import Settings
from llms.chat.calls import Call
from llms.chat.parsing import EventParser
from llms.chat.thinking import BlankLinesInAnswer, StopStringsInAnswer
from llms.chat.turn import Turn
from llms.chat.written_calls import WrittenCalls
from llms.engine.task import CompiledGrammar, Event, ScoreHooks, Task
from llms.prompts import chat, editor_requests, embeddings, limits, next_edit
from llms.prompts.building import PromptBuilder
from llms.prompts.layout import Layout, Prompt
from llms.prompts.passages import PassageSearch
from llms.prompts.token_rules import TokenRules, check_ids
from llms.text.filters import BlankLines, StopStrings, TextFilter

if TYPE_CHECKING:
    from llms.prompts.grammars import GrammarCompiler


class Hooks(Protocol):
    """The methods of `LLM` by which a family or a user's subclass changes a request."""

    def apply_conventions(self, request: Request) -> Request: ...

    def preprocess(self, prompt: str, options: GenerationOptions) -> str: ...

    def postprocess(self, options: GenerationOptions) -> TextFilter | None: ...

    def logits_processors(self, options: GenerationOptions) -> Sequence[LogitsProcessor]: ...


class Preparer:
    """Turns requests into tasks for one loaded model. Any thread may call it."""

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
        embedding_width: int | None = None,
        device: str = "cpu",
        passages: PassageSearch | None = None,
        is_hybrid: bool = False,
    ) -> None:
        self._embedding_width, self._device = embedding_width, device
        self._tokenizer, self._settings, self._context_length = layout.tokenizer, settings, context_length
        self._editor_requests = editor_requests.EditorRequests(layout, formats, is_order_assumed)
        self._builder = PromptBuilder(layout, editor_context, context_length, passages or PassageSearch(), is_hybrid)
        self._rules = TokenRules(layout.tokenizer, stop_ids)
        self._stop_ids, self._making_compiler = stop_ids, threading.Lock()
        self._compiler: GrammarCompiler | None = None
        self._written_calls = WrittenCalls()

    def prepare(self, request: Request, hooks: Hooks) -> Task:
        sent = chat.rendered(self._written_calls.restored(request), self._tokenizer)
        embedded = embeddings.read(request, self._embedding_width)
        if not isinstance(sent.prompt, str):
            check_ids(self._tokenizer, "prompt", sent.prompt)
        unchanged = None if sent.options.raw else next_edit.expected_reply(sent)
        request = self._settle(sent, embedded, hooks, is_next_edit=unchanged is not None)
        prompt = self._builder.build(request)
        check_ids(self._tokenizer, "prompt", [*prompt.ids, *(prompt.encoder_ids or ())])
        embedded = None if embedded is None else embeddings.kept_in(prompt, embedded)

        options, echo_from = request.options, _echo_from(request, prompt)
        room = limits.reply_room(prompt, options, self._context_length)
        turn = chat.expected_turn(request, self._tokenizer)
        grammar = self._grammar(request, turn, prompt)
        text_starts_at = len(prompt.ids) if echo_from is None else echo_from
        priority = _priority(request, is_from_editor=request.editor is not None or unchanged is not None)
        return Task(
            prompt=prompt.ids,
            encoder_ids=prompt.encoder_ids,
            embeddings=embedded,
            taken_back=prompt.taken_back,
            truncated=prompt.truncated,
            passages=prompt.passages,
            answers_user=bool(request.messages) and request.messages[-1].get("role") == "user",
            options=options,
            seed=options.draw_seed(),
            salt=options.cache_salt if embedded is None else embeddings.salt(options.cache_salt, embedded),
            max_tokens=room if options.max_tokens < 0 else min(options.max_tokens, room),
            max_length=len(prompt.ids) + room,
            max_time=min(
                (each for each in (options.max_time, self._settings.max_time) if each is not None), default=None
            ),
            stop_ids=self._rules.stop_ids(options, prompt),
            banned_ids=self._rules.banned_ids(options),
            bias=self._rules.bias(options),
            grammar=grammar,
            shown_ids=self._tokenizer.special_ids.intersection(
                map(self._tokenizer.added_id, turn.markers if turn else ())
            ),
            event_parser=functools.partial(self._event_parser, turn, options.cache_salt) if turn else None,
            echo_from=echo_from,
            first_offset=self._first_offset(sent),
            starts_text=not (prompt.taken_back or grammar) and text_starts_at <= prompt.lead,
            priority=priority,
            owner=request.owner,
            speculation=self._settings.speculation,
            prediction=self._prediction(request, prompt, unchanged),
            reports_prediction=request.prediction is not None,
            next_prompts=prompt.next_prompts if self._settings.idle_prefill and priority is not Priority.IDLE else None,
            filters=functools.partial(self._filters, request, prompt, turn, hooks, is_constrained=grammar is not None),
            hooks=self._score_hooks(request, hooks),
        )

    def _settle(
        self, sent: Request, embedded: embeddings.Embeddings | None, hooks: Hooks, is_next_edit: bool
    ) -> Request:
        """Decides all that depends on the kind of request, and runs the hooks. Later steps only read the result."""
        options, prompt, suffix, editor, path = sent.options, sent.prompt, sent.suffix, sent.editor, sent.path
        changes: dict[str, Any] = {}
        if embedded is not None:
            prompt, editor = (embeddings.PLACEHOLDER,) * len(embedded), None
        elif is_next_edit:
            # Unless the client chose otherwise, a next edit is greedy and keeps its markers, which the client parses.
            path = ""
            if "skip_special_tokens" not in sent.chosen_options:
                changes["skip_special_tokens"] = False
            if not ("temperature" in sent.chosen_options or options.do_sample or options.mirostat_mode):
                changes["temperature"] = 0
        elif found := self._editor_requests.recognise(sent):
            prompt, suffix, editor, path = found.prefix, found.suffix, found.editor, path if found.editor else ""
            if sent.editor_temperature is not None:
                changes["temperature"] = sent.editor_temperature
            if editor:
                changes["stop"] = tuple(stop.replace("\r\n", "\n") for stop in options.stop)
        # A default `min_confidence` is for suggestions. It would cut any other reply short, with no sign of that.
        is_suggestion = editor and not (options.raw or options.output_grammar)
        if isinstance(options.min_confidence, DefaultConfidence) and not is_suggestion:
            changes["min_confidence"] = 0.0
        if self._settings.fim_format == fim.NO_FORMAT:  # a family's own layout need not use markers
            changes["fill_in_the_middle"] = False
        options = attrs.evolve(options, **changes) if changes else options
        request = attrs.evolve(sent, prompt=prompt, suffix=suffix, editor=editor, path=path, options=options)

        request = hooks.apply_conventions(request)
        if not isinstance(request.prompt, str):
            return request
        text = hooks.preprocess(request.prompt, request.options)
        return attrs.evolve(request, prompt=chat.with_typed_markers_escaped(text, request, self._tokenizer))

    def _score_hooks(self, request: Request, hooks: Hooks) -> ScoreHooks | None:
        processors = (*hooks.logits_processors(request.options), *request.logits_processors)
        if not (processors or request.stopping_criteria):
            return None
        from llms.backends.pytorch.hooks import TorchHooks  # torch takes seconds to import

        return TorchHooks(processors, request.stopping_criteria, self._device)

    def _grammar(self, request: Request, turn: Turn | None, prompt: Prompt) -> CompiledGrammar | None:
        options = request.options
        if not ((asked := options.output_grammar) or (turn and turn.constrains_calls)):
            return None
        if options.searches:
            raise InvalidValueError(
                "An enforced tool call cannot be combined with num_beams or penalty_alpha.", "tools"
            )
        if asked and request.chat.continue_final_message and request.messages[-1]["content"]:
            message = f"{asked.option} is for a whole message, so it cannot apply to one that is continued."
            raise InvalidValueError(message, asked.option)
        from llms.prompts.grammars import GrammarCompiler

        with self._making_compiler:
            self._compiler = self._compiler or GrammarCompiler(self._tokenizer, self._stop_ids)
        return self._compiler.compile(asked, turn, healed=self._tokenizer.join(prompt.taken_back).decode())

    def _event_parser(self, turn: Turn, salt: str) -> Callable[[Event], Event]:
        return self._written_calls.noting(EventParser(turn, self._follows_schema), salt)

    def _follows_schema(self, call: Call, tool: Function) -> bool:
        """The compiler is there, since a request with a strict tool has a grammar."""
        return self._compiler is not None and self._compiler.allows(call[1], tool)

    def _prediction(self, request: Request, prompt: Prompt, unchanged: str | None) -> list[int]:
        """The predicted reply's tokens as the model would write them, after the word that healing took back."""
        if request.prediction is not None:
            if request.options.searches:
                raise InvalidValueError("prediction cannot be combined with num_beams or penalty_alpha.", "prediction")
            limits.refuse_huge_prediction(request.prediction, self._context_length)
        if not (text := request.prediction or unchanged):
            is_drafted = self._settings.speculation and request.prediction is None
            files = chat.files_to_edit(request, self._tokenizer) if is_drafted else ""
            return self._tokenizer.encode(files, markers=False, continues=True) if files else []
        text = text.replace("\r\n", "\n") if request.editor and request.editor.uses_crlf else text
        retyped = self._tokenizer.join(prompt.taken_back).decode(errors="ignore")
        return self._tokenizer.encode(retyped + text, markers=request.editor is None, continues=True)

    def _first_offset(self, sent: Request) -> int:
        """Offsets count from the start of the prompt as it was sent."""
        if sent.options.echo or sent.inputs_embeds is not None:
            return 0
        return len(sent.prompt if isinstance(sent.prompt, str) else self._tokenizer.decode(sent.prompt))

    def _filters(
        self, request: Request, prompt: Prompt, turn: Turn | None, hooks: Hooks, is_constrained: bool
    ) -> list[TextFilter]:
        """Makes one reply's filters, in the order in which they act. Clean-up would cut a constrained reply short."""
        options = request.options
        ends_turn = request.is_chat and not options.output_grammar
        stops = (*options.stop, *(chat.end_of_turn(self._tokenizer) if ends_turn else ()))
        stop_strings = StopStringsInAnswer(stops, turn) if turn else StopStrings(stops)
        blank_lines = BlankLinesInAnswer(turn) if turn else BlankLines()
        chain = (
            hooks.postprocess(options),
            stop_strings if stops else None,
            blank_lines if options.stop_at_blank_line and not is_constrained else None,
            *(() if is_constrained else prompt.endings()),
        )
        return [each for each in chain if isinstance(each, TextFilter)]


def _priority(request: Request, is_from_editor: bool) -> Priority:
    options = request.options
    # An editor's request for no tokens only warms the cache.
    is_keystroke = is_from_editor and options.max_tokens != 0 and options.width <= MAX_KEYSTROKE_WIDTH
    return request.priority or (Priority.KEYSTROKE if is_keystroke else Priority.NORMAL)


def _echo_from(request: Request, prompt: Prompt) -> int | None:
    if request.continuation:
        return len(prompt.ids) - prompt.scored
    return prompt.lead if request.options.echo else None
