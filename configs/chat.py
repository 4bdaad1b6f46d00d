"""A conversation, its tools, and the options of a chat template. Routes and `LLM.chat` read the same fields."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs

from configs import strict
from configs.errors import InvalidValueError
from configs.grammars import Schema
from configs.strict import field

MAX_MESSAGES = 4096
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_SET_BY_TABSTOP = ("messages", "tools", "documents", "add_generation_prompt", "continue_final_message", "chat_template")


@attrs.frozen(kw_only=True)
class Part:
    type: str = field("text", "Only `text` is read. In a tool's result, a note stands for any other.")
    text: str = field("", "Parts are joined with nothing between them.")


def joined(content: str | tuple[Part, ...]) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.text if part.type == "text" else _left_out(part.type) for part in content)


def _left_out(kind: str) -> str:
    return f"[{'An image' if 'image' in kind else 'A file'} was left out, since this model reads only text.]"


def require_text(content: str | tuple[Part, ...]) -> None:
    for place, part in enumerate(() if isinstance(content, str) else content):
        if part.type != "text":
            path = f"content[{place}].type"
            raise InvalidValueError(f"{path}: Images, audio and files are not supported; send only text.", path)


@attrs.frozen(kw_only=True)
class CalledFunction:
    name: str = field(attrs.NOTHING, "The tool's.")
    arguments: Mapping[str, Any] | str = field({}, "An object, or its JSON.")

    @property
    def arguments_as_object(self) -> Mapping[str, Any]:
        """Templates need an object. A model may have written something else, and its chat must still go on."""
        if not isinstance(self.arguments, str):
            return self.arguments
        try:
            read = json.loads(self.arguments.strip() or "{}", strict=False)
        except (ValueError, RecursionError):
            read = self.arguments
        return read if isinstance(read, dict) else {} if read is None else {"invalid_json": self.arguments}


@attrs.frozen(kw_only=True)
class PastCall:
    id: str = field("", "The `tool_call_id` of its result.")
    function: CalledFunction = field(attrs.NOTHING, "What was called.")


@attrs.frozen(kw_only=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool"] = field(attrs.NOTHING, "Who speaks.")
    content: str | tuple[Part, ...] = field("", "Text, or parts of text.")
    name: str = field("", "The speaker's, or for a result the tool's.", aliases=("tool_name",))
    reasoning_content: str = field("", "An assistant's thinking.", aliases=("reasoning", "thinking"))
    tool_calls: tuple[PastCall, ...] = field((), "An assistant's calls.")
    tool_call_id: str = field("", "The call that a `tool` message answers.")
    images: tuple[Any, ...] = field((), "Not supported. In a tool's result, a note stands for each.")

    def __attrs_post_init__(self) -> None:
        if self.role == "tool":  # a result stays in an agent's history, so refusing it would end the conversation
            return
        require_text(self.content)
        if self.images:
            raise InvalidValueError("images are not supported; send only text.", "images")

    def for_template(self) -> dict[str, Any]:
        """Templates ask whether a key is there, so empty ones are left out."""
        calls = [
            {
                "id": each.id,
                "type": "function",
                "function": {"name": each.function.name, "arguments": each.function.arguments_as_object},
            }
            for each in self.tool_calls
        ]
        optional = {name: getattr(self, name) for name in ("name", "reasoning_content", "tool_call_id")}
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": joined(self.content) + _left_out("image") * len(self.images),
            **{name: value for name, value in (optional | {"tool_calls": calls}).items() if value},
        }


def within_limit(messages: Iterable[Message], name: str) -> list[Message]:
    """For a protocol whose field `name` does not hold one item for each message, so that its length says little."""
    if not (listed := list(itertools.islice(messages, MAX_MESSAGES + 1))):
        raise InvalidValueError(f"{name} must hold a message.", name)
    if len(listed) > MAX_MESSAGES:
        raise InvalidValueError(f"{name} may hold at most {MAX_MESSAGES} messages and results.", name)
    return listed


def for_template(messages: Sequence[Message]) -> tuple[dict[str, Any], ...]:
    return tuple(each.for_template() for each in messages)


@attrs.frozen(kw_only=True)
class Function:
    name: str = field(attrs.NOTHING, "Letters, digits and `_.:/-`.")
    description: str | None = field(None, "What it does, for the model.")
    parameters: Schema | None = field(None, "A JSON schema of its arguments.")
    strict: bool = field(False, "Its arguments follow that schema, also where the model chooses to call it.")

    def __attrs_post_init__(self) -> None:
        if not _TOOL_NAME.fullmatch(self.name):
            raise InvalidValueError("name must be 1 to 128 letters, digits and _.:/- marks.", "name")


@attrs.frozen(kw_only=True)
class Tool:
    type: Literal["function"] = field("function", "Other kinds of tool are not supported.")
    function: Function = field(attrs.NOTHING, "As OpenAI's.")
    defer_loading: bool = field(False, "It may be called, but is not listed, since a message describes it.")

    def for_template(self) -> dict[str, Any]:
        given = {name: getattr(self.function, name) for name in ("name", "description", "parameters")}
        return {"type": "function", "function": {name: value for name, value in given.items() if value is not None}}


@attrs.frozen(kw_only=True)
class AllowedTools:
    mode: Literal["auto", "required"] = field("auto", "As `tool_choice`.")
    tools: tuple[Tool, ...] = field(attrs.NOTHING, "Only their names count.", 1)


@attrs.frozen(kw_only=True)
class ToolChoice:
    function: Function | None = field(None, "The one tool to call, by `name`.")
    allowed_tools: AllowedTools | None = field(None, "The tools that may be called.")

    def __attrs_post_init__(self) -> None:
        if (self.function is None) == (self.allowed_tools is None):
            raise InvalidValueError("It needs either a function or allowed_tools.")


@attrs.frozen(kw_only=True)
class ChatOptions:
    tools: tuple[Tool, ...] = field((), "Functions that the model may call.", high=512)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = field("auto", "Whether it must call one.")
    parallel_tool_calls: bool = field(True, "False allows one call at most.")
    add_generation_prompt: bool | None = field(None, "End the prompt with the start of the assistant's turn.")
    continue_final_message: bool = field(False, "Go on with the last message, in place of a new turn.")
    documents: tuple[Mapping[str, Any], ...] = field((), "For a template that has a place for them.")
    chat_template_kwargs: Mapping[str, Any] = field({}, "More variables for the template, such as `enable_thinking`.")
    reasoning_effort: str | None = field(None, "For the template. `none` turns thinking off.", high=32)
    reasoning_format: Literal["auto", "deepseek", "none"] = field("auto", "`none` leaves thinking in the content.")
    include_reasoning: bool = field(True, "False leaves the thinking out of the reply.")

    def __attrs_post_init__(self) -> None:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message cannot be combined with add_generation_prompt."
            raise InvalidValueError(message, "continue_final_message")
        if taken := next((name for name in _SET_BY_TABSTOP if name in self.chat_template_kwargs), None):
            raise InvalidValueError(f"chat_template_kwargs may not hold {taken}.", "chat_template_kwargs")
        offered: set[str] = set()
        for place, tool in enumerate(self.tools):
            if tool.function.name in offered:
                path = f"tools[{place}].function.name"
                raise InvalidValueError(f"{path}: Two tools have the same name.", path)
            offered.add(tool.function.name)
        if (self.must_call and not offered) or not offered.issuperset(self._chosen_names or ()):
            raise InvalidValueError("tool_choice asks for a tool that is not in tools.", "tool_choice")

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "ChatOptions":
        return strict.structure(cls, given, ignore_unknown=True)

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        chosen = self._chosen_names
        return tuple(each for each in self.tools if chosen is None or each.function.name in chosen)

    @property
    def must_call(self) -> bool:
        if isinstance(choice := self.tool_choice, ToolChoice):
            return choice.allowed_tools is None or choice.allowed_tools.mode == "required"
        return choice == "required"

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not (isinstance(self.tool_choice, ToolChoice) and self.tool_choice.function)

    @property
    def template_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.reasoning_effort:
            variables = {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        return variables | dict(self.chat_template_kwargs)

    @property
    def _chosen_names(self) -> set[str] | None:
        """The names of the tools that `tool_choice` allows, or None if it allows them all."""
        match self.tool_choice:
            case ToolChoice(function=Function(name=name)):
                return {name}
            case ToolChoice(allowed_tools=AllowedTools(tools=tools)):
                return {each.function.name for each in tools}
        return set() if self.tool_choice == "none" else None
