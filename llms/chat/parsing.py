"""Moves thinking and tool calls out of a reply's text, as it streams. What is not a whole call stays text."""

import collections
import secrets
import string

import attrs

from llms.chat.calls import Call
from llms.chat.turn import Turn
from llms.engine.task import Event, ToolCall

_ID_LETTERS = string.ascii_letters + string.digits


class EventParser:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._thoughts = collections.defaultdict[int, _Thoughts](lambda: _Thoughts(turn))
        self._calls = collections.defaultdict[int, _Calls](lambda: _Calls(turn))

    def __call__(self, event: Event) -> Event:
        options, is_last = self._turn.options, event.finish_reason is not None
        thoughts, unparsed, thought = self._thoughts[event.index], "", ""
        if options.reasoning_format == "none":
            unparsed, rest = thoughts.feed_unparsed(event.text, is_last)
        else:
            thought, rest = thoughts.feed(event.text, is_last)
        text, calls = self._calls[event.index].feed(rest, is_last)
        return attrs.evolve(
            event,
            text=unparsed + text,
            reasoning=thought if options.include_reasoning else "",
            tool_calls=tuple(
                ToolCall(_new_id(), *call) for call in calls[: None if self._turn.may_call_several else 1]
            ),
            finish_reason="tool_calls" if calls and event.finish_reason == "stop" else event.finish_reason,
        )


class _Thoughts:
    """The line breaks around the thinking belong to neither part."""

    def __init__(self, turn: Turn) -> None:
        self._markers = turn.thinking
        self._is_inside = self._drops_line_breaks = bool(self._markers) and turn.is_thinking
        self._held = ""

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """The new thinking, and the new text after it."""
        self._held += text
        if self._markers and not self._is_inside:
            start, opening = self._held.lstrip(), self._markers.opening
            if start.startswith(opening):
                self._held, self._is_inside, self._drops_line_breaks = start.removeprefix(opening), True, True
            elif opening.startswith(start) and not is_last:
                return "", ""
            else:
                self._markers = None
        self._drop_line_breaks()
        thought = ""
        if self._markers:
            thought, closing, after = self._held.partition(self._markers.closing)
            if not closing:
                thought = thought if is_last else _before_possible(self._markers.closing, thought).rstrip("\n")
                self._held = self._held[len(thought) :]
                return thought, ""
            self._held, self._markers, self._drops_line_breaks = after, None, True
            self._drop_line_breaks()
        rest, self._held = self._held, ""
        return thought.rstrip("\n"), rest

    def feed_unparsed(self, text: str, is_last: bool) -> tuple[str, str]:
        """The same, but the thinking keeps its markers and line breaks."""
        pending = self._held + text
        _, rest = self.feed(text, is_last)
        return pending[: len(pending) - len(rest) - len(self._held)], rest

    def _drop_line_breaks(self) -> None:
        if self._drops_line_breaks:
            self._held = self._held.lstrip("\n")
            self._drops_line_breaks = not self._held


class _Calls:
    """From the first opening on, all is held until the reply ends. Only then is it known to be whole."""

    def __init__(self, turn: Turn) -> None:
        self._format, self._tools = turn.call_format, turn.tools
        self._may_call, self._is_calling, self._held = bool(turn.tools), False, ""

    def feed(self, text: str, is_last: bool) -> tuple[str, list[Call]]:
        self._held += text
        opening, start = self._format.opening, self._held.lstrip()
        if self._format.starts_reply and start and not start.startswith(opening):
            self._may_call = False
        if not self._may_call:
            return self._release(self._held), []
        if is_last:
            return self._read_all()
        if self._is_calling:
            return "", []
        before, found, _ = self._held.partition(opening)
        self._is_calling = bool(found)
        return self._release((before if found else _before_possible(opening, before)).rstrip()), []

    def _release(self, text: str) -> str:
        self._held = self._held[len(text) :]
        return text

    def _read_all(self) -> tuple[str, list[Call]]:
        text, form = self._held, self._format
        between, calls, kept_from, at = [], [], 0, 0
        while (at := text.find(form.opening, at)) >= 0:
            try:
                found, end = form.read(text, at, self._tools)
            except (ValueError, RecursionError):
                if form.starts_reply:
                    break
                at += len(form.opening)
                continue
            between.append(text[kept_from:at].rstrip())
            calls += found
            kept_from = at = end
        rest = text[kept_from:]
        return "".join(between) + (rest.rstrip() if calls else rest), calls


def _before_possible(marker: str, text: str) -> str:
    """Without an end that may be the marker's start."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return text[: next((at for at in starts if marker.startswith(text[at:])), None)]


def _new_id() -> str:
    """Nine letters and digits, which is all that Mistral's templates take."""
    return "".join(secrets.choice(_ID_LETTERS) for _ in range(9))
