"""OpenAI's chat completions."""

from collections.abc import Iterator
from typing import Any

import attrs
from starlette.responses import Response

from configs.chat import MAX_MESSAGES, ChatOptions, Message, for_template, joined
from configs.errors import InvalidValueError
from configs.generation import MAX_ALTERNATIVES
from configs.request import Request
from configs.strict import field
from llms.api.endpoint import Endpoint, HTTPExchange
from llms.api.routes import openai
from llms.api.routes.openai import Json
from llms.chat.parsing import as_message
from llms.engine.task import CallPart, Event, Token
from llms.prompts import next_edit
from llms.serving.generation import Generation

_PROTOCOL = openai.Protocol("chatcmpl-", "chat.completion", "chat.completion.chunk")


@attrs.frozen(kw_only=True, slots=False)
class WithLogprobs:
    """The fields with which OpenAI's chat route and Ollama's routes ask for logprobs."""

    logprobs: bool = field(False, "Report each token's logprob.")
    top_logprobs: int = field(0, "Alternatives for each token.", 0, MAX_ALTERNATIVES)

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise InvalidValueError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None


@attrs.frozen(kw_only=True, slots=False)
class ChatBody(openai.OpenAIBody, WithLogprobs, ChatOptions):
    messages: tuple[Message, ...] = field(attrs.NOTHING, "The conversation.", 1, MAX_MESSAGES)


async def complete(exchange: HTTPExchange[ChatBody]) -> Response:
    """Answers a conversation, laid out by the model's chat template."""
    generation = await Generation.prepare(exchange, lambda: [_request(exchange)])
    begun: set[int] = set()

    def choice(event: Event, first: bool = True, **message: Json) -> Json:
        logprobs = (
            {"content": token_logprobs(event), "refusal": None} if exchange.body.logprobs and event.tokens else None
        )
        own = {"index": event.index, **message, "logprobs": logprobs, "finish_reason": event.finish_reason}
        return own | openai.extra_fields(generation, event, first)

    def whole(event: Event) -> Json:
        return choice(event, message=as_message(event) | {"refusal": None})

    def deltas(event: Event) -> Iterator[Json]:
        # Node's helper needs a role first, and would count logprobs twice if they came with it.
        if event.index not in begun:
            begun.add(event.index)
            yield choice(Event(event.index), delta={"role": "assistant", "content": ""})
        # While a call is held back the deltas are empty, and keep the client from timing out.
        if event.text or event.tokens or event.reasoning or not (event.finish_reason or event.call_parts):
            delta = {"content": event.text} | ({"reasoning_content": event.reasoning} if event.reasoning else {})
            yield choice(attrs.evolve(event, finish_reason=None), first=False, delta=delta)
        for part in event.call_parts:
            yield choice(Event(event.index), first=False, delta={"tool_calls": [_call_delta(part)]})
        if event.finish_reason:
            yield choice(Event(event.index, finish_reason=event.finish_reason), first=False, delta={})

    return await openai.reply(exchange, generation, _PROTOCOL, whole, deltas)


def _call_delta(part: CallPart) -> Json:
    if not part.is_first:
        return {"index": part.index, "function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"index": part.index, "id": part.id, "type": "function", "function": function}


def _request(exchange: HTTPExchange[ChatBody]) -> Request:
    body = exchange.body
    return Request(
        "",
        exchange.options({"max_tokens": -1}, logprobs=body.alternatives),
        messages=for_template(body.messages),
        chat=body,
        prediction=body.predicted_text,
        chosen_options=exchange.chosen_options,
    )


def token_logprobs(event: Event) -> Iterator[Json]:
    # The end token is no part of the content.
    tokens = event.tokens[:-1] if isinstance(event.stopped_by, int) else event.tokens
    return (_entry(token) | {"top_logprobs": list(map(_entry, token.alternatives))} for token in tokens)


def _entry(token: Token) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.bytes)}


def asks_for_next_edit(body: Any) -> bool:
    """Continue and minuet send a next-edit prompt as a chat's last message."""
    return any(next_edit.in_message(joined(last.content)) is not None for last in body.messages[-1:])


ENDPOINTS = (
    Endpoint(
        "/v1/chat/completions", complete, ChatBody, options_in="", is_chat=True, allows_unknown_model=asks_for_next_edit
    ),
)
