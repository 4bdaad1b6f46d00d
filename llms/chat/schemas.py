"""Narrows a JSON schema to what its author meant."""

import copy
from collections.abc import Iterator
from typing import Any

from configs.grammars import Schema

_ADMIT_OTHERS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}


def without_unlisted_properties(schema: Schema) -> Schema:
    """JSON Schema allows any other property by default, and a model may go on inventing them for ever."""
    parts = list(_parts(narrowed := copy.deepcopy(dict(schema))))
    if any(map(_combines, parts)):
        return schema
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            continue  # llguidance names what is wrong
        if all(str(name) in listed for name in required) and _ADMIT_OTHERS.isdisjoint(part):
            part["additionalProperties"] = False
    return narrowed


def _combines(part: Schema) -> bool:
    """Schemas that apply to one value may need each other's properties."""
    has_own = not {"properties", "required", *_ADMIT_OTHERS}.isdisjoint(part)
    return "allOf" in part or "oneOf" in part or (has_own and ("$ref" in part or "anyOf" in part))


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """It and every schema inside it."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword, value in schema.items():
        match keyword, value:
            case "properties" | "patternProperties" | "$defs" | "definitions", dict():
                inner = list(value.values())
            case "anyOf" | "prefixItems", list():
                inner = value
            case "items" | "additionalProperties", _:
                inner = [value]
            case _:
                inner = []
        for each in inner:
            yield from _parts(each)
