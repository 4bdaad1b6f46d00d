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

_MOST_CALLS = 1 << 14


class WrittenCalls:
    """The order of the keys in one model's latest calls, by their ids. It keeps no values."""

    def __init__(self) -> None:
        self._keys = collections.OrderedDict[str, Any]()
        self._lock = threading.Lock()

    def noting(self, parse: Callable[[Event], Event]) -> Callable[[Event], Event]:
        def parse_and_note(event: Event) -> Event:
            event = parse(event)
            for call in event.tool_calls:
                with self._lock:
                    self._keys[call.id] = _keys_of(call.arguments)
                    if len(self._keys) > _MOST_CALLS:
                        self._keys.popitem(last=False)
            return event

        return parse_and_note

    def restored(self, request: Request) -> Request:
        """Gives the request's earlier calls the order in which they were written. No value is changed."""
        if not any("tool_calls" in each for each in request.messages):
            return request
        schemas = {each.function.name: each.function.parameters for each in request.chat.tools}
        messages = (
            {**each, "tool_calls": [self._restored(call, schemas) for call in each["tool_calls"]]}
            if "tool_calls" in each
            else each
            for each in request.messages
        )
        return attrs.evolve(request, messages=tuple(messages))

    def _restored(self, call: Json, schemas: Mapping[str, Any]) -> Json:
        with self._lock:
            if call["id"] not in self._keys:
                return call
            self._keys.move_to_end(call["id"])
            keys = self._keys[call["id"]]
        function = call["function"]
        arguments = _in_order(function["arguments"], keys, schemas.get(function["name"]))
        return {**call, "function": {**function, "arguments": arguments}}


def _keys_of(value: Any, depth: int = 8) -> Any:
    """The same objects and lists, with None for all else."""
    if isinstance(value, Mapping) and depth:
        return {name: _keys_of(each, depth - 1) for name, each in value.items()}
    return [_keys_of(each, depth - 1) for each in value] if isinstance(value, list) and depth else None


def _in_order(value: Any, keys: Any, schema: Any) -> Any:
    """What the client added goes last, or is left out if it is the schema's default."""
    if isinstance(value, list) and isinstance(keys, list) and len(value) == len(keys):
        return [_in_order(*pair, _part(schema, "items")) for pair in zip(value, keys, strict=True)]
    if not (isinstance(value, Mapping) and isinstance(keys, dict)):
        return value
    schemas = {name: _part(_part(schema, "properties"), name) for name in value}
    written = {name: _in_order(value[name], keys[name], schemas[name]) for name in keys if name in value}
    added = (name for name in value if name not in keys)
    return written | {name: value[name] for name in added if value[name] != _part(schemas[name], "default")}


def _part(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, Mapping) else None
