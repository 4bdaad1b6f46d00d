"""The formats in which models write a tool call. Each can read a call, and write the grammar of one."""

import abc
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from configs.chat import Function
from configs.grammars import ANY_OBJECT, Schema
from llms.chat import tagged_arguments
from llms.chat.rules import Rules
from llms.chat.schemas import with_root_inlined

# A tool's name, and the arguments.
Call = tuple[str, Mapping[str, Any]]
Tools = Mapping[str, Function]

FUNCTION_OPENING, RESULT_OPENING, RESULT_CLOSING = "<function=", "<tool_response>", "</tool_response>"

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_KEYS_OF_CALL = ("name", "arguments", "parameters", "type", "id")
_STARTS_OF_BARE_JSON = [f'{bracket}{{"{key}"' for bracket in ("", "[") for key in _KEYS_OF_CALL]
_BEFORE_ANOTHER_CALL = re.compile(r'\s*+,?\s*(?=\{\s*"name")')
_MORE_MEMBERS = re.compile(r'\s*,\s*"')
_STRAY_CLOSERS = re.compile(r"[\s}\]]*+(?=</tool_call>)")
_SPACE = re.compile(r"\s*")
_NO_ARGUMENTS: Schema = {"type": "object", "additionalProperties": False}


@attrs.frozen(kw_only=True)
class CallFormat(abc.ABC):
    name: str
    signature: str
    """A pattern for how a template writes a call of the tool `probe`."""
    opening: str
    starts_reply: bool = False
    """A call is the whole reply, and its opening means nothing anywhere else."""
    is_one_a_turn: bool = False
    """Its templates refuse a message with several calls, or show only the first."""
    markers: tuple[str, ...] = ()
    """Some tokenizers have these as special tokens."""
    separator: str = ""
    after_bare_value: str = ""
    """What ends a call after its last value, in a format whose strings have no quotes."""
    breaks_before_thinking: bool = False
    """Its models may start a reply with a line break, and think after that."""
    has_short_ids: bool = False
    """Whether this format's chat templates refuse a call's id that is not nine letters and digits."""

    @abc.abstractmethod
    def read(self, text: str, start: int, tools: Tools) -> tuple[list[Call], int]:
        """The calls that open at `start`, and where they end. Raises ValueError if they are broken."""

    @abc.abstractmethod
    def _after_opening(self, rules: Rules, name: str, schema: Schema) -> str:
        """The grammar of the rest of one call."""

    @staticmethod
    def checked(name: str, arguments: Any) -> Call:
        return _named({"name": name, "arguments": arguments})

    @property
    def has_tags(self) -> bool:
        """Whether this format's models know `<tool_call>`, `<function=` and `<tool_response>`, which they mix up."""
        return isinstance(self, _Tagged)

    def opening_rule(self, rules: Rules) -> str:
        return rules.marker(self.opening)

    def grammar(self, rules: Rules, schemas: Mapping[str, Schema], several: bool) -> str:
        """Returns the grammar of the tool calls, from just after the first one's opening marker."""
        call = rules.one_of(self._after_opening(rules, name, schema) for name, schema in schemas.items())
        if not several:
            return call
        return f"{call} ({rules.text(self.separator)} {self.opening_rule(rules)} {call})*"


class _Tagged(CallFormat):
    """Reads whatever call stands in the tags, since a model does not always keep to its template's form."""

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[Call], int]:
        opening = next((each for each in (self.opening, RESULT_OPENING) if text.startswith(each, start)), "")
        if found := _FUNCTION.match(text, start + len(opening)):
            tool = tools.get(found[1]) or Function(name="unknown")
            arguments, end = tagged_arguments.read(text, found.end(), tool.parameters or {}, tool.strict)
            calls = [_named({"name": found[1], "arguments": arguments})]
        else:
            values, end = _read_values_in_tag(text, start + len(opening))
            calls = list(map(_named if opening == self.opening else _exactly_a_call, values))
        return calls, max(skip(text, end, closing) for closing in ("</tool_call>", RESULT_CLOSING))


class _TaggedJSON(_Tagged):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`"""

    def _after_opening(self, rules: Rules, name: str, schema: Schema) -> str:
        head, tail = rules.text(f'\n{{"name": "{name}", "arguments": '), rules.text("}\n")
        return f"{head} {rules.json(schema)} {tail} {rules.marker('</tool_call>')}"


class _TaggedParameters(_Tagged):
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`"""

    def _after_opening(self, rules: Rules, name: str, schema: Schema) -> str:
        head, tail = rules.text(f"\n<function={name}>\n"), rules.text("</function>\n")
        return f"{head} {tagged_arguments.grammar(rules, schema)} {tail} {rules.marker('</tool_call>')}"


class _BareJSON(CallFormat):
    """`{"name": ..., "parameters": ...}`"""

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[Call], int]:
        return read_bare_json(text, start)

    def _after_opening(self, rules: Rules, name: str, schema: Schema) -> str:
        head = rules.text(f'"name": "{name}", "parameters": ')
        return f"{head} {rules.json(schema)} {rules.text('}')}"


class _NameThenJSON(CallFormat):
    """`[TOOL_CALLS]NAME[ARGS]{...}`. Some models write an id before `[ARGS]`."""

    _NAME = re.compile(r"([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[Call], int]:
        if not (found := self._NAME.match(text, start + len(self.opening))):
            raise ValueError("no name")
        arguments, end = read_json(text, found.end())
        return [_named({"name": found[1], "arguments": arguments})], end

    def _after_opening(self, rules: Rules, name: str, schema: Schema) -> str:
        call_id = f"({rules.marker('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return f"{rules.text(name)} {call_id} {rules.marker('[ARGS]')} {rules.json(schema)}"


class _JSONArray(CallFormat):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}, ...]`"""

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[Call], int]:
        values, end = read_json(text, start + len(self.opening))
        if not (values and isinstance(values, list)):
            raise ValueError("no array")
        return list(map(_named, values)), end

    def _after_opening(self, rules: Rules, name: str, schema: Schema) -> str:
        head, call_id = rules.text(f'{{"name": "{name}", "arguments": '), '/, "id": "[a-zA-Z0-9]{9}"/?'
        return f"{head} {rules.json(schema)} {call_id} {rules.text('}')}"

    def grammar(self, rules: Rules, schemas: Mapping[str, Schema], several: bool) -> str:
        call = super().grammar(rules, schemas, several=False)
        more = f"({rules.text(', ')} {call})*" if several else ""
        return rf"/ ?\[/ {call} {more} {rules.text(']')}"


_TAGS = ("<tool_call>", "</tool_call>")
_MISTRALS = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")

QWEN = _TaggedJSON(
    name="qwen",
    signature=r'<tool_call>\s*\{"name": "probe", "arguments"',
    opening=_TAGS[0],
    markers=_TAGS,
    separator="\n",
)
FORMATS: Sequence[CallFormat] = (
    QWEN,
    _TaggedParameters(
        name="qwen-coder",
        signature=r"<tool_call>\s*<function=probe>",
        opening=_TAGS[0],
        markers=_TAGS,
        separator="\n",
        after_bare_value="\n</parameter>\n</function>",
    ),
    _NameThenJSON(
        name="mistral", signature=r"\[TOOL_CALLS\]probe\[", opening=_MISTRALS[0], markers=_MISTRALS, has_short_ids=True
    ),
    _JSONArray(
        name="mistral-array",
        signature=r'\[TOOL_CALLS\] ?\[\{"name": "probe"',
        opening=_MISTRALS[0],
        markers=_MISTRALS,
        has_short_ids=True,
    ),
    _BareJSON(
        name="llama3",
        signature=r'\{"name": "probe", "parameters": \{"x"',
        opening="{",
        starts_reply=True,
        is_one_a_turn=True,
    ),
)


def may_be_bare_json(start: str) -> bool:
    """Whether a reply that starts so may turn out to be nothing but calls in JSON."""
    start = "".join(start.split(maxsplit=3))
    return any(each.startswith(start) or start.startswith(each) for each in _STARTS_OF_BARE_JSON)


def read_bare_json(text: str, start: int) -> tuple[list[Call], int]:
    """Calls in JSON with no tags, which count only if nothing else follows them."""
    calls: list[Call] = []
    while skip(text, start) < len(text):
        value, end = read_json(text, start)
        calls += map(_exactly_a_call, value if value and isinstance(value, list) else [value])
        start = max(skip(text, end, closing) for closing in (";", "</tool_call>"))
    return calls, len(text)


def schema_of_arguments(function: Function) -> Schema:
    """Arguments that a schema does not name are left out, where that cannot make it unsatisfiable."""
    schema = function.parameters and with_root_inlined(function.parameters)
    if not function.strict:
        return ANY_OBJECT
    if not schema:
        return _NO_ARGUMENTS
    if schema.get("type", "object") != "object":
        raise ValueError(f"the parameters of the tool {function.name} must be of the type object")
    return {**(_NO_ARGUMENTS if tagged_arguments.is_flat(schema) and "properties" in schema else ANY_OBJECT), **schema}


def read_json(text: str, start: int) -> tuple[Any, int]:
    # Models write raw line breaks in strings.
    return json.JSONDecoder(strict=False).raw_decode(text, skip(text, start))


def _read_values_in_tag(text: str, start: int) -> tuple[list[Any], int]:
    """A model may write a list of calls, or several in a row, or one brace too many."""
    value, end = read_json(text, start)
    values = value if isinstance(value, list) else [value]
    while another := _BEFORE_ANOTHER_CALL.match(text, end):
        value, end = read_json(text, another.end())
        values.append(value)
    if _MORE_MEMBERS.match(text, end):
        raise ValueError("it was closed too early, and would lack these arguments")
    stray = _STRAY_CLOSERS.match(text, end)
    return values, stray.end() if stray else end


def skip(text: str, start: int, closing: str = "") -> int:
    """Past whitespace, and the closing marker if the model wrote it."""
    space = _SPACE.match(text, start)
    end = space.end() if space else start
    return end + len(closing) if text.startswith(closing, end) else start


def _exactly_a_call(value: Any) -> Call:
    """Where no tag says that it is one, a record that has a name is not, nor is a tool's definition."""
    call = _named(value)
    if not set(_KEYS_OF_CALL).issuperset(value) or {"arguments", "parameters"}.isdisjoint(value):
        raise ValueError("JSON that is no call")
    return call


def _named(value: Any) -> Call:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("no name")
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
        raise ValueError("no arguments")
    json.dumps(arguments, allow_nan=False)  # Python reads NaN, and no client would
    return value["name"], arguments
