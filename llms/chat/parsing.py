"""Moves thinking and tool calls out of a reply's text, as it streams. What is not a whole call stays text."""

import collections
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import attrs

from configs.chat import Function
from llms.chat.call_parts import CallParts, arguments_json
from llms.chat.calls import (
    FUNCTION_OPENING,
    RESULT_CLOSING,
    RESULT_OPENING,
    Call,
    may_be_bare_json,
    read_bare_json,
)
from llms.chat.thinking import thoughts_of
from llms.chat.turn import Turn
from llms.engine.task import CallPart, Event, ToolCall
from llms.text.filters import before_possible

FollowsSchema = Callable[[Call, Function], bool]

# Markdown's code, in a text whose markup is blanked out with NULs. A fence that is left open counts if text ends it.
_FENCED = r"^[ \t]*(?P<fence>`{3,}+|~{3,}+)[^`\n]*\n(?s:.*?)(?:^[ \t]*(?P=fence)|[^\0\s]\s*\Z)"
_CODE = re.compile(_FENCED + r"|(?<!`)(?P<ticks>`++).+?(?P=ticks)", re.MULTILINE)
_BROKEN_FUNCTION = re.compile(r"<tool_call>\s*<function=.*?(?:</tool_call>|\Z)", re.DOTALL)


class EventParser:
    def __init__(self, turn: Turn, follows_schema: FollowsSchema) -> None:
        self._turn = turn
        self._choices = collections.defaultdict[int, _Choice](lambda: _Choice(turn, follows_schema))

    def __call__(self, event: Event) -> Event:
        choice = self._choices[event.index]
        thought, text, calls = choice.feed(event.text, event.finish_reason)
        made, parts = choice.parts.finish(calls) if event.finish_reason else ([], choice.parts.feed(choice.calls_text))
        if self._turn.options.reasoning_format == "none":
            thought, text = "", thought + text
        return attrs.evolve(
            event,
            text=text,
            reasoning=thought if self._turn.options.include_reasoning else "",
            tool_calls=tuple(made),
            call_parts=tuple(parts),
            finish_reason="tool_calls" if calls and event.finish_reason == "stop" else event.finish_reason,
        )


@attrs.frozen
class _Markup:
    """A stretch of a reply that is not for the reader: calls, or a tag."""

    start: int
    end: int
    calls: Sequence[Call] = ()
    tag: str = ""


class _Choice:
    def __init__(self, turn: Turn, follows_schema: FollowsSchema) -> None:
        self._turn, self._thoughts = turn, thoughts_of(turn)
        self._keeps_markers = turn.options.reasoning_format == "none"
        self._thinking = _Section(turn, follows_schema, is_answer=False)
        self._answer = _Section(turn, follows_schema, is_answer=True)
        self._last_thoughts: list[_Markup] | None = None
        """The calls that ended the thinking. None until it has ended."""
        self.parts = CallParts(turn)

    @property
    def calls_text(self) -> str:
        """The answer from its first call on, or nothing until it is certain that a call begins there."""
        start = self._answer.start_of_calls
        return "" if start is None else self._answer.text[start:]

    def feed(self, text: str, finish_reason: str | None) -> tuple[str, str, list[Call]]:
        """The new thinking, the new content, and at the end the calls."""
        is_last = finish_reason is not None
        split = self._thoughts.feed_with_markers if self._keeps_markers else self._thoughts.feed
        thought, answer = split(text, is_last)
        self._thinking.text += thought
        self._answer.text += answer
        if self._last_thoughts is None and (self._thoughts.has_ended or is_last):
            is_whole = self._thoughts.has_ended or finish_reason == "stop"
            self._last_thoughts = self._calls_that_end_thinking() if is_whole else []
        if not is_last:
            if self._last_thoughts is None:
                return self._thinking.release_plain(), "", []
            # Whether those calls count depends on the answer.
            return ("", "", []) if self._last_thoughts else (self._thinking.release(), self._answer.release_plain(), [])
        in_answer = self._answer.markup()
        in_thinking = [] if any(each.calls for each in in_answer) else self._last_thoughts or []
        calls = [call for each in (*in_thinking, *in_answer) for call in each.calls]
        return self._thinking.release(in_thinking), self._answer.release(in_answer), calls

    def _calls_that_end_thinking(self) -> list[_Markup]:
        text, markers = self._thinking.text, self._turn.thinking
        end = len(text.rstrip().removesuffix(markers.closing if markers else ""))
        last: list[_Markup] = []
        for each in reversed(self._thinking.markup()):
            if not each.calls or text[each.end : end].strip():
                break
            last, end = [each, *last], each.start
        return last


class _Section:
    """The thinking or the answer. From the first opening on it is held, since only its end shows what is a call."""

    def __init__(self, turn: Turn, follows_schema: FollowsSchema, is_answer: bool) -> None:
        self.text = ""
        self.start_of_calls: int | None = None
        """Where the first opening stands, if no later text can put it inside Markdown's code."""
        if turn.call_format.starts_reply and turn.constrains_calls and not turn.is_formatted:
            self.start_of_calls = 0  # the grammar lets nothing else start with that opening
        self._released, self._is_holding = 0, False
        self._format, self._tools = turn.call_format, turn.tools
        self._follows_schema, self._is_answer = follows_schema, is_answer
        self._openings = [self._format.opening] if self._tools and not self._format.starts_reply else []
        if is_answer and turn.is_formatted:  # what the request's own grammar allows is content
            self._may_be_json = bool(self._tools) and self._format.starts_reply
            return
        self._may_be_json = bool(self._tools) and is_answer
        if self._format.has_tags:
            self._openings += [FUNCTION_OPENING] if self._tools else []
            self._openings += [RESULT_OPENING] if is_answer and (self._tools or turn.follows_results) else []

    def release_plain(self) -> str:
        """The new text that cannot turn out to be markup, or the whitespace before some."""
        if self._is_holding or self._starts_like_json():
            return ""
        held = self.text[self._released :]
        found = [at for each in self._openings if (at := held.find(each)) >= 0]
        self._is_holding = bool(found)
        if found and not _may_be_in_code(before := self.text[: self._released + min(found)]):
            self.start_of_calls = len(before)
        plain = held[: min(found)] if found else before_possible(self._openings, held)
        plain = plain.rstrip() if self._openings else plain
        self._released += len(plain)
        return plain

    def release(self, markup: Sequence[_Markup] = ()) -> str:
        """Returns all the text that was held back, without the given markup and the whitespace before it."""
        kept, start, self._released = [], self._released, len(self.text)
        for each in markup:
            kept.append(self.text[start : each.start].rstrip())
            start = each.end
        rest = self.text[start:]
        is_trimmed = markup and (self._is_answer or rest.isspace())
        return "".join(kept) + (rest.rstrip() if is_trimmed else rest)

    def markup(self) -> list[_Markup]:
        if self._starts_like_json() and (whole := self._calls_at(0, is_bare=True)):
            return [whole]
        kept: list[_Markup] = []
        has_called = is_in_result = False
        for each in self._outside_code(list(self._candidates())):
            if each.tag == RESULT_OPENING:
                if has_called:  # the model goes on to make up the result
                    return [*kept, _Markup(each.start, len(self.text))]
                if not self._starts_line(each.start):
                    continue
                if not self.text[: each.start].strip():
                    each = attrs.evolve(each, end=len(self.text) - len(self.text[each.end :].lstrip("\n ")))
            elif each.tag and not is_in_result:
                continue
            kept.append(each)
            has_called = has_called or bool(each.calls)
            is_in_result = each.tag == RESULT_OPENING if each.tag else is_in_result
        return kept

    def _candidates(self) -> Iterator[_Markup]:
        markers = [*self._openings, *([RESULT_CLOSING] if RESULT_OPENING in self._openings else [])]
        pattern, at = re.compile("|".join(map(re.escape, markers))), 0
        while markers and (found := pattern.search(self.text, at)):
            if calls := self._calls_at(found.start()):
                yield calls
            elif found[0] in (RESULT_OPENING, RESULT_CLOSING):
                yield _Markup(*found.span(), tag=found[0])
            # The value in a broken call may quote another.
            at = calls.end if calls else (_BROKEN_FUNCTION.match(self.text, found.start()) or found).end()

    def _calls_at(self, start: int, is_bare: bool = False) -> _Markup | None:
        text, form = self.text, self._format
        try:
            calls, end = read_bare_json(text, start) if is_bare else form.read(text, start, self._tools)
        except (ValueError, RecursionError):
            return None
        is_in_form = self._is_answer and text[start:end].lstrip().startswith(form.opening)
        if is_in_form and not is_bare:
            return _Markup(start, end, calls)
        if text.startswith(FUNCTION_OPENING, start) and not (
            self._starts_line(start) or text.endswith("call>", 0, end)
        ):
            return None
        # A call that is out of its form must name a tool, and no grammar has checked its arguments.
        for call in calls:
            tool = self._tools.get(call[0])
            if not tool or (tool.strict and not is_in_form and not self._follows_schema(call, tool)):
                return None
        return _Markup(start, end, calls) if calls else None

    def _outside_code(self, candidates: Sequence[_Markup]) -> Iterator[_Markup]:
        """In a code block or span, a call is only shown. The backticks in a call's own arguments do not count."""
        prose, start = [], 0
        for each in candidates:
            prose += [self.text[start : each.start], "\0" * (each.end - each.start)]
            start = each.end
        code = [each.span() for each in _CODE.finditer("".join([*prose, self.text[start:]]))] if candidates else []
        return (each for each in candidates if not any(first <= each.start < last for first, last in code))

    def _starts_like_json(self) -> bool:
        return self._may_be_json and may_be_bare_json(self.text)

    def _starts_line(self, at: int) -> bool:
        return self.text[at - 1 : at] == "\n" or not self.text[:at].strip()


def _may_be_in_code(before: str) -> bool:
    """Whether a block or a span of code is open after this text."""
    prose = _CODE.sub("", f"{before}\0\nmore")
    return not prose.endswith("\0\nmore") or "`" in prose.split("\n")[-2]


def in_order(event: Event) -> Iterator[tuple[Literal["reasoning", "text"], str] | tuple[Literal["call"], CallPart]]:
    """What is new in an event, for a protocol that must end each block of a reply before it begins the next."""
    yield from (("call", part) for part in event.call_parts if not part.is_first)
    if event.reasoning:
        yield "reasoning", event.reasoning
    if event.text:
        yield "text", event.text
    yield from (("call", part) for part in event.call_parts if part.is_first)


def as_message(choice: Event) -> dict[str, Any]:
    """The reply as a message in OpenAI's form, which the next request can send back."""
    message: dict[str, Any] = {"role": "assistant", "content": choice.text or (None if choice.tool_calls else "")}
    if choice.reasoning:
        message["reasoning_content"] = choice.reasoning
    if choice.tool_calls:
        message["tool_calls"] = list(map(_as_tool_call, choice.tool_calls))
    return message


def _as_tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": arguments_json(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}
