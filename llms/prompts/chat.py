"""Turns a conversation into a prompt, with the model's own template."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import attrs
import jinja2
import jinja2.sandbox

from configs.errors import InvalidValueError
from configs.request import Request
from llms.prompts import next_edit
from llms.text.tokenizer import Tokenizer

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


def own_template(tokenizer: Tokenizer) -> str | None:
    template = tokenizer.config.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template or None


def end_of_turn(tokenizer: Tokenizer) -> tuple[str, ...]:
    """Stop strings, for a model that has no template and so no token that ends its turn."""
    return () if own_template(tokenizer) else ("\n\nUser:",)


def rendered(request: Request, tokenizer: Tokenizer) -> Request:
    """Gives a conversation its prompt. Any other request stays as it is."""
    if not request.messages or request.is_chat:
        return request
    options = request.options
    if options.add_bos_token is None and own_template(tokenizer):  # a template writes the start token itself
        options = attrs.evolve(options, add_bos_token=False)
    prompt = tokenizer.unescape(_render(tokenizer, request.messages))
    return attrs.evolve(request, prompt=prompt, options=options, is_chat=True)


def with_typed_markers_escaped(request: Request, tokenizer: Tokenizer) -> Request:
    """Hooks see the plain prompt and may change it. A marker that was typed in a message must still stay text."""
    if not any(_escaped(tokenizer, each["content"]) != each["content"] for each in request.messages):
        return request
    return attrs.evolve(
        request, prompt=tokenizer.escape_like(str(request.prompt), _render(tokenizer, request.messages))
    )


def _escaped(tokenizer: Tokenizer, content: str) -> str:
    escaped = tokenizer.escape(content)
    # A next-edit model may have tokens of its own for these, and none of them ends a turn.
    for marker in next_edit.CHAT_MARKERS if escaped != content and next_edit.in_message(content) is not None else ():
        escaped = escaped.replace(tokenizer.escape(marker), marker)
    return escaped


def _render(tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]]) -> str:
    """A marker typed in a message comes out escaped, so that it cannot end the turn."""
    escaped = [{**message, "content": _escaped(tokenizer, message["content"])} for message in messages]
    named = {role: tokenizer.named_token(role) or "" for role in ("bos_token", "eos_token", "pad_token", "unk_token")}
    try:
        template = _compile(own_template(tokenizer) or PLAIN_TEMPLATE)
        return template.render(messages=escaped, add_generation_prompt=True, **named)
    except (jinja2.TemplateError, TypeError) as error:
        cause = "The model's chat template refuses these messages"
        raise InvalidValueError(f"{cause}: {error}", "messages", without_input=f"{cause}.") from None


@functools.lru_cache(8)
def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers that transformers gives a template."""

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
