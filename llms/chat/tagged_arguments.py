"""Qwen3-Coder's arguments, `<parameter=KEY>VALUE</parameter>`. A string stands bare, so only the schema tells types."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from configs.errors import InvalidValueError
from configs.grammars import ANY_OBJECT, Schema
from llms.chat.rules import Rules

_PARAMETER = re.compile(r"\s*<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL)
_END = re.compile(r"\s*</function>")
# llguidance gives up on a bare string with a large least length, or with both bounds.
_LARGEST_MIN_LENGTH = 8
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


@attrs.frozen
class _BareString:
    shortest: int
    longest: int | None
    may_be_null: bool


def read(text: str, start: int, schema: Schema, is_enforced: bool) -> tuple[dict[str, Any], int]:
    arguments = {}
    while found := _PARAMETER.match(text, start):
        own = _property(schema, found[1])
        is_quoted = is_enforced and not (_bare_string(own) or _words(own))
        arguments[found[1]], start = _typed(found[2], own, schema, is_quoted), found.end()
    if not (end := _END.match(text, start)):
        raise ValueError("the function does not end")
    return arguments, end.end()


def is_flat(schema: Schema) -> bool:
    """Whether it is satisfied by any arguments that each satisfy their own property's schema, if none is missing."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    known = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
    return (
        known.issuperset(schema)
        and isinstance(properties, Mapping)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def grammar(rules: Rules, schema: Schema) -> str:
    if schema is ANY_OBJECT:
        return rf"(/<parameter=[^>\n]+>\n/ {rules.text_up_to('</parameter>')} /\n/)*"
    refers_outside = re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(schema))
    if refers_outside or not is_flat(schema) or any(re.search("[>\n]", name) for name in schema.get("properties", {})):
        raise InvalidValueError(
            "For this model's format of calls, a tool's parameters can be enforced only if they are a plain object of "
            "properties, with references to $defs alone.",
            "tools",
        )
    parameters = []
    for name in schema.get("properties", {}):
        head, value = rules.text(f"<parameter={name}>\n"), _value_rule(rules, _property(schema, name), schema)
        parameters.append(rf"({head} {value} /\n/){'' if name in schema.get('required', ()) else '?'}")
    return " ".join(parameters)


def _value_rule(rules: Rules, own: Schema, root: Schema) -> str:
    closing = "\n</parameter>"
    if bare := _bare_string(own):
        return _bare_string_rule(rules, bare, closing)
    if words := _words(own):
        return rules.one_of(rules.text(word + closing) for word in words)
    # A string with a pattern or a format is written in quotes, as JSON, so that the same rules check it.
    as_json = rules.json({**own, **{name: root[name] for name in _DEFINITIONS if name in root}})
    in_python = "| /True|False/" if _keywords(own) == {"type": "boolean"} else ""
    return f"({as_json} {in_python}) {rules.text(closing)}"


def _bare_string_rule(rules: Rules, string: _BareString, closing: str) -> str:
    end, or_null = rules.text(closing), ' | "null"' if string.may_be_null else ""
    if string.longest is not None:
        return rules.lark(f"start: value\nvalue[lazy]: (/(?s:.{{0,{string.longest}}})/{or_null}) {end}")
    if string.shortest:  # the closing tag must not count towards the length
        value = rf"/(?s:.{{{string.shortest},}})/ & ~/(?s:.*)<\/parameter>(?s:.*)/"
        return rules.lark(f"start: VALUE\nVALUE: ({value}{or_null}) {end}")
    return rules.text_up_to("</parameter>")


def _typed(text: str, own: Schema, root: Schema, is_quoted: bool) -> Any:
    """Unless a grammar asked for quotes, those around a string are part of it."""
    if not is_quoted and text in _words(own):
        return text
    allowed = _types(own, root)
    # Some of Qwen's templates write values as Python does, so its models may.
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = json.loads(json.dumps(parse(text), allow_nan=False))
            fits = not allowed or allowed & _JSON_TYPES[type(value)]
            return value if fits and (is_quoted or not isinstance(value, str)) else text
    return text


def _property(schema: Schema, name: str) -> Schema:
    properties = schema.get("properties")
    own = properties.get(name) if isinstance(properties, Mapping) else None
    return own if isinstance(own, Mapping) else {"enum": []} if own is False else {}


def _keywords(schema: Schema) -> dict[str, Any]:
    return {name: value for name, value in schema.items() if name not in _ANNOTATIONS}


def _bare_string(schema: Schema) -> _BareString | None:
    """None if the schema asks more of a string than one bound on its length, or allows anything else but null."""
    keywords, may_be_null = _keywords(schema), False
    match keywords:
        case {"anyOf": [dict(string), {"type": "null"}] | [{"type": "null"}, dict(string)], **others} if not others:
            keywords, may_be_null = _keywords(string), True
        case {"type": ["string", "null"] | ["null", "string"]}:
            keywords, may_be_null = keywords | {"type": "string"}, True
    shortest, longest = keywords.pop("minLength", 0), keywords.pop("maxLength", None)
    is_simple = shortest in range(_LARGEST_MIN_LENGTH + 1) if longest is None else not shortest and type(longest) is int
    return _BareString(int(shortest), longest, may_be_null) if is_simple and keywords == {"type": "string"} else None


def _words(schema: Schema) -> list[str]:
    """The choices, if it is nothing but a choice of strings."""
    keywords = _keywords(schema)
    choices = keywords.pop("enum", None)
    is_choice = isinstance(choices, list) and keywords in ({}, {"type": "string"})
    return choices if is_choice and all(isinstance(each, str) for each in choices) else []


def _types(schema: Any, root: Schema, depth: int = 4) -> set[str]:
    """Those that it allows. Empty where it does not say."""
    if not (depth and isinstance(schema, Mapping)):
        return set()
    match schema:
        case {"type": str(kind)}:
            return {kind}
        case {"type": list(kinds)}:
            return set(map(str, kinds))
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            each = [_types(option, root, depth - 1) for option in options]
            return set().union(*each) if all(each) else set()
        case {"$ref": str(reference)} if reference.count("/") == 2:
            _, section, name = reference.split("/")
            definitions = root.get(section)
            return _types(definitions.get(name), root, depth - 1) if isinstance(definitions, Mapping) else set()
    return set()
