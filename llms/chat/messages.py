"""A reply as a message in OpenAI's form, which the next request can send back."""

import json
from typing import Any

from llms.engine.task import Event, ToolCall


def as_message(choice: Event) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": choice.text or (None if choice.tool_calls else "")}
    if choice.reasoning:
        message["reasoning_content"] = choice.reasoning
    if choice.tool_calls:
        message["tool_calls"] = list(map(as_tool_call, choice.tool_calls))
    return message


def as_tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
