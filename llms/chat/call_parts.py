"""Streams the arguments of tool calls while the model is still writing them.

A call's text so far is given the ending that it lacks, and is read as any whole call is. So no format needs a
second parser, and the parts of a call join to the same JSON that an unstreamed reply has.
"""

import json
import re
import secrets
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from llms.chat import tagged_arguments
from llms.chat.calls import Call, skip
from llms.chat.turn import Turn
from llms.engine.task import CallPart, ToolCall

_ID_LETTERS = string.ascii_letters + string.digits
_WRITTEN_UP_TO = "\ufdd2"  # Unicode promises that it is no character
# A long call is read again only once it has grown by this share, or the time would grow with its length squared.
_GROWTH = 1 / 256
# What may turn out to end a value, and so be no part of it.
_TRAILING_TAGS = re.compile(r"(?:\s|<[^<>\n]{0,64}+>?)++\Z")
_TAIL_LENGTH = 256
# The first kind of string is Gemma's.
_STRING_OR_BRACKET = re.compile(r'(<\|"\|>).*?(?:\1|\Z)|(")(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
_HALF_A_PAIR = re.compile(r"[\ud800-\udbff]\Z")


def arguments_json(arguments: Mapping[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False)


class CallParts:
    """The parts of one choice's calls. Only a call that is known to be whole gets its closing brace."""

    def __init__(self, turn: Turn) -> None:
        self._format, self._tools = turn.call_format, turn.tools
        self._most_calls = None if turn.may_call_several else 1
        self._whole_ids: list[str] = []
        self._open: CallPart | None = None
        """All that has been sent of the call that is under way."""
        self._begun_calls = self._end_of_whole_calls = self._read_length = 0

    def feed(self, text: str) -> list[CallPart]:
        """`text` is the answer so far, from its first call on. Calls stream as long as nothing stands between them."""
        if len(text) - self._read_length <= _GROWTH * (len(text) - self._end_of_whole_calls):
            return []
        self._read_length = len(text)
        return list(self._new_parts(text))

    def finish(self, calls: Sequence[Call]) -> tuple[list[ToolCall], list[CallPart]]:
        """Given the calls of the whole reply, returns them with their ids, and the parts that are still to send."""
        calls = calls[: self._most_calls]
        parts = [part for call in calls[len(self._whole_ids) :] for part in self._send_whole(call)]
        return [ToolCall(id_, *call) for id_, call in zip(self._whole_ids, calls, strict=False)], parts

    def _new_parts(self, text: str) -> Iterator[CallPart]:
        opening = self._format.opening
        while len(self._whole_ids) != self._most_calls:
            rest = text[self._end_of_whole_calls :].lstrip()
            if not rest.startswith(opening):
                return
            written = rest[:-_TAIL_LENGTH] + _TRAILING_TAGS.sub("", rest[-_TAIL_LENGTH:])
            marked = written + _WRITTEN_UP_TO
            try:
                ending = self._format.after_bare_value or _json_ending(marked)
                (call, *others), end = self._format.read(marked + ending, 0, self._tools)
            except (ValueError, RecursionError):
                return
            if others or skip(written, end, opening) == end:
                yield from self._send_start(call)
                return
            yield from self._send_whole(call)
            self._end_of_whole_calls = len(text) - len(rest) + end

    def _send_start(self, call: Call) -> Iterator[CallPart]:
        name, arguments = call
        start, is_open, _ = arguments_json(arguments).partition(_WRITTEN_UP_TO)
        start = _HALF_A_PAIR.sub("", start)
        if is_open and self._ends_in_string(call) and (not self._open or self._continues(name, start)):
            yield from self._send(name, start)

    def _send_whole(self, call: Call) -> Iterator[CallPart]:
        name, whole = call[0], arguments_json(call[1])
        if not self._continues(name, whole):  # the call under way broke, or its end changed how its start is read
            self._open = None
        for part in self._send(name, whole):
            self._whole_ids.append(part.id)
            yield part
        self._open = None

    def _continues(self, name: str, arguments: str) -> bool:
        return self._open is not None and self._open.name == name and arguments.startswith(self._open.arguments)

    def _send(self, name: str, arguments: str) -> Iterator[CallPart]:
        if not (before := self._open):
            self._open = CallPart(self._begun_calls, _new_id(), name, arguments, is_first=True)
            self._begun_calls += 1
            yield self._open
        elif new := arguments[len(before.arguments) :]:
            self._open = attrs.evolve(before, arguments=arguments)
            yield attrs.evolve(before, arguments=new, is_first=False)

    def _ends_in_string(self, call: Call) -> bool:
        """Where values stand bare, the start of a number or of a list is read as a string too."""
        if not self._format.after_bare_value:
            return True
        name, arguments = call
        key, value = list(arguments.items())[-1]
        if not (tool := self._tools.get(name)):
            return False
        start = str(value).removesuffix(_WRITTEN_UP_TO)
        return tagged_arguments.starts_string(start, key, tool.parameters or {}, tool.strict)


def _json_ending(text: str) -> str:
    """Closes the string in which the text ends, and the brackets that are open."""
    closers: list[str] = []
    for found in _STRING_OR_BRACKET.finditer(text):
        if quote := found[1] or found[2]:
            closers += [quote] if found.end() == len(text) else []
        elif found[0] in "[{":
            closers.append("]" if found[0] == "[" else "}")
        else:
            del closers[-1:]
    return "".join(reversed(closers))


def _new_id() -> str:
    """Nine letters and digits, which is all that Mistral's templates take."""
    return "".join(secrets.choice(_ID_LETTERS) for _ in range(9))
