"""Anthropic's Messages API, translated into a chat request."""

import itertools
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs
from starlette.responses import Response

from configs import strict
from configs.chat import MAX_MESSAGES, ChatOptions, Message, Part, for_template, joined, within_limit
from configs.errors import ContextLengthError, GenerationError, InvalidValueError
from configs.grammars import Schema
from configs.request import Request
from configs.strict import field
from llms.api.endpoint import Endpoint, HTTPExchange
from llms.api.errors import HEADERS, message_of, status_of
from llms.api.replies import NamedEventStream, whole_reply
from llms.api.responses import JSONResponse
from llms.api.routes.openai import Json
from llms.chat.parsing import in_order
from llms.engine.task import CallPart, Event
from llms.serving.generation import Generation

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


@attrs.frozen(kw_only=True)
class Tool:
    type: str = field("custom", "Any other type is one of Anthropic's own tools, and is left out.")
    name: str = field("", "As a function's.")
    description: str | None = field(None, "What it does, for the model.")
    input_schema: Schema | None = field(None, "A JSON schema of its input.")
    strict: bool = field(False, "Its input follows that schema.")
    defer_loading: bool = field(False, "The model sees it only where a block refers to it.")

    @property
    def as_function(self) -> Json:
        return {"name": self.name, "description": self.description, "parameters": self.input_schema}


@attrs.frozen(kw_only=True)
class AddedTool:
    name: str = field("", "One of `tools`.")
    definition: Tool | None = field(None, "A tool that is not in `tools`.")


@attrs.frozen(kw_only=True)
class Source:
    type: str = field("", "A document is read if this is `text` or `content`.")
    data: str = field("", "Of a `text` source.")
    content: str | tuple[Part, ...] = field("", "Of a `content` source.")


@attrs.frozen(kw_only=True)
class TextBlock(Part):
    type: str = field("text", "`text`, `document`, `search_result`, `tool_reference`, `tool_addition`, or another.")
    text: str = field("", "Of a `text` block.")
    source: str | Source = field("", "Of a `document` or a `search_result`.")
    title: str = field("", "Of a `document` or a `search_result`.")
    context: str = field("", "Of a `document`.")
    content: str | tuple[Part, ...] | Mapping[str, Any] = field("", "Of a `search_result`.")
    tool_name: str = field("", "Of a `tool_reference`.")
    tool: AddedTool = field(AddedTool(), "Of a `tool_addition`.")


@attrs.frozen(kw_only=True)
class Block(TextBlock):
    thinking: str = field("", "Of a `thinking` block.")
    id: str = field("", "Of a `tool_use` block.")
    name: str = field("", "Of a `tool_use` block.")
    input: Mapping[str, Any] | str = field({}, "Of a `tool_use` block.")
    tool_use_id: str = field("", "Of a `tool_result`.")
    content: str | tuple[TextBlock, ...] | Mapping[str, Any] = field("", "Of a `tool_result` or a `search_result`.")
    is_error: bool = field(False, "Of a `tool_result`.")


@attrs.frozen(kw_only=True)
class InputMessage:
    role: Literal["user", "assistant", "system"] = field(attrs.NOTHING, "Who speaks.")
    content: str | tuple[Block, ...] = field(attrs.NOTHING, "Text, or blocks.")

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (Block(text=self.content),) if isinstance(self.content, str) else self.content


@attrs.frozen(kw_only=True)
class ToolChoice:
    type: Literal["auto", "any", "tool", "none"] = field("auto", "Whether the model must call a tool.")
    name: str = field("", "The one tool to call.")
    disable_parallel_tool_use: bool = field(False, "True allows one call at most.")


@attrs.frozen(kw_only=True)
class Thinking:
    type: str = field("disabled", "Any other type turns thinking on.")


@attrs.frozen(kw_only=True)
class OutputFormat:
    schema: Schema = field(attrs.NOTHING, "The reply follows this JSON schema.")


@attrs.frozen(kw_only=True)
class OutputConfig:
    format: OutputFormat | None = field(None, "As Anthropic's.")


@attrs.frozen(kw_only=True)
class MessagesBody:
    model: str = field("", "A name that starts with `claude` gets the model for chat.")
    messages: tuple[InputMessage, ...] = field(attrs.NOTHING, "The conversation.", 1, MAX_MESSAGES)
    system: str | tuple[Block, ...] = field("", "Text, or blocks of text.")
    tools: tuple[Tool, ...] = field((), "Tools that the model may call.")
    tool_choice: ToolChoice = field(ToolChoice(), "As Anthropic's.")
    thinking: Thinking = field(Thinking(), "Whether the model thinks.")
    output_config: OutputConfig = field(OutputConfig(), "As Anthropic's.")
    output_format: OutputFormat | None = field(None, "The older place of `output_config.format`.")
    chat_template_kwargs: Mapping[str, Any] = field({}, "More variables for the template.")
    max_tokens: int | None = field(None, "The most new tokens. It is lowered to what fits.", 0)
    stop_sequences: tuple[str, ...] | None = field(None, "Strings that end the reply.", high=64)
    temperature: float | None = field(None, "0 is greedy.")
    top_p: float | None = field(None, "Keep the likeliest tokens, up to this much probability.")
    top_k: int | None = field(None, "Keep the k likeliest tokens.")
    stream: bool = field(False, "Send the reply as server-sent events.")

    @property
    def own_tools(self) -> list[Tool]:
        """The client's tools. Only Anthropic's search tool could find deferred ones, so with it none is deferred."""
        has_search = any(each.type.startswith("tool_search") for each in self.tools)
        listed = [attrs.evolve(each, defer_loading=False) if has_search else each for each in self.tools]
        added = (block.tool.definition for message in self.messages for block in message.blocks)
        names = {each.name for each in listed}
        unlisted = {each.name: attrs.evolve(each, defer_loading=True) for each in added if each}
        listed += [each for name, each in unlisted.items() if name not in names]
        return [each for each in listed if each.type == "custom"]


async def create(exchange: HTTPExchange[MessagesBody]) -> Response:
    """Answers a conversation, in Anthropic's form."""
    generation = await Generation.prepare(exchange, lambda: [_request(exchange)])
    reply = _Reply(exchange, generation)
    if exchange.body.stream:
        return _Stream(generation, reply.events)
    (whole,) = await generation.collect()
    return await whole_reply(generation, reply.whole(whole))


async def count_tokens(exchange: HTTPExchange[MessagesBody]) -> Response:
    """Counts the tokens of a conversation's prompt."""
    try:
        generation = await Generation.prepare(exchange, lambda: [_request(exchange)])
    except ContextLengthError as error:
        return JSONResponse({"input_tokens": error.needed})
    return JSONResponse({"input_tokens": len(generation.stream_of(0).task.prompt)})


def _request(exchange: HTTPExchange[MessagesBody]) -> Request:
    body, tools = exchange.body, exchange.body.own_tools
    messages = within_limit(_Conversation(tools).messages(body), "messages")
    given = {name: getattr(body, name) for name in ("max_tokens", "temperature", "top_p", "top_k")}
    given |= {"stop": body.stop_sequences, "n": 1}
    if output := body.output_config.format or body.output_format:
        given["json_schema"] = output.schema
    choice, thinks, last = body.tool_choice, body.thinking.type != "disabled", messages[-1]
    chat = {
        "tools": [
            {"function": each.as_function | {"strict": each.strict}, "defer_loading": each.defer_loading}
            for each in tools
        ],
        "tool_choice": _TOOL_CHOICES.get(choice.type, {"function": {"name": choice.name}}),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "continue_final_message": last.role == "assistant" and not last.tool_calls,
        "chat_template_kwargs": {"enable_thinking": thinks, **body.chat_template_kwargs},
        "include_reasoning": thinks,
    }
    return Request(
        "",
        exchange.resolve({"max_tokens": -1}, given),
        messages=for_template(messages),
        chat=ChatOptions.read(chat),
        chosen_options=exchange.chosen_in(given),
    )


class _Conversation:
    """Turns Anthropic's blocks into chat messages."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {each.name: each for each in tools}
        self._described: set[str] = set()

    def messages(self, body: MessagesBody) -> Iterator[Message]:
        if body.system:
            yield Message(role="system", content=self._text(InputMessage(role="system", content=body.system).blocks))
        # Messages in a row from one speaker are one turn.
        for role, run in itertools.groupby(body.messages, lambda each: each.role):
            blocks = [block for message in run for block in message.blocks]
            if role == "assistant":
                yield _assistants(blocks)
                continue
            results = [each for each in blocks if each.type == "tool_result"]
            yield from map(self._result, results)
            others = [each for each in blocks if each.type != "tool_result"]
            if others or not results:
                # Claude Code puts a file that a tool has read beside the result.
                yield Message(role=role, content=self._text(others, allows_files=bool(results)))

    def _result(self, block: Block) -> Message:
        content = block.content
        text = self._text(content, allows_files=True) if isinstance(content, tuple) else _as_text(content)
        return Message(
            role="tool", tool_call_id=block.tool_use_id, content=f"Error: {text}" if block.is_error else text
        )

    def _text(self, blocks: Sequence[TextBlock], allows_files: bool = False) -> str:
        return "\n\n".join(filter(None, (self._text_of(each, allows_files) for each in blocks)))

    def _text_of(self, block: TextBlock, allows_files: bool) -> str:
        match block:
            case TextBlock(type="document", source=Source(type="text" | "content") as source):
                return _lines(block.title, block.context, source.data, *_texts(source.content))
            case TextBlock(type="search_result", source=str(address), content=str() | tuple() as content):
                return _lines(block.title, address, *_texts(content))
            case TextBlock(type="image" | "document") if not allows_files:
                raise InvalidValueError("messages: Images and files are not supported; send only text.", "messages")
            case TextBlock(type="image" | "document"):
                return joined((Part(type=block.type),))
            case TextBlock(type="tool_reference" | "tool_addition"):
                return self._addition(block)
            case TextBlock(type="tool_removal"):
                return f"You can no longer call the tool {block.tool.name}."
        return block.text

    def _addition(self, block: TextBlock) -> str:
        """A tool is shown here, and not in the list that opens the prompt, so that the prompt stays cached."""
        if not (tool := block.tool.definition or self._tools.get(block.tool_name or block.tool.name)):
            return ""
        # Only once, or a few bytes of references could make a prompt of any size.
        if tool.name in self._described and not block.tool.definition:
            return f"You can call the tool {tool.name}, as described above."
        self._described.add(tool.name)
        return f"You can now call this tool too: {_as_text(tool.as_function)}"


def _texts(content: str | tuple[Part, ...]) -> list[str]:
    return [content] if isinstance(content, str) else [joined((each,)) for each in content]


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _assistants(blocks: Sequence[Block]) -> Message:
    calls = [each for each in blocks if each.type == "tool_use"]
    fields = {
        "role": "assistant",
        "content": "".join(each.text for each in blocks),
        "reasoning_content": "".join(each.thinking for each in blocks),
        "tool_calls": [{"id": each.id, "function": {"name": each.name, "arguments": each.input}} for each in calls],
    }
    return strict.structure(Message, fields)


def _as_text(value: str | Mapping[str, Any]) -> str:
    return value if isinstance(value, str) else strict.whole_text(json.dumps(value, ensure_ascii=False))


class _Reply:
    """Writes one generation as a message, or as the events that build one."""

    def __init__(self, exchange: HTTPExchange[MessagesBody], generation: Generation) -> None:
        self._generation, self._task = generation, generation.stream_of(0).task
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": exchange.model.name,
        }
        self._has_started, self._index, self._open_kind = False, -1, ""
        self._begun_calls = 0

    def whole(self, event: Event) -> Json:
        content = [_thinking_block(event.reasoning)] if event.reasoning else []
        content += [{"type": "text", "text": event.text}] if event.text else []
        content += [_call_block(each.id, each.name, each.arguments) for each in event.tool_calls]
        return self._head | {"content": content, **self._ending(event), "usage": self._usage()}

    def events(self, event: Event) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            usage = {"input_tokens": len(self._task.prompt), "output_tokens": 0}
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield {"type": "message_start", "message": self._head | empty}
        self._require_whole_calls(event)
        pieces = list(in_order(event))
        for kind, piece in pieces:
            block, delta = _block_and_delta(kind, piece)
            if kind != self._open_kind or (isinstance(piece, CallPart) and piece.is_first):
                yield from self._close_block()
                self._index, self._open_kind = self._index + 1, kind
                yield {"type": "content_block_start", "index": self._index, "content_block": block}
            yield {"type": "content_block_delta", "index": self._index, "delta": delta}
        if event.finish_reason:
            yield from self._close_block()
            yield {"type": "message_delta", "delta": self._ending(event), "usage": self._usage()}
            yield {"type": "message_stop"}
        elif not pieces:
            yield {"type": "ping"}

    def _require_whole_calls(self, event: Event) -> None:
        """Anthropic's clients make an input of half a call, and run it unless the reason for stopping warns them."""
        self._begun_calls += sum(part.is_first for part in event.call_parts)
        is_lost = event.finish_reason and self._begun_calls > len(event.tool_calls)
        if is_lost and self._ending(event)["stop_reason"] in ("end_turn", "tool_use"):
            raise GenerationError("The model began a call of a tool, and did not write it correctly; try again.")

    def _close_block(self) -> Iterator[Json]:
        if self._open_kind:
            yield {"type": "content_block_stop", "index": self._index}

    def _ending(self, event: Event) -> Json:
        options = self._task.options
        stop = event.stopped_by if event.finish_reason == "stop" and event.stopped_by in options.stop else None
        if event.finish_reason == "length":
            is_full = self._generation.usage.completion_tokens == self._task.max_tokens != options.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        else:
            reason = "tool_use" if event.tool_calls else "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Clients add the three counts of input up."""
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }


def _thinking_block(thinking: str) -> Json:
    return {"type": "thinking", "thinking": thinking, "signature": ""}


def _call_block(call_id: str, name: str, arguments: Mapping[str, Any]) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _block_and_delta(kind: str, piece: str | CallPart) -> tuple[Json, Json]:
    """The empty block that a piece of a reply belongs in, and the delta that adds it."""
    if isinstance(piece, CallPart):
        return _call_block(piece.id, piece.name, {}), {"type": "input_json_delta", "partial_json": piece.arguments}
    if kind == "reasoning":
        return _thinking_block(""), {"type": "thinking_delta", "thinking": piece}
    return {"type": "text", "text": ""}, {"type": "text_delta", "text": piece}


def _error_body(error: Exception) -> Json:
    message = message_of(error)
    # Claude Code compacts its history only on these words, and reads the two numbers.
    if isinstance(error, ContextLengthError):
        message = f"prompt is too long: {error.needed} tokens > {error.limit} maximum"
    elif isinstance(error, InvalidValueError) and error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"
    kind = _ERROR_TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _refuse(error: Exception) -> Response:
    status = status_of(error)
    return JSONResponse(_error_body(error), status, HEADERS.get(status))


class _Stream(NamedEventStream):
    describe_error = staticmethod(_error_body)


def _names_claude(body: MessagesBody) -> bool:
    """Claude Code asks for Anthropic's models by name in its side requests."""
    return body.model.startswith("claude")


ENDPOINTS = tuple(
    Endpoint(path, answer, MessagesBody, _refuse, is_chat=True, allows_unknown_model=_names_claude)
    for path, answer in (("/v1/messages", create), ("/v1/messages/count_tokens", count_tokens))
)
