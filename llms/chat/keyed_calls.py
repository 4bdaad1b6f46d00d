"""The calls of Gemma 4 and of GLM. Each writes its arguments key by key, and its strings without escapes."""

import re
from typing import Any

from configs.chat import Function
from configs.grammars import ANY_OBJECT, Schema
from llms.chat import tagged_arguments
from llms.chat.calls import Call, CallFormat, Tools, read_json, skip
from llms.chat.rules import Rules
from llms.chat.schemas import keywords_of, standing_alone

_QUOTE, _GEMMA_CLOSING = '<|"|>', "<tool_call|>"
_GEMMA_NAME = re.compile(r"\s*call:([^\s{<]+)")
_GEMMA_KEY = re.compile(r"([^:{}\[\],<]+):")
# Its models may close a call twice, or put a string in single quotes.
_GEMMA_CLOSINGS = re.compile(r"(?:\s*<tool_call\|>)+")
_SINGLE_QUOTED = re.compile(r"'([^'\\]*)'")
# Gemma's template writes a null as Python does.
_GEMMA_NULL = re.compile(r"None\b")

_GLM_MARKERS = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_GLM_NAME = re.compile(r"\s*([\w.:/-]+)")
_GLM_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))", re.DOTALL
)


class _Gemma(CallFormat):
    """`<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:1}<tool_call|>`. JSON may stand for any part of it."""

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[Call], int]:
        if not (name := _GEMMA_NAME.match(text, start + len(self.opening))):
            raise ValueError("no name")
        arguments, end = _gemma_value(text, name.end())
        closings = _GEMMA_CLOSINGS.match(text, end)
        return [self.checked(name[1], arguments)], closings.end() if closings else end

    def _after_opening(self, rules: Rules, name: str, schema: Schema) -> str:
        head, closing = rules.text(f"call:{name}"), rules.marker(_GEMMA_CLOSING)
        if schema is ANY_OBJECT:
            strings = f"({rules.text_up_to(_QUOTE)})*" if rules.is_special(_QUOTE) else ""
            return f"{head} {rules.text('{')} {strings} {rules.text_up_to(_GEMMA_CLOSING)}"
        if not tagged_arguments.is_flat(schema) or not all(_GEMMA_KEY.fullmatch(f"{key}:") for key in _keys(schema)):
            return f"{head} {rules.json(schema)} {closing}"
        # In the template's order. Built from the last, since only the first of those that are written has no comma.
        first, later = "", ""
        for key in sorted(_keys(schema), key=str.lower, reverse=True):
            member = rules.one_of([f"{rules.text(f'{key}:')} {_value_rule(rules, schema, key, _QUOTE, _QUOTE)}"])
            is_required = key in schema.get("required", ())
            first = rules.one_of([f"{member} {later}", *([] if is_required else [first or '""'])])
            later = rules.one_of([f'("," {member}){"" if is_required else "?"} {later}'])
        return f"{head} {rules.text('{')} {first} {rules.text('}')} {closing}"


def _gemma_value(text: str, start: int) -> tuple[Any, int]:
    start = skip(text, start)
    if text.startswith(_QUOTE, start):
        end = text.index(_QUOTE, start + len(_QUOTE))
        return text[start + len(_QUOTE) : end], end + len(_QUOTE)
    if quoted := _SINGLE_QUOTED.match(text, start):
        return quoted[1], quoted.end()
    if null := _GEMMA_NULL.match(text, start):
        return None, null.end()
    if not text.startswith(("{", "["), start):
        return read_json(text, start)
    closing, members, at = "}" if text[start] == "{" else "]", list[tuple[Any, Any]](), start + 1
    while not text.startswith(closing, skip(text, at)):
        key, at = _gemma_key(text, skip(text, at)) if closing == "}" else (None, at)
        value, at = _gemma_value(text, at)
        members.append((key, value))
        if not text.startswith((",", closing), skip(text, at)):
            raise ValueError("no comma")
        at = skip(text, at, ",")
    return dict(members) if closing == "}" else [value for _, value in members], skip(text, at, closing)


def _gemma_key(text: str, start: int) -> tuple[str, int]:
    if text.startswith((_QUOTE, '"'), start):
        key, end = _gemma_value(text, start)
        if (after := skip(text, end, ":")) > end:
            return key, after
    elif bare := _GEMMA_KEY.match(text, start):
        return bare[1].strip(), bare.end()
    raise ValueError("no key")


class _GLM(CallFormat):
    """`<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`. Only the schema tells types."""

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[Call], int]:
        if not (name := _GLM_NAME.match(text, start + len(self.opening))):
            raise ValueError("no name")
        tool, arguments, at = tools.get(name[1]) or Function(name="unknown"), {}, name.end()
        while argument := _GLM_ARGUMENT.match(text, at):
            key, schema, at = argument[1].strip(), tool.parameters or {}, argument.end()
            own = tagged_arguments.property_of(schema, key)
            is_quoted = tool.strict and not (_is_any_string(own) or tagged_arguments.words_of(own))
            arguments[key] = tagged_arguments.typed(argument[2], own, schema, is_quoted)
        if (end := skip(text, at, "</tool_call>")) == at:
            raise ValueError("the call does not end")
        return [(name[1], arguments)], end

    def _after_opening(self, rules: Rules, name: str, schema: Schema) -> str:
        def argument(key: str, value: str) -> str:
            return rf"({rules.marker('<arg_key>')} {key} /\n/? {rules.marker('<arg_value>')} {value} /\n/?)"

        if schema is ANY_OBJECT:
            arguments = [argument(rules.text_up_to("</arg_key>"), rules.text_up_to("</arg_value>")) + "*"]
        elif not tagged_arguments.is_flat(schema) or any("<" in key for key in _keys(schema)):
            raise ValueError("in this model's format of calls, they must be a plain object of properties")
        else:
            arguments = [
                argument(
                    f"{rules.text(key)} {rules.marker('</arg_key>')}",
                    _value_rule(rules, schema, key, "", "</arg_value>"),
                )
                + ("" if key in schema.get("required", ()) else "?")
                for key in _keys(schema)
            ]
        return rf"{rules.text(name)} /\n/? {' '.join(arguments)} {rules.marker('</tool_call>')} /\n/?"


def _keys(schema: Schema) -> list[str]:
    """Those that may be written."""
    required = schema.get("required", ())
    return [
        key for key, own in schema.get("properties", {}).items() if key in required or own not in (False, {"not": {}})
    ]


def _is_any_string(schema: Schema) -> bool:
    bare = tagged_arguments.bare_string(schema)
    return bare is not None and not bare.shortest and bare.longest is None


def _value_rule(rules: Rules, root: Schema, key: str, quote: str, closing: str) -> str:
    """A string stands between `quote` and `closing`. Where a schema asks more of it, it is JSON as other values are."""
    own, opening = tagged_arguments.property_of(root, key), rules.marker(quote) if quote else ""
    if words := tagged_arguments.words_of(own):
        return rules.one_of(f"{opening} {rules.text(word)} {rules.marker(closing)}" for word in words)
    if not _is_any_string(own):
        return f"{rules.json(standing_alone(own, root))} {'' if quote else rules.marker(closing)}"
    or_null = '| "null"' if quote and keywords_of(own) != {"type": "string"} else ""
    return f"({opening} {rules.text_up_to(closing)} {or_null})"


FORMATS = (
    _Gemma(
        name="gemma4",
        signature=r"<\|tool_call>call:probe\{",
        opening="<|tool_call>",
        markers=("<|tool_call>", _GEMMA_CLOSING, _QUOTE),
    ),
    _GLM(
        name="glm",
        signature=r"<tool_call>probe\s*<arg_key>x",
        opening="<tool_call>",
        markers=_GLM_MARKERS,
        after_bare_value="</arg_value></tool_call>",
        breaks_before_thinking=True,
    ),
)
