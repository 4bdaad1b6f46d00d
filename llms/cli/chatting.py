"""`tabstop chat`: a conversation in the terminal."""

import contextlib
import re
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import click

from configs.errors import InvalidValueError, TabstopError
from configs.strict import decode_text
from llms.base import LLM
from llms.cli.remote import Remote
from llms.engine.task import Event

Messages = Sequence[Mapping[str, Any]]
Ask = Callable[[Messages], Generator[Event, None, None]]

_FENCE = '"""'
# A reply must not be able to give the terminal commands.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def through_server(server: Remote, model: str | None, options: Mapping[str, Any]) -> Ask:
    def ask(messages: Messages) -> Generator[Event, None, None]:
        for chunk in server.events("/v1/chat/completions", {"model": model, "messages": messages, **options}):
            delta, finish_reason = chunk["choices"][0]["delta"], chunk["choices"][0]["finish_reason"]
            yield Event(
                0, delta.get("content", ""), finish_reason=finish_reason, reasoning=delta.get("reasoning_content", "")
            )

    return ask


def in_this_process(llm: LLM, options: Mapping[str, Any]) -> Ask:
    return lambda messages: iter(llm.stream_chat(messages, **options))


def converse(ask: Ask, name: str, system: str | None) -> None:
    """Input that is piped in is one question."""
    opening = [{"role": "system", "content": system}] if system else []
    if not sys.stdin.isatty():
        if not (question := decode_text(sys.stdin.buffer.read(), "Standard input").strip()):
            raise InvalidValueError("Standard input is empty.")
        _print_reply(ask, [*opening, {"role": "user", "content": question}], [])
        return
    import readline  # noqa: F401  # it gives `input` a history and line editing

    click.echo(f"Chat with {name}. {_FENCE} opens and closes several lines, /clear starts anew, and Ctrl+D ends.")
    history: list[Mapping[str, Any]] = []
    while (typed := _read_question()) is not None:
        if typed == "/clear":
            history.clear()
        elif typed:
            asked, said = {"role": "user", "content": typed}, list[str]()
            try:
                _print_reply(ask, [*opening, *history, asked], said)
            except KeyboardInterrupt:
                click.echo()
            except TabstopError as error:
                click.echo(f"Error: {error}", err=True)
            if said:
                history += [asked, {"role": "assistant", "content": "".join(said)}]


def _read_question() -> str | None:
    try:
        lines = [input("\n> ")]
        while lines[0].startswith(_FENCE) and "\n".join(lines).count(_FENCE) < 2:
            lines.append(input(". "))
    except KeyboardInterrupt:
        return ""
    except EOFError:
        click.echo()
        return None
    text = "\n".join(lines).strip()
    text = text[len(_FENCE) :].removesuffix(_FENCE).strip("\n") if text.startswith(_FENCE) else text
    return None if text == "/bye" else text


def _print_reply(ask: Ask, messages: Messages, said: list[str]) -> None:
    """Thinking goes to standard error. `said` gets the text as it comes, so that it outlasts Ctrl+C."""
    is_thinking = is_cut = False
    with contextlib.closing(ask(messages)) as events:
        for event in events:
            click.secho(
                _CONTROL.sub("", event.reasoning) + "\n\n" * (is_thinking and bool(event.text)),
                nl=False,
                dim=True,
                err=True,
            )
            sys.stdout.write(_CONTROL.sub("", event.text) if sys.stdout.isatty() else event.text)
            sys.stdout.flush()
            said += filter(None, [event.text])
            is_thinking, is_cut = not said and (is_thinking or bool(event.reasoning)), event.finish_reason == "length"
    click.echo()
    if is_cut:
        click.secho("(The reply was cut off at its limit.)", dim=True, err=True)
