"""The schemas that pydantic and zod write. A model that writes at random must satisfy the library itself."""

import datetime
import enum
import ipaddress
import json
import pathlib
import subprocess
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.support import extras
from tests.support.chats import HELLO, TEMPLATES


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Chain(pydantic.BaseModel):
    next: "Chain | None" = None


TYPES = {
    "path": pathlib.Path,
    "uuid4": pydantic.UUID4,
    "address": pydantic.IPvAnyAddress,
    "interface": ipaddress.IPv4Interface,
    "datetime": datetime.datetime,
    "set": set[Colour],
    "enum keys": dict[Colour, bool],
    "uuid keys": dict[uuid.UUID, bool],
    "short keys": dict[Annotated[str, pydantic.Field(max_length=2)], bool],
    "pattern keys": dict[Annotated[str, pydantic.Field(pattern="^a$")], bool],
    "tagged": Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
}
MODELS = {name: pydantic.create_model("Model", value=(kind, ...)) for name, kind in TYPES.items()} | {"chain": Chain}


def written(speaking, form, schema):
    """The arguments of calls by a model that is only nudged to close what it opens."""
    tools = [{"function": {"name": "it", "parameters": schema}}]
    bias = dict.fromkeys('"]}@.', 4) | {" ": -9, "\t": -9}
    options = {"n": 6, "temperature": 1, "top_p": 1, "seed": 0, "max_tokens": 250, "logit_bias": bias}
    stream = speaking(TEMPLATES[form]).stream_chat(HELLO, tools=tools, tool_choice=tools[0], **options)
    found = [call.arguments for event in stream for call in event.tool_calls]
    assert found, schema
    return found


@pytest.mark.parametrize("form", ["qwen", "qwen-coder"])
@pytest.mark.parametrize("name", MODELS)
def test_pydantic_accepts_what_is_written_for_its_schema(speaking, name, form):
    for arguments in written(speaking, form, schema := MODELS[name].model_json_schema()):
        MODELS[name].model_validate(arguments)
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    "value",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
        {"type": "string", "format": "starts_with", "pattern": "^a.*"},
        {"type": "array", "items": {"anyOf": [{"not": {}}, {"$ref": "#/properties/value"}]}, "maxItems": 1},
    ],
    ids=["a record", "a format of its own", "undefined, and a reference by path"],
)
def test_zods_idioms_are_enforced(speaking, value):
    schema = {"type": "object", "properties": {"value": value}, "required": ["value"]}
    for arguments in written(speaking, "qwen-coder", schema):
        jsonschema.validate(arguments, schema)


@pytest.mark.full
def test_zod_accepts_what_is_written_for_its_schemas(speaking):
    def ask_zod(replies):
        command = [extras.program("node"), pathlib.Path(__file__).with_name("zod_types.mjs"), extras.path("node")]
        return json.loads(subprocess.check_output(command, input=json.dumps(replies), text=True))

    replies = {name: written(speaking, "qwen", schema) for name, schema in ask_zod({}).items()}
    assert ask_zod(replies) == {name: [] for name in replies}
