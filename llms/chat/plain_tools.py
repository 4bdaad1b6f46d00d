"""Tools for a template that has no place for them: they become ordinary messages, with calls in Qwen's format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write this, and wait for its result:
<tool_call>
{{"name": "NAME", "arguments": {{...}}}}
</tool_call>"""

Json = Mapping[str, Any]


def as_plain_messages(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    plain: list[Json] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            # Shown the bare tags, a small model copies them and calls the tool again.
            lead = "" if follows_result else "The tool returned:\n"
            message = {"role": "user", "content": f"{lead}<tool_response>\n{message['content']}\n</tool_response>"}
        if follows_result and message["role"] == "user":  # one turn, since many templates insist that roles alternate
            plain[-1] = {**message, "content": f"{plain[-1]['content']}\n{message['content']}"}
        else:
            plain.append(_with_calls_in_content(message))
        follows_result = is_result
    if tools:
        # Not every template takes a system message, so the first one gets them, whoever's it is.
        first, listed = plain[0], "\n".join(_json(each["function"]) for each in tools)
        parts = (first["content"], INSTRUCTIONS.format(tools=listed))
        plain[0] = {**first, "content": "\n\n".join(parts if first["role"] == "system" else reversed(parts))}
    return plain


def _with_calls_in_content(message: Json) -> Json:
    calls = (f"<tool_call>\n{_json(each['function'])}\n</tool_call>" for each in message.get("tool_calls", ()))
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return others | {"content": "\n".join(filter(None, (message["content"], *calls)))}


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
