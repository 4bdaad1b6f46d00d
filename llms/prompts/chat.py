"""Turns a conversation into a prompt, with the model's own template."""

from collections.abc import Mapping
from typing import Any

import attrs

from configs.errors import InvalidValueError
from configs.request import Request
from configs.strict import whole_text
from llms.chat import harmony, shown_files
from llms.chat.template import HARMONY, ChatTemplate, own_source, template_of
from llms.chat.turn import Turn
from llms.prompts import next_edit
from llms.text.tokenizer import Tokenizer

_CONTINUE_HERE = "\ufdd1"  # Unicode promises that it is no character


def end_of_turn(tokenizer: Tokenizer) -> tuple[str, ...]:
    """Stop strings, for a model that has no template and so no token that ends its turn."""
    return () if own_source(tokenizer.config) else ("\n\nUser:",)


def rendered(request: Request, tokenizer: Tokenizer) -> Request:
    """Gives a conversation its prompt. Any other request stays as it is."""
    if not request.messages or request.is_chat:
        return request
    options = request.options
    if options.echo:
        raise InvalidValueError("echo is not supported in chat.", "echo")
    if options.add_bos_token is None and own_source(tokenizer.config):  # a template writes the start token itself
        options = attrs.evolve(options, add_bos_token=False)
    return attrs.evolve(request, prompt=tokenizer.unescape(_render(tokenizer, request)), options=options, is_chat=True)


def with_typed_markers_escaped(prompt: str, request: Request, tokenizer: Tokenizer) -> str:
    """Hooks see the plain prompt and may change it. A marker that was typed in a message must still stay text."""
    if not request.messages or _escaped(tokenizer, given := _template_input(request)) == given:
        return prompt
    return tokenizer.escape_like(prompt, _render(tokenizer, request))


def expected_turn(request: Request, tokenizer: Tokenizer) -> Turn | None:
    """What may follow a conversation's prompt. None if that is only text."""
    if not request.messages:
        return None
    template, options = _template(tokenizer, request), request.chat
    thinking, is_thinking = template.thinking, False
    if thinking is HARMONY:  # its messages have headers, unless the prompt ends within one
        thinking = None if options.continue_final_message else thinking
    elif thinking:
        # Earlier text is the user's, and may speak of the markers.
        begun = request.messages[-1]["content"] if options.continue_final_message else ""
        end = str(request.prompt).rstrip()
        is_thinking = end.endswith(thinking.opening + thinking.label) or begun.rfind(thinking.opening) > begun.rfind(
            thinking.closing
        )
        thinking = None if not is_thinking and (begun or end.endswith(thinking.closing)) else thinking
    follows_results = any(each["role"] == "tool" for each in request.messages)
    if not (thinking or options.callable_tools or follows_results):
        return None
    return Turn(
        options=options,
        call_format=template.call_format,
        thinking=thinking,
        is_thinking=is_thinking,
        follows_results=follows_results,
        is_formatted=request.options.output_grammar is not None,
    )


def files_to_edit(request: Request, tokenizer: Tokenizer) -> str:
    """Text that a call will probably quote, and that the prompt has only in another spelling."""
    if not (request.messages and request.chat.callable_tools):
        return ""
    return shown_files.as_quoted_in_calls(request.messages, _template(tokenizer, request).writes_arguments_as_json)


def _template(tokenizer: Tokenizer, request: Request) -> ChatTemplate:
    return template_of(tokenizer.config, with_tools=bool(request.chat.callable_tools))


def _template_input(request: Request) -> dict[str, Any]:
    options = request.chat
    listed = (each for each in options.tools if not each.defer_loading)
    return {
        "messages": list(request.messages),
        # All of them whichever is chosen, so that the prompt stays cached.
        "tools": [each.for_template() for each in listed] if options.callable_tools else [],
        "variables": options.template_variables | {"documents": list(options.documents) or None},
    }


def _escaped(tokenizer: Tokenizer, value: Any) -> Any:
    """Escapes the special tokens that are spelt in any string within the value."""
    if isinstance(value, Mapping):
        return {_escaped(tokenizer, key): _escaped(tokenizer, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(tokenizer, each) for each in value]
    if not isinstance(value, str):
        return value
    escaped = tokenizer.escape(whole_text(value))
    # A next-edit model may have tokens of its own for these, and none of them ends a turn.
    for marker in next_edit.CHAT_MARKERS if escaped != value and next_edit.in_message(value) is not None else ():
        escaped = escaped.replace(tokenizer.escape(marker), marker)
    return escaped


def _render(tokenizer: Tokenizer, request: Request) -> str:
    """A marker typed in a message comes out escaped, so that it cannot end the turn."""
    options, given = request.chat, _escaped(tokenizer, _template_input(request))
    named = {role: tokenizer.named_token(role) or "" for role in ("bos_token", "eos_token", "pad_token", "unk_token")}
    opens_turn = not options.continue_final_message and options.add_generation_prompt is not False
    if options.continue_final_message:
        given["messages"][-1]["content"] += _CONTINUE_HERE + " "  # the space shows whether the template trims
    variables = named | given["variables"] | {"add_generation_prompt": opens_turn}
    template = _template(tokenizer, request)
    if template.thinking is HARMONY and opens_turn and variables.get("enable_thinking") is False:
        # Its template has no such setting, and its models know no lower effort.
        least = variables | {"reasoning_effort": "low"}
        return template.render(given["messages"], given["tools"], least) + harmony.NO_THOUGHTS
    prompt = template.render(given["messages"], given["tools"], variables)
    if not options.continue_final_message:
        return prompt
    before, found, after = prompt.rpartition(_CONTINUE_HERE)
    if not found:
        message = "The model's chat template leaves the last message out, so it cannot be continued."
        raise InvalidValueError(message, "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()
