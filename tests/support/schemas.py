"""Varied JSON schemas, the same for a seed."""

import random

_NAMES = ["name", "age", "id", "tags", "is ok", "größe", 'say "hi"', "items", "type", "a/b"]
_LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer"},
    {"type": ["integer", "null"], "minimum": -40, "maximum": -3},
    {"type": "integer", "exclusiveMinimum": 7, "maximum": 900, "multipleOf": 7},
    {"type": "number", "minimum": 0.25, "exclusiveMaximum": 1.5},
    {"type": "string", "maxLength": 12},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["red", "grün", "日本", "a\nb", 3, None]},
    {"const": {"fixed": [1, "😀"]}},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 12}]},
    {"$ref": "#/$defs/chain"},
]
_CHAIN = {"type": "object", "properties": {"next": {"$ref": "#/$defs/chain"}}, "additionalProperties": False}


def varied(count):
    found = []
    for seed in range(10 * count):
        chance = random.Random(seed)
        if (schema := _schema(chance, chance.choice([0, 1, 1, 2, 2])) | {"$defs": {"chain": _CHAIN}}) not in found:
            found.append(schema)
    return found[:count]


def _schema(chance, depth):
    if not depth:
        return chance.choice(_LEAVES)
    inner = [_schema(chance, chance.randrange(depth)) for _ in range(chance.randint(1, 3))]
    names, least = chance.sample(_NAMES, len(inner)), chance.randint(0, 2)
    an_object = {"type": "object", "properties": dict(zip(names, inner, strict=True)), "required": names[: least + 1]}
    return chance.choice(
        [
            an_object,
            an_object | {"additionalProperties": False},
            an_object | {"additionalProperties": False, "required": []},
            {"type": "object", "additionalProperties": inner[0], "maxProperties": 2},
            {"type": "array", "items": inner[0], "minItems": least, "maxItems": least + 1},
            {"type": "array", "prefixItems": inner, "items": False, "minItems": len(inner)},
            {"anyOf": inner},
        ]
    )
