"""Undoes what a client does to a call's arguments before it sends them back, so that the reply stays cached.

Claude Code puts them in another order and adds defaults, and clients in Go sort them.
"""

import collections
import threading
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from configs.request import Request
from llms.chat.plain_tools import Json
from llms.engine.task import Event

# Calls, keys and items of lists, all together. That is some tens of megabytes at most.
_MOST_ENTRIES = 1 << 17


class WrittenCalls:
    """The order of the keys in one model's latest calls. It keeps no text, and each cache salt finds only its own."""

    def __init__(self) -> None:
        self._layouts = collections.OrderedDict[tuple[str, str], Any]()
        self._entries, self._lock = 0, threading.Lock()

    def noting(self, parse: Callable[[Event], Event], salt: str) -> Callable[[Event], Event]:
        def parse_and_note(event: Event) -> Event:
            event = parse(event)
            for call in event.tool_calls:
                self._note((salt, call.id), _layout_of(call.arguments))
            return event

        return parse_and_note

    def _note(self, name: tuple[str, str], layout: Any) -> None:
        with self._lock:
            self._layouts[name] = layout
            self._entries += _size(layout)
            while self._entries > _MOST_ENTRIES:
                self._entries -= _size(self._layouts.popitem(last=False)[1])

    def restored(self, request: Request) -> Request:
        """Gives the request's earlier calls the order in which they were written. No value is changed."""
        if not any("tool_calls" in each for each in request.messages):
            return request
        schemas = {each.function.name: each.function.parameters for each in request.chat.tools}
        salt = request.options.cache_salt
        messages = (
            {**each, "tool_calls": [self._restored(call, schemas, salt) for call in each["tool_calls"]]}
            if "tool_calls" in each
            else each
            for each in request.messages
        )
        return attrs.evolve(request, messages=tuple(messages))

    def _restored(self, call: Json, schemas: Mapping[str, Any], salt: str) -> Json:
        with self._lock:
            if (name := (salt, call["id"])) not in self._layouts:
                return call
            self._layouts.move_to_end(name)
            layout = self._layouts[name]
        function = call["function"]
        arguments = _in_order(function["arguments"], layout, schemas.get(function["name"]))
        return {**call, "function": {**function, "arguments": arguments}}


def _layout_of(value: Any, depth: int = 8) -> Any:
    """The same objects and lists, with None for all else. An object gives each key's place and layout, by its hash."""
    if isinstance(value, Mapping) and depth:
        return {hash(name): (place, _layout_of(value[name], depth - 1)) for place, name in enumerate(value)}
    return [_layout_of(each, depth - 1) for each in value] if isinstance(value, list) and depth else None


def _size(layout: Any) -> int:
    inner = (each for _, each in layout.values()) if isinstance(layout, dict) else layout or ()
    return 1 + sum(map(_size, inner))


def _in_order(value: Any, layout: Any, schema: Any) -> Any:
    """What the client added goes last, or is left out if it is the schema's default."""
    if isinstance(value, list) and isinstance(layout, list) and len(value) == len(layout):
        return [_in_order(*pair, _part(schema, "items")) for pair in zip(value, layout, strict=True)]
    if not (isinstance(value, Mapping) and isinstance(layout, dict)):
        return value
    schemas = {name: _part(_part(schema, "properties"), name) for name in value}
    places = sorted((*layout[hash(name)], name) for name in value if hash(name) in layout)
    written = {name: _in_order(value[name], inner, schemas[name]) for _, inner, name in places}
    added = (name for name in value if name not in written)
    return written | {name: value[name] for name in added if value[name] != _part(schemas[name], "default")}


def _part(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, Mapping) else None
