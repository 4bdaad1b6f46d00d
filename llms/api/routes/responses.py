"""OpenAI's Responses API, which Codex speaks. It is translated to and from an ordinary chat, and nothing is stored."""

import contextlib
import itertools
import json
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs
from starlette.responses import Response
from starlette.types import Send

from configs import chat
from configs.errors import ContextLengthError, InvalidValueError
from configs.grammars import Schema
from configs.request import Request
from configs.strict import field
from llms.api.endpoint import Endpoint, HTTPExchange
from llms.api.errors import error_body, record_refusal
from llms.api.replies import NamedEventStream, whole_reply
from llms.api.responses import to_json
from llms.api.routes.openai import Json
from llms.chat.parsing import in_order
from llms.engine.task import CallPart, Event
from llms.serving import generation as generations
from llms.serving.generation import Generation

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_READ_TYPES = {
    "input": ("message", "reasoning", "item_reference", *_CALLS, *_RESULTS),
    "tools": ("function", "custom", "namespace"),
}
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "refusal")
# Chat templates know only functions, so a custom tool becomes one with this single argument.
_FREE_TEXT: Schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_FREE_TEXT_START = '{"input": "'
# The inside of a JSON string, up to its end or to an escape that is not yet whole.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\u.{4})*+')
_NOTHING_IS_STORED = "tabstop stores nothing; send the whole conversation as input"


@attrs.frozen(kw_only=True)
class Part:
    type: str = field("input_text", "Only text is read. In a tool's result, a note stands for anything else.")
    text: str = field("", "Parts are joined with nothing between them.", aliases=("refusal",))


def _for_chat(content: str | tuple[Part, ...]) -> str | tuple[chat.Part, ...]:
    if isinstance(content, str):
        return content
    return tuple(chat.Part(type="text" if each.type in _TEXT_PARTS else each.type, text=each.text) for each in content)


def _full_name(namespace: str, name: str) -> str:
    """What the model calls a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


@attrs.frozen(kw_only=True)
class Item:
    type: str = field("message", "A message, reasoning, or a call or result of a tool. Other kinds are left out.")
    role: Literal["system", "developer", "user", "assistant"] | None = field(None, "A message's.")
    content: str | tuple[Part, ...] = field("", "A message's, or the thinking.")
    summary: tuple[Part, ...] = field((), "Stands for thinking that has no `content`.")
    call_id: str = field("", "Pairs a call with its result.")
    name: str = field("", "The tool that was called.")
    namespace: str = field("", "That tool's.")
    arguments: str = field("", "A function's, as JSON.")
    input: str = field("", "A custom tool's.")
    output: str | tuple[Part, ...] = field("", "A result.")

    def __attrs_post_init__(self) -> None:
        if self.type == "item_reference":
            raise InvalidValueError(f"An item_reference is not supported, since {_NOTHING_IS_STORED}.", "type")
        if self.type == "message" and not self.role:
            raise InvalidValueError("role is required.", "role")
        if self.type in _CALLS and not self.name:
            raise InvalidValueError("name is required.", "name")
        chat.require_text(_for_chat(self.content))

    @property
    def is_assistants(self) -> bool:
        return self.role == "assistant" or self.type in ("reasoning", *_CALLS)

    @property
    def call(self) -> chat.PastCall:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        function = chat.CalledFunction(name=_full_name(self.namespace, self.name), arguments=arguments)
        return chat.PastCall(id=self.call_id, function=function)


@attrs.frozen(kw_only=True)
class InputFormat:
    definition: str = field("", "A grammar. It is shown to the model, and not enforced.")


@attrs.frozen(kw_only=True, slots=False)
class Tool:
    type: str = field("function", "`function`, `custom` or `namespace`. Hosted tools are left out.")
    name: str = field("", "Letters, digits and `_.:/-`.")
    description: str | None = field(None, "What it does, for the model.")
    parameters: Schema | None = field(None, "A JSON schema of a function's arguments.")
    strict: bool = field(False, "Its arguments follow that schema, also where the model chooses to call it.")
    format: InputFormat = field(InputFormat(), "Of a custom tool's free text.")

    def __attrs_post_init__(self) -> None:
        if self.type in _READ_TYPES["tools"]:
            chat.Function(name=self.name)  # which checks the name

    def for_chat(self, name: str, preface: str | None) -> chat.Tool:
        grammar = self.format.definition and f"The input follows this grammar:\n{self.format.definition}"
        description = "\n\n".join(filter(None, (preface, self.description, grammar))) or None
        schema = _FREE_TEXT if self.type == "custom" else self.parameters
        function = chat.Function(name=name, description=description, parameters=schema, strict=self.strict)
        return chat.Tool(function=function)


@attrs.frozen(kw_only=True, slots=False)
class ToolOrNamespace(Tool):
    tools: tuple[Tool, ...] = field((), "A namespace's. The model knows each as `NAMESPACE__NAME`.", high=512)


@attrs.frozen(kw_only=True, slots=False)
class NamedTool:
    name: str = field("", "A function's or a custom tool's.")
    namespace: str = field("", "That tool's.")

    @property
    def function(self) -> chat.Function:
        return chat.Function(name=_full_name(self.namespace, self.name))


@attrs.frozen(kw_only=True, slots=False)
class ToolChoice(NamedTool):
    mode: Literal["auto", "required"] = field("auto", "With `tools`, whether one of them must be called.")
    tools: tuple[NamedTool, ...] = field((), "In place of `name`, the tools that may be called.")

    def for_chat(self) -> chat.ToolChoice:
        if self.name:
            return chat.ToolChoice(function=self.function)
        if not (allowed := tuple(chat.Tool(function=each.function) for each in self.tools if each.name)):
            raise InvalidValueError("tool_choice must name a function or a custom tool.", "tool_choice")
        return chat.ToolChoice(allowed_tools=chat.AllowedTools(mode=self.mode, tools=allowed))


@attrs.frozen(kw_only=True)
class Reasoning:
    effort: str | None = field(None, "For the template. `none` turns thinking off.", high=32)


@attrs.frozen(kw_only=True)
class TextFormat:
    type: Literal["text", "json_object", "json_schema"] = field("text", "Free text, any JSON object, or a schema's.")
    schema: Schema | None = field(None, "A JSON schema. It is always enforced, whatever `strict` says.")

    def __attrs_post_init__(self) -> None:
        if self.type == "json_schema" and self.schema is None:
            raise InvalidValueError("schema is required.", "schema")


@attrs.frozen(kw_only=True)
class Text:
    format: TextFormat | None = field(None, "What the answer must look like.")


@attrs.frozen(kw_only=True)
class ResponsesBody:
    input: str | tuple[Item, ...] = field(attrs.NOTHING, "The user's message, or the whole conversation.")
    instructions: str = field("", "The system message.")
    tools: tuple[ToolOrNamespace, ...] = field((), "What the model may call.", high=512)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = field("auto", "Whether it must call one.")
    parallel_tool_calls: bool = field(True, "False allows one call at most.")
    reasoning: Reasoning = field(Reasoning(), "How much the model thinks.")
    text: Text = field(Text(), "For structured output.")
    max_output_tokens: int | None = field(None, "By default, the reply may fill the context.", 1)
    stream: bool = field(False, "Send the reply as server-sent events.")
    chat_template_kwargs: Mapping[str, Any] = field({}, "More variables for the template, such as `enable_thinking`.")
    previous_response_id: Any = field(None, "Not supported, since nothing is stored.")
    conversation: Any = field(None, "Not supported, since nothing is stored.")
    prompt: Any = field(None, "Not supported, since nothing is stored.")
    background: bool = field(False, "Not supported, since nothing is stored.")
    top_logprobs: int = field(0, "Only /v1/chat/completions has it.", high=0)

    def __attrs_post_init__(self) -> None:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise InvalidValueError(f"{name} is not supported, since {_NOTHING_IS_STORED}.", name)

    def own_tools(self) -> Iterator[tuple[ToolOrNamespace | None, Tool]]:
        """Each tool that the client runs itself, with its namespace."""
        for outer in self.tools:
            namespace = outer if outer.type == "namespace" else None
            tools = outer.tools if namespace else [outer]
            yield from ((namespace, each) for each in tools if each.type in ("function", "custom"))

    def chat_options(self) -> chat.ChatOptions:
        tools = [
            tool.for_chat(_full_name(group.name, tool.name), group.description if tool is group.tools[0] else None)
            if group
            else tool.for_chat(tool.name, None)
            for group, tool in self.own_tools()
        ]
        return chat.ChatOptions(
            tools=tuple(tools),
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def messages(self) -> Iterator[chat.Message]:
        if self.instructions:
            yield chat.Message(role="system", content=self.instructions)
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        known = (each for each in items if each.type in _READ_TYPES["input"])
        for is_assistants, run in itertools.groupby(known, lambda each: each.is_assistants):
            if is_assistants:
                yield _assistants_message(list(run))
                continue
            for item in run:
                if item.role and item.type == "message":
                    yield chat.Message(role=item.role, content=_for_chat(item.content))
                else:
                    yield chat.Message(role="tool", content=_for_chat(item.output), tool_call_id=item.call_id)


def _assistants_message(items: Sequence[Item]) -> chat.Message:
    """The thinking, the text and the calls of one turn are separate items here, and one message in a template."""

    def text(kind: str) -> str:
        texts = (chat.joined(_for_chat(each.content or each.summary)) for each in items if each.type == kind)
        return "\n\n".join(filter(None, texts))

    calls = tuple(each.call for each in items if each.type in _CALLS)
    return chat.Message(
        role="assistant", content=text("message"), reasoning_content=text("reasoning"), tool_calls=calls
    )


def _with_only_read_types(fields: Json) -> Json:
    """Of an item or a tool that is left out only the type stays, since its other fields may have any shape."""
    for name, types in _READ_TYPES.items():
        if isinstance(listed := fields.get(name), list):
            fields[name] = [
                {"type": each["type"]} if isinstance(each, dict) and each.get("type") not in (None, *types) else each
                for each in listed
            ]
    return fields


def _request(exchange: HTTPExchange[ResponsesBody], repeated: Json) -> Request:
    body, own = exchange.body, Json()
    messages = chat.within_limit(body.messages(), "input")
    if body.max_output_tokens:
        own["max_tokens"] = body.max_output_tokens
    if body.text.format:
        own["response_format"] = attrs.asdict(body.text.format)
    if (options := exchange.options({"max_tokens": -1}, **own)).n > 1:
        raise InvalidValueError("This route gives one reply; /v1/chat/completions takes an n above 1.", "n")
    try:
        to_json(repeated)
    except ValueError:
        raise InvalidValueError("The request body is not valid JSON: it holds NaN or Infinity.") from None
    return Request(
        "",
        options,
        messages=chat.for_template(messages),
        chat=body.chat_options(),
        chosen_options=exchange.chosen_in({**exchange.fields, **own}),
    )


def _repeated_fields(exchange: HTTPExchange[ResponsesBody]) -> Json:
    """The request's fields that its response has too."""
    body, given = exchange.body, exchange.fields
    return {
        "instructions": body.instructions or None,
        "tools": [each for each in given.get("tools") or () if each.get("type") in _READ_TYPES["tools"]],
        "tool_choice": given.get("tool_choice") or "auto",
        "parallel_tool_calls": body.parallel_tool_calls,
        **{name: given.get(name) for name in ("max_output_tokens", "metadata", "reasoning", "text")},
    }


@attrs.frozen
class _Kind:
    """A type of item in a reply."""

    type: str
    id_prefix: str
    events: str
    """What the names of the events with its text start with."""
    text_field: str
    part_type: str = ""
    """The type of the part that holds its text, if the item does not hold that itself."""


_REASONING = _Kind("reasoning", "rs", "reasoning_text", "text", "reasoning_text")
_MESSAGE = _Kind("message", "msg", "output_text", "text", "output_text")
_FUNCTION_CALL = _Kind("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM_CALL = _Kind("custom_tool_call", "ctc", "custom_tool_call_input", "input")


class _OutputItem:
    """One item of a reply. Its methods yield the events that tell a client of it."""

    def __init__(self, kind: _Kind, index: int, fields: Json) -> None:
        self.kind, self._index = kind, index
        self._fields = {"id": f"{kind.id_prefix}_{secrets.token_hex(12)}", "type": kind.type, **fields}
        self._place = {"item_id": self._fields["id"], "output_index": index}
        self._place |= {"content_index": 0} if kind.part_type else {}
        self._logprobs: Json = {"logprobs": []} if kind is _MESSAGE else {}
        self._written = self._text = ""
        self._decoded_to = len(_FREE_TEXT_START)

    @property
    def is_broken_call(self) -> bool:
        return not self.kind.part_type and _parsed(self._written) is None

    def as_json(self, status: str) -> Json:
        if not self.kind.part_type:
            return self._fields | {"status": status, self.kind.text_field: self._text}
        return self._fields | {"status": status, "content": [] if status == "in_progress" else [self._part()]}

    def as_abandoned(self) -> Json:
        """Half of a function's arguments is no JSON, but half of a free text could be taken for all of it."""
        return self.as_json("incomplete") | ({"input": ""} if self.kind is _CUSTOM_CALL else {})

    def begin(self) -> Iterator[Json]:
        yield _event("output_item.added", output_index=self._index, item=self.as_json("in_progress"))
        if self.kind.part_type:
            yield _event("content_part.added", **self._place, part=self._part())

    def add(self, piece: str) -> Iterator[Json]:
        self._written += piece
        yield from self._extend(self._new_free_text() if self.kind is _CUSTOM_CALL else piece)

    def end(self, status: str) -> Iterator[Json]:
        if self.kind is _CUSTOM_CALL:
            yield from self._extend(_free_text(self._written)[len(self._text) :])
        yield _event(f"{self.kind.events}.done", **self._place, **self._logprobs, **{self.kind.text_field: self._text})
        if self.kind.part_type:
            yield _event("content_part.done", **self._place, part=self._part())
        yield _event("output_item.done", output_index=self._index, item=self.as_json(status))

    def _extend(self, delta: str) -> Iterator[Json]:
        if delta:
            self._text += delta
            yield _event(f"{self.kind.events}.delta", **self._place, **self._logprobs, delta=delta)

    def _new_free_text(self) -> str:
        """Arguments of another shape than the one asked for are read only once they are whole."""
        found = self._written.startswith(_FREE_TEXT_START) and _WHOLE_CHARACTERS.match(self._written, self._decoded_to)
        if not found:
            return ""
        self._decoded_to = found.end()
        return str(json.loads(f'"{found[0]}"'))

    def _part(self) -> Json:
        return {"type": self.kind.part_type, "text": self._text} | (
            {"annotations": []} if self.kind is _MESSAGE else {}
        )


def _event(name: str, **fields: Any) -> Json:
    return {"type": f"response.{name}", **fields}


def _parsed(arguments: str) -> Json | None:
    try:
        return dict(json.loads(arguments))
    except ValueError:
        return None


def _free_text(arguments: str) -> str:
    """A custom tool's input, from the whole arguments of the function that stands for it."""
    whole = json.loads(arguments)
    # A model may give its one argument another name.
    text = next(iter(whole.values())) if len(whole) == 1 else whole.get("input")
    return text if isinstance(text, str) else arguments


class _Reply:
    """Turns a generation's events into the protocol's. The last of those holds the whole response."""

    def __init__(self, exchange: HTTPExchange[ResponsesBody], repeated: Json) -> None:
        self._context_length, self._is_streamed = exchange.llm.backend.context_length, exchange.body.stream
        self._head = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": exchange.model.name,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **repeated,
        }
        self._tools = {
            _full_name(group.name if group else "", tool.name): (group, tool)
            for group, tool in exchange.body.own_tools()
        }
        self._output: list[Json] = []
        self._item: _OutputItem | None = None
        self._indexes, self._sequence_numbers = itertools.count(), itertools.count()
        self._tokens = self._reasoning_tokens = 0
        self._is_cut_off, self._last_sent = False, time.monotonic()

    def opening(self) -> list[Json]:
        return self._numbered([self._state("created", "in_progress"), self._state("in_progress")])

    def events(self, event: Event) -> list[Json]:
        self._tokens += len(event.tokens)
        self._reasoning_tokens = self._tokens if event.reasoning else self._reasoning_tokens
        events = [each for kind, piece in in_order(event) for each in self._add(kind, piece)]
        if event.finish_reason:
            self._is_cut_off = event.finish_reason == "length"
            events += self._end_item()
        # Codex gives up on a stream that has no events, whatever comments it has.
        if not events and time.monotonic() - self._last_sent >= generations.KEEP_ALIVE_SECONDS:
            events.append(self._state("in_progress"))
        return self._numbered(events)

    def closing(self, generation: Generation) -> Json:
        usage = generation.usage
        total = usage.prompt_tokens + usage.completion_tokens
        self._head["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": total,
        }
        if not self._is_cut_off:
            return self._numbered([self._state("completed")])[0]
        # Told only that the reply is incomplete, Codex would send the same request again.
        if self._is_streamed and total >= self._context_length:
            return self.failure(ContextLengthError(total + 1, self._context_length, or_more=True))
        return self._numbered([self._state("incomplete", incomplete_details={"reason": "max_output_tokens"})])[0]

    def failure(self, error: Exception) -> Json:
        described = error_body(error)["error"]
        cause = {"code": described["code"] or "server_error", "message": described["message"]}
        return self._numbered([self._state("failed", error=cause)])[0]

    def _add(self, kind: str, piece: str | CallPart) -> Iterator[Json]:
        text_kind = _REASONING if kind == "reasoning" else _MESSAGE
        if not self._item or (piece.is_first if isinstance(piece, CallPart) else self._item.kind is not text_kind):
            yield from self._end_item()
            if isinstance(piece, CallPart):
                self._item = self._call_item(piece)
            else:
                fields: Json = {"summary": []} if text_kind is _REASONING else {"role": "assistant"}
                self._item = _OutputItem(text_kind, next(self._indexes), fields)
            yield from self._item.begin()
        yield from self._item.add(piece.arguments if isinstance(piece, CallPart) else piece)

    def _call_item(self, part: CallPart) -> _OutputItem:
        group, tool = self._tools.get(part.name, (None, None))
        fields = {"call_id": part.id, "name": tool.name if tool else part.name}
        kind = _CUSTOM_CALL if tool and tool.type == "custom" else _FUNCTION_CALL
        return _OutputItem(kind, next(self._indexes), fields | ({"namespace": group.name} if group else {}))

    def _end_item(self) -> Iterator[Json]:
        """Codex runs every call that is done, so a broken one never is. Its text comes as a message."""
        item, self._item = self._item, None
        if item and not item.is_broken_call:
            status = "incomplete" if self._is_cut_off and item.kind.part_type else "completed"
            yield from item.end(status)
            self._output.append(item.as_json(status))
        elif item and self._is_streamed:  # OpenAI's client raises if the last event lacks an item that was added
            self._output.append(item.as_abandoned())

    def _state(self, name: str, status: str = "", **fields: Any) -> Json:
        return _event(name, response=self._head | {"status": status or name, "output": list(self._output), **fields})

    def _numbered(self, events: list[Json]) -> list[Json]:
        self._last_sent = time.monotonic() if events else self._last_sent
        return [each | {"sequence_number": next(self._sequence_numbers)} for each in events]


class _ReplyStream(NamedEventStream):
    def __init__(self, generation: Generation, reply: _Reply) -> None:
        super().__init__(generation, reply.events, lambda: [reply.closing(generation)])
        self._opening, self.describe_error = reply.opening(), reply.failure

    async def _send_body(self, send: Send) -> None:
        await self._write(send, self._opening)
        await super()._send_body(send)


async def respond(exchange: HTTPExchange[ResponsesBody]) -> Response:
    """OpenAI's Responses API: answers a conversation, which each request must hold in full."""
    repeated = _repeated_fields(exchange)
    reply = _Reply(exchange, repeated)
    try:
        generation = await Generation.prepare(exchange, lambda: [_request(exchange, repeated)])
    except InvalidValueError as error:
        if not (exchange.body.stream and error.code == "context_length_exceeded"):
            raise
        # Codex knows an overflow only by this event. It takes a 400 for a bad request.
        record_refusal(exchange.host.metrics, exchange.route, 400, error)
        events = (
            f"event: {each['type']}\ndata: {to_json(each)}\n\n" for each in (*reply.opening(), reply.failure(error))
        )
        return Response("".join(events), media_type="text/event-stream")
    if exchange.body.stream:
        return _ReplyStream(generation, reply)
    async with contextlib.aclosing(generation.stream()) as batches:
        async for batch in batches:
            for event in batch:
                reply.events(event)
    return await whole_reply(generation, reply.closing(generation)["response"])


ENDPOINTS = (
    Endpoint("/v1/responses", respond, ResponsesBody, options_in="", is_chat=True, normalise=_with_only_read_types),
)
