"""Qwen3-Coder's arguments, `<parameter=KEY>VALUE</parameter>`. A string stands bare, so only the schema tells types."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from configs.grammars import ANY_OBJECT, Schema
from llms.chat.rules import Rules
from llms.chat.schemas import ANNOTATIONS, keywords_of, referred_to, standing_alone

_OPENING = re.compile(r"<parameter=([^>\n]*)>\n?")
_NEXT_PARAMETER = re.compile(rf"\s*{_OPENING.pattern}")
_CLOSING = "</parameter>"
# The second form ends a last value that lacks its closing tag.
_END_OF_VALUE = re.compile(r"</parameter>(?=\s*(?:<parameter=|</function>))|(?=</function>\s*(?:</tool_call>|\Z))")
_END = re.compile(r"\s*</function>")
# llguidance gives up on a bare string with a large least length, or with both bounds.
_LARGEST_MIN_LENGTH = 8
_DEFINITIONS = ("$defs", "definitions")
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
class BareString:
    shortest: int
    longest: int | None
    may_be_null: bool


def read(text: str, start: int, schema: Schema, is_enforced: bool) -> tuple[dict[str, Any], int]:
    """Raises ValueError where it is not clear which text is whose."""
    texts: list[tuple[str, str]] = []
    closed = 0
    while opening := _NEXT_PARAMETER.match(text, start):
        if not (closing := _END_OF_VALUE.search(text, opening.end())):
            raise ValueError("a value does not end")
        value = text[opening.end() : closing.start()]
        if not closing[0] and (_CLOSING in value or "<function=" in value):
            raise ValueError("a value may quote a call")
        texts += _parameters_in(opening[1], value, schema)
        start, closed = closing.end(), closed + bool(closing[0])
    if not (end := _END.match(text, start)):
        raise ValueError("the function does not end")
    # A grammar took such a tag for part of a string, and did not check what follows it.
    if closed < len(texts) and (is_enforced or len(dict(texts)) < len(texts)):
        raise ValueError("a tag may be part of a value")
    arguments = {}
    for name, value in texts:
        own = property_of(schema, name)
        is_quoted = is_enforced and not (bare_string(own) or words_of(own))
        arguments[name] = typed(value.removesuffix("\n"), own, schema, is_quoted)
    return arguments, end.end()


def _parameters_in(name: str, value: str, schema: Schema) -> list[tuple[str, str]]:
    """More than one if the model opened the next parameter without closing this one."""
    first, *others = _OPENING.split(value)
    names, listed = others[::2], schema.get("properties")
    if len(names) <= value.count(_CLOSING):
        return [(name, value)]
    are_listed = [not (listed and isinstance(listed, Mapping)) or each in listed for each in names]
    if all(are_listed) and _CLOSING not in value and "<function=" not in value:
        return [(name, first), *zip(names, others[1::2], strict=True)]
    if any(are_listed) or "\n<parameter=" in value:
        raise ValueError("a tag may be part of a value")
    return [(name, value)]


def is_flat(schema: Schema) -> bool:
    """Whether it is satisfied by any arguments that each satisfy their own property's schema, if none is missing."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    known = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *ANNOTATIONS}
    return (
        known.issuperset(schema)
        and isinstance(properties, Mapping)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def grammar(rules: Rules, schema: Schema) -> str:
    if schema is ANY_OBJECT:
        return rf"(/<parameter=[^>\n]+>\n/ {rules.text_up_to('</parameter>')} /\n/)*"
    if not is_flat(schema) or any(re.search("[>\n]", name) for name in schema.get("properties", {})):
        raise ValueError("in this model's format of calls, they must be a plain object of properties")
    parameters = []
    for name in schema.get("properties", {}):
        if schema["properties"][name] in (False, {"not": {}}) and name not in schema.get("required", ()):
            continue
        head, value = rules.text(f"<parameter={name}>\n"), _value_rule(rules, property_of(schema, name), schema)
        parameters.append(rf"({head} {value} /\n/){'' if name in schema.get('required', ()) else '?'}")
    return " ".join(parameters)


def _value_rule(rules: Rules, own: Schema, root: Schema) -> str:
    closing = "\n</parameter>"
    if bare := bare_string(own):
        return _bare_string_rule(rules, bare, closing)
    if words := words_of(own):
        return rules.one_of(rules.text(word + closing) for word in words)
    # A string with a pattern or a format is written in quotes, as JSON, so that the same rules check it.
    as_json = rules.json(standing_alone(own, root))
    in_python = "| /True|False/" if keywords_of(own) == {"type": "boolean"} else ""
    return f"({as_json} {in_python}) {rules.text(closing)}"


def _bare_string_rule(rules: Rules, string: BareString, closing: str) -> str:
    end, or_null = rules.text(closing), ' | "null"' if string.may_be_null else ""
    if string.longest is not None:
        return rules.lark(f"start: value\nvalue[lazy]: (/(?s:.{{0,{string.longest}}})/{or_null}) {end}")
    if string.shortest:  # the closing tag must not count towards the length
        value = rf"/(?s:.{{{string.shortest},}})/ & ~/(?s:.*)<\/parameter>(?s:.*)/"
        return rules.lark(f"start: VALUE\nVALUE: ({value}{or_null}) {end}")
    return rules.text_up_to("</parameter>")


def typed(text: str, own: Schema, root: Schema, is_quoted: bool) -> Any:
    """Unless a grammar asked for quotes, those around a string are part of it."""
    if not is_quoted and text in words_of(own):
        return text
    allowed = _types(own, root)
    # Some of Qwen's templates write values as Python does, so its models may.
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = json.loads(json.dumps(parse(text), allow_nan=False))
            fits = not allowed or allowed & _JSON_TYPES[type(value)]
            return value if fits and (is_quoted or not isinstance(value, str)) else text
    return text


def starts_string(start: str, name: str, schema: Schema, is_enforced: bool) -> bool:
    """Whether a parameter whose text starts so is a string that starts so, however it goes on."""
    start = start.strip()
    may_be_other = "null".startswith(start) or "None".startswith(start) or (is_enforced and start.startswith('"'))
    return not may_be_other and _types(property_of(schema, name), schema) - {"null"} == {"string"}


def property_of(schema: Schema, name: str) -> Schema:
    properties = schema.get("properties")
    own = properties.get(name) if isinstance(properties, Mapping) else None
    return own if isinstance(own, Mapping) else {"enum": []} if own is False else {}


def bare_string(schema: Schema) -> BareString | None:
    """None if the schema asks more of a string than one bound on its length, or allows anything else but null."""
    keywords, may_be_null = keywords_of(schema), False
    match keywords:
        case {"anyOf": [dict(string), {"type": "null"}] | [{"type": "null"}, dict(string)], **others} if not others:
            keywords, may_be_null = keywords_of(string), True
        case {"type": ["string", "null"] | ["null", "string"]}:
            keywords, may_be_null = keywords | {"type": "string"}, True
    shortest, longest = keywords.pop("minLength", 0), keywords.pop("maxLength", None)
    is_simple = shortest in range(_LARGEST_MIN_LENGTH + 1) if longest is None else not shortest and type(longest) is int
    return BareString(int(shortest), longest, may_be_null) if is_simple and keywords == {"type": "string"} else None


def words_of(schema: Schema) -> list[str]:
    """The choices, if it is nothing but a choice of strings."""
    keywords = keywords_of(schema)
    choices = keywords.pop("enum", None)
    is_choice = isinstance(choices, list) and keywords in ({}, {"type": "string"})
    return choices if is_choice and all(isinstance(each, str) for each in choices) else []


def _types(schema: Any, root: Schema, depth: int = 4) -> set[str]:
    """The JSON types that the schema allows. The set is empty if the schema does not say."""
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
        case {"$ref": str(reference)}:
            return _types(referred_to(reference, root), root, depth - 1)
    return set()
