"""OpenAI's chat completions."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs
from starlette.responses import Response

from configs.errors import InvalidValueError
from configs.generation import MAX_ALTERNATIVES
from configs.request import Request
from configs.strict import field
from llms.api.call import Endpoint, HTTPCall
from llms.api.routes import openai
from llms.api.routes.openai import Json, Part
from llms.engine.task import Event, Token
from llms.serving.generation import Generation

_PROTOCOL = openai.Protocol("chatcmpl-", "chat.completion", "chat.completion.chunk")


@attrs.frozen(kw_only=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool", "function"] = field(attrs.NOTHING, "Who speaks.")
    content: str | tuple[Part, ...] = field("", "Text, or parts of text.")
    tool_calls: tuple[Mapping[str, Any], ...] = field((), "Not supported.")


@attrs.frozen(kw_only=True)
class ChatBody(openai.OpenAIBody):
    messages: tuple[Message, ...] = field(attrs.NOTHING, "The conversation.", 1, 4096)
    logprobs: bool = field(False, "Report each token's logprob.")
    top_logprobs: int = field(0, "Alternatives for each token.", 0, MAX_ALTERNATIVES)
    tools: tuple[Mapping[str, Any], ...] = field((), "Not supported.")
    functions: tuple[Mapping[str, Any], ...] = field((), "Not supported.")

    def __attrs_post_init__(self) -> None:
        if (
            self.tools
            or self.functions
            or any(each.tool_calls or each.role in ("tool", "function") for each in self.messages)
        ):
            raise InvalidValueError("Tools are not supported.", "tools")
        if self.top_logprobs and not self.logprobs:
            raise InvalidValueError("top_logprobs needs logprobs to be true.", "top_logprobs")


async def complete(call: HTTPCall[ChatBody]) -> Response:
    """Answers a conversation, laid out by the model's chat template."""
    generation = await Generation.prepare(call, lambda: [_request(call)])
    begun: set[int] = set()

    def choice(event: Event, first: bool = True, **message: Json) -> Json:
        logprobs = {"content": _logprobs(event), "refusal": None} if call.body.logprobs and event.tokens else None
        own = {"index": event.index, **message, "logprobs": logprobs, "finish_reason": event.finish_reason}
        return own | openai.extra_fields(generation, event, first)

    def whole(event: Event) -> Json:
        return choice(event, message={"role": "assistant", "content": event.text, "refusal": None})

    def deltas(event: Event) -> Iterator[Json]:
        # Node's helper needs a role first, and would count logprobs twice if they came with it.
        if event.index not in begun:
            begun.add(event.index)
            yield choice(Event(event.index), delta={"role": "assistant", "content": ""})
        if event.text or event.tokens:
            yield choice(attrs.evolve(event, finish_reason=None), first=False, delta={"content": event.text})
        if event.finish_reason:
            yield choice(Event(event.index, finish_reason=event.finish_reason), first=False, delta={})

    return await openai.reply(call, generation, _PROTOCOL, whole, deltas)


def _request(call: HTTPCall[ChatBody]) -> Request:
    options = call.options({"max_tokens": -1}, logprobs=call.body.top_logprobs if call.body.logprobs else None)
    if options.echo:
        raise InvalidValueError("echo is not supported in chat.", "echo")
    prediction = call.body.predicted_text
    return Request("", options, messages=_messages(call), prediction=prediction, chosen_options=call.chosen_options)


def _messages(call: HTTPCall[ChatBody]) -> tuple[dict[str, str], ...]:
    messages = []
    for message in call.body.messages:
        role = "system" if message.role == "developer" else message.role
        messages.append({"role": role, "content": openai.joined(message.content, "messages")})
    return tuple(messages)


def _logprobs(event: Event) -> Iterator[Json]:
    # The end token is no part of the content.
    tokens = event.tokens[:-1] if isinstance(event.stopped_by, int) else event.tokens
    return (_entry(token) | {"top_logprobs": list(map(_entry, token.alternatives))} for token in tokens)


def _entry(token: Token) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.bytes)}


ENDPOINTS = (Endpoint("/v1/chat/completions", complete, ChatBody, options_in=""),)
