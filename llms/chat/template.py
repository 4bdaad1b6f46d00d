"""A model's chat template, and what it shows of the model: how it calls tools, and how it marks its thinking."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import attrs
import jinja2
import jinja2.sandbox

from configs.errors import InvalidValueError
from llms.chat import calls, earlier_thinking, harmony, history, keyed_calls
from llms.chat.plain_tools import Json, as_plain_messages

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_PROBE_TOOL = {"name": "probe", "description": "A tool to show.", "parameters": {"type": "object", "properties": {}}}
_PROBE_CALL = {"id": "probe0000", "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}


@attrs.frozen
class Thinking:
    opening: str
    closing: str
    label: str = ""
    """Plain text that follows the opening marker."""


HARMONY = Thinking("<|channel|>", "<|end|>", "analysis<|message|>")
_THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>", "<channel|>", "thought"),
)
_CALL_FORMATS = (*calls.FORMATS, *keyed_calls.FORMATS, harmony.CALLS)


def own_source(tokenizer_config: Mapping[str, Any], with_tools: bool = False) -> str | None:
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):
        named = {each["name"]: each["template"] for each in template}
        template = (with_tools and named.get("tool_use")) or named.get("default")
    return template or None


def template_of(tokenizer_config: Mapping[str, Any], with_tools: bool = False) -> "ChatTemplate":
    return _template(own_source(tokenizer_config, with_tools) or PLAIN_TEMPLATE)


def read_template(path: str) -> str:
    try:
        compile_template(source := Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, jinja2.TemplateError) as error:
        raise InvalidValueError(f"The chat template {path} cannot be read: {error}.", "chat_template") from None
    return source


@functools.lru_cache(16)
def _template(source: str) -> "ChatTemplate":
    return ChatTemplate(source)


class ChatTemplate:
    def __init__(self, source: str) -> None:
        self.source = source
        marked = (each for each in _THINKING if each.opening in source or each.closing in source)
        self.thinking = (
            HARMONY if all(each in source for each in ("<|channel|>", "<|message|>")) else next(marked, None)
        )

    @property
    def call_format(self) -> calls.CallFormat:
        return self._own_call_format or calls.QWEN

    @functools.cached_property
    def writes_arguments_as_json(self) -> bool:
        """Whether a line break in a call's argument is escaped."""
        call = {**_PROBE_CALL, "function": {"name": "probe", "arguments": {"x": "One\nTwo"}}}
        return not self._own_call_format or "One\nTwo" not in self._probe_call(call)

    def render(self, messages: Sequence[Json], tools: Sequence[Json], variables: Mapping[str, Any]) -> str:
        # Some clients list their tools in another order each time.
        messages, tools = (
            history.without_billing_header(messages),
            sorted(tools, key=lambda each: each["function"]["name"]),
        )
        if self.thinking is HARMONY:
            messages = list(harmony.with_thinking(messages))
        if self.call_format.is_one_a_turn:
            messages = list(history.with_one_call_in_each(messages))
        messages = history.with_results_matched(self._with_system_messages_shown(messages))
        if self._needs_alternating_roles:
            messages = list(history.with_users_messages_joined(messages))
        if tools or any(each["role"] == "tool" or "tool_calls" in each for each in messages):
            if not self._own_call_format:
                messages, tools = as_plain_messages(messages, tools), ()
            else:
                tools = tools if self._takes_bare_tools else list(map(_with_every_field, tools))
                messages = list(history.with_short_ids(messages)) if self._own_call_format.has_short_ids else messages

        def lay_out(part: Sequence[Json], is_whole: bool) -> str:
            # There may be a thousand runs, and a template needs to know only that there are tools.
            listed = tools if is_whole else tools and [{"type": "function", "function": _PROBE_TOOL}]
            return self._compiled.render({"documents": None, **variables, "messages": part, "tools": listed or None})

        try:
            if self.thinking and variables.get("preserve_thinking") is not False:
                return earlier_thinking.with_runs_unchanged(messages, lay_out)
            return lay_out(messages, is_whole=True)
        except Exception as error:  # a template is a program, and may raise anything
            cause = "The model's chat template refuses these messages"
            raise InvalidValueError(f"{cause}: {error}", "messages", without_input=f"{cause}.") from None

    @functools.cached_property
    def _with_system_messages_shown(self) -> Callable[[Sequence[Json]], Sequence[Json]]:
        """Some templates refuse a second system message, or even a first. Some leave it out, or move it to the top."""
        roles = ("system", "system", "user", "system", "assistant", "system", "user")
        if self._shows(*roles) or not self._shows("user"):
            return list
        return history.with_one_system_message if self._shows("system", "user") else history.without_system_messages

    @functools.cached_property
    def _needs_alternating_roles(self) -> bool:
        return self._shows("user") and not self._shows("user", "user")

    @functools.cached_property
    def _takes_bare_tools(self) -> bool:
        """A tool needs only a name, but some templates read its other fields without asking whether they are there."""
        bare = ({"name": "probe"}, {"name": "other", "parameters": {"type": "object"}})
        tools = [{"type": "function", "function": each} for each in bare]
        return bool(self._probe([{"role": "user", "content": "Call it."}], tools))

    def _shows(self, *roles: str) -> bool:
        messages = [{"role": role, "content": f"Probe {place}."} for place, role in enumerate(roles)]
        shown = self._probe(messages)
        return re.search(".*".join(each["content"] for each in messages), shown, re.DOTALL) is not None

    def _probe(self, messages: Sequence[Json], tools: Sequence[Json] | None = None) -> str:
        """What the template makes of these, or nothing if it refuses them."""
        try:
            return self._compiled.render(messages=messages, tools=tools, bos_token="", eos_token="")
        except Exception:
            return ""

    def _probe_call(self, call: Json) -> str:
        messages: list[Json] = [
            {"role": "user", "content": "Call it."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        return self._probe(messages, [{"type": "function", "function": _PROBE_TOOL}])

    @functools.cached_property
    def _own_call_format(self) -> calls.CallFormat | None:
        """Found by letting the template write a call, since one architecture comes with several formats."""
        shown = self._probe_call(_PROBE_CALL)
        if str(_PROBE_TOOL["description"]) not in shown:
            return None
        return next((each for each in _CALL_FORMATS if re.search(each.signature, shown)), None)

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        return compile_template(self.source)


def _with_every_field(tool: Json) -> Json:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
    return {**tool, "function": {**function, "description": function.get("description", ""), "parameters": parameters}}


def compile_template(source: str) -> jinja2.Template:
    """Compiles a Jinja chat template, with the settings and helpers that transformers gives one."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, **options: Any) -> str:
        return json.dumps(value, **{"ensure_ascii": False, **options})

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= {
        "raise_exception": raise_exception,
        "strftime_now": lambda form: f"{datetime.datetime.now():{form}}",
    }
    # `generation` blocks only mark the assistant's text for training.
    source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)
    return environment.from_string(re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source))
