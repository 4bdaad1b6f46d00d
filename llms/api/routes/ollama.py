"""Ollama's /api/generate and /api/chat."""

import datetime
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import attrs
from starlette.responses import Response

from configs.chat import MAX_MESSAGES, ChatOptions, Message, Tool, for_template
from configs.errors import InvalidValueError
from configs.generation import GenerationOptions
from configs.grammars import ANY_OBJECT, Schema
from configs.request import Request
from configs.strict import field
from llms.api import foreign_fields, ollama_leniency
from llms.api.endpoint import Endpoint, HTTPExchange
from llms.api.errors import HEADERS, message_of, status_of
from llms.api.replies import EventStream, whole_reply
from llms.api.responses import JSONResponse, LargeJSONResponse
from llms.api.routes.chat import WithLogprobs, asks_for_next_edit, token_logprobs
from llms.api.routes.completions import is_laid_out_by_editor
from llms.api.routes.openai import Json
from llms.engine.task import Event
from llms.serving.generation import Generation

DEFAULTS = {"max_tokens": -1, "temperature": 0.8, "top_k": 40, "top_p": 0.9}
_NO_TIME = re.compile(r"0(?:\.0*)?[a-zµ]{0,2}")


@attrs.frozen(kw_only=True)
class Options:
    num_predict: int | None = field(None, "The most new tokens. Any negative number is all that fit.")


@attrs.frozen(kw_only=True)
class WithKeepAlive:
    keep_alive: float | str | None = field(None, "0 closes the model after the reply. Other times are ignored.")

    @property
    def unloads(self) -> bool:
        return bool(_NO_TIME.fullmatch(str(self.keep_alive)))

    @property
    def is_empty(self) -> bool:
        """Whether the request has no text, and so only loads or unloads the model."""
        raise NotImplementedError


@attrs.frozen(kw_only=True)
class OllamaBody(WithLogprobs, WithKeepAlive):
    stream: bool = field(True, "Send the reply as lines of JSON.")
    format: Literal["", "json"] | Schema = field("", "`json` for any JSON object, or a JSON schema.")
    think: bool | str | None = field(None, "Whether the model thinks, or how hard.")
    options: Options = field(Options(), "Ollama's options, and any of tabstop's.")

    def chat_options(self, **others: Any) -> ChatOptions:
        if isinstance(self.think, bool):
            return ChatOptions(chat_template_kwargs={"enable_thinking": self.think}, **others)
        return ChatOptions(reasoning_effort=self.think, **others)


@attrs.frozen(kw_only=True)
class GenerateBody(OllamaBody):
    prompt: str = field("", "A question for an instruct model, and otherwise text to continue.")
    suffix: str = field("", "The text after the cursor.")
    system: str = field("", "A system message, where the chat template applies.")
    raw: bool = field(False, "Apply no chat template.")

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix)

    def is_from_editor(self) -> bool:
        return bool(self.suffix) or is_laid_out_by_editor(self.prompt)


@attrs.frozen(kw_only=True)
class ChatBody(OllamaBody):
    messages: tuple[Message, ...] = field(
        (), "The conversation. A last one by the assistant is continued.", high=MAX_MESSAGES
    )
    tools: tuple[Tool, ...] = field((), "Functions that the model may call.")

    @property
    def is_empty(self) -> bool:
        return not self.messages


async def generate(exchange: HTTPExchange[GenerateBody]) -> Response:
    """Ollama's: answers a prompt, continues it if `raw`, or fills in the middle before a `suffix`."""

    def content(event: Event) -> Json:
        return {"response": event.text} | ({"thinking": event.reasoning} if event.reasoning else {})

    return await _answer(exchange, lambda: _generate_request(exchange), content)


async def chat(exchange: HTTPExchange[ChatBody]) -> Response:
    """Ollama's: answers a conversation."""

    def content(event: Event) -> Json:
        calls = [
            {"id": made.id, "function": {"index": place, "name": made.name, "arguments": made.arguments}}
            for place, made in enumerate(event.tool_calls)
        ]
        optional = {name: value for name, value in (("thinking", event.reasoning), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": event.text, **optional}}

    return await _answer(exchange, lambda: _chat_request(exchange), content)


def _generate_request(exchange: HTTPExchange[GenerateBody]) -> Request:
    body = exchange.body
    # twinny lays its prompt out with markers, and does not say `raw`.
    if body.raw or body.is_from_editor() or not (exchange.model.card.is_instruct or body.system):
        for_editor = _options(exchange, {**DEFAULTS, **exchange.llm.config.defaults}).temperature
        return _request(exchange, body.prompt, suffix=body.suffix or None, editor_temperature=for_editor)
    system = [{"role": "system", "content": body.system}] if body.system else []
    return _request(exchange, messages=(*system, {"role": "user", "content": body.prompt}), chat=body.chat_options())


def _chat_request(exchange: HTTPExchange[ChatBody]) -> Request:
    body, last = exchange.body, exchange.body.messages[-1]
    continues = last.role == "assistant" and not last.tool_calls
    options = body.chat_options(tools=body.tools, continue_final_message=continues)
    return _request(exchange, messages=for_template(body.messages), chat=options)


def _request(exchange: HTTPExchange[Any], prompt: str = "", **fields: Any) -> Request:
    return Request(prompt, _options(exchange, DEFAULTS), chosen_options=exchange.chosen_in(_given(exchange)), **fields)


def _given(exchange: HTTPExchange[Any]) -> Mapping[str, Any]:
    return exchange.fields.get("options") or {}


def _options(exchange: HTTPExchange[Any], defaults: Mapping[str, Any]) -> GenerationOptions:
    foreign_fields.refuse_unsupported(exchange.fields)
    body: OllamaBody = exchange.body
    given = {**_given(exchange), "logprobs": body.alternatives}
    if body.options.num_predict is not None:
        given["num_predict"] = body.options.num_predict if body.options.num_predict > 0 else -1
    if body.format != "":
        given["json_schema"] = ANY_OBJECT if body.format == "json" else body.format
    options = exchange.resolve(defaults, foreign_fields.translated(given, exchange.llm.tokenizer))
    if options.n > 1:
        raise InvalidValueError("Ollama's routes give one reply; OpenAI's take an n above 1.", "n")
    return options


async def _answer(
    exchange: HTTPExchange[Any], request: Callable[[], Request], content: Callable[[Event], Json]
) -> Response:
    body: OllamaBody = exchange.body
    heed_keep_alive(exchange)

    def part(event: Event, **end: Any) -> Json:
        head = {"model": exchange.model.name, "created_at": datetime.datetime.now(datetime.UTC).isoformat()}
        logprobs = {"logprobs": token_logprobs(event)} if body.logprobs else {}
        return head | content(event) | logprobs | {"done": bool(end), **end}

    if body.is_empty:
        return await LargeJSONResponse.of(part(Event(), done_reason="unload" if body.unloads else "load"))
    generation = await Generation.prepare(exchange, lambda: [request()])
    if not body.stream:
        (choice,) = await generation.collect()
        return await whole_reply(generation, part(choice, **_ending(generation, choice)))

    def parts(event: Event) -> Iterator[Json]:
        if not event.finish_reason or event.text or event.reasoning or event.tool_calls or body.logprobs:
            yield part(event)
        if event.finish_reason:
            yield part(Event(), **_ending(generation, event))

    return LineStream(generation, parts)


def heed_keep_alive(exchange: HTTPExchange[Any]) -> None:
    # An editor's unknown name gets the default model, but must not close it.
    if exchange.body.unloads and exchange.host.catalogue.knows(exchange.fields.get("model") or exchange.model.name):
        exchange.host.registry.close_when_free(exchange.model)


def _ending(generation: Generation, last: Event) -> Json:
    usage = generation.usage
    seconds = {"total": usage.duration, "load": 0, "prompt_eval": usage.wait, "eval": usage.duration - usage.wait}
    return {
        "done_reason": "length" if last.finish_reason == "length" else "stop",
        "prompt_eval_count": usage.prompt_tokens,
        "eval_count": usage.completion_tokens,
        **{f"{name}_duration": round(1e9 * each) for name, each in seconds.items()},
    }


def error_body(error: Exception) -> Json:
    return {"error": message_of(error)}


class LineStream(EventStream):
    """Ollama streams a JSON value on each line."""

    media_type = "application/x-ndjson"
    describe_error = staticmethod(error_body)
    before, after = "", "\n"


def refuse(error: Exception) -> Response:
    return JSONResponse(error_body(error), status := status_of(error), HEADERS.get(status))


def needs_model(body: WithKeepAlive) -> bool:
    return not (body.is_empty and body.unloads)


_endpoint = functools.partial(
    Endpoint, refuse=refuse, options_in="options", needs_model=needs_model, normalise=ollama_leniency.normalised
)
ENDPOINTS = (
    _endpoint("/api/generate", generate, GenerateBody, allows_unknown_model=GenerateBody.is_from_editor),
    _endpoint("/api/chat", chat, ChatBody, is_chat=True, allows_unknown_model=asks_for_next_edit),
)
