"""Real clients call tools, and speak Ollama's API, against a real server."""

import json

import jsonschema
import ollama
import openai
import pydantic
import pytest

from tests.conftest import SMOLLM2
from tests.support import chats, extras, servers
from tests.support.chats import CLOCK, HELLO, WEATHER

pytestmark = pytest.mark.full

OSLO = {"city": "Oslo", "days": 2}


class Forecast(pydantic.BaseModel):
    is_mild: bool


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    chats.build(folder / "forecaster", chats.THINKING)
    (folder / "tabstop.toml").write_text(
        '[[models]]\nmodel = "./forecaster"\nfamily = "tests.support.chats:Forecaster"\nchat = true\n'
        f'[[models]]\nmodel = "{SMOLLM2}"\nprecision = "int8"'
    )
    with servers.tabstop("--config", folder / "tabstop.toml", "--api-key", "sesame") as server:
        yield server.url


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask_openai(request, url):
    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0).chat.completions

    def ask(**fields):
        if not request.param:
            whole = chat.with_raw_response.create(**fields).text
            return openai.types.chat.ChatCompletion.model_validate_json(whole).choices[0]
        with chat.stream(**fields) as stream:
            return stream.get_final_completion().choices[0]

    return ask


def strict(tool):
    """The client's streaming helper takes no other kind."""
    return tool | {"function": tool["function"] | {"strict": True}}


def test_openais_client_finishes_a_round_trip(ask_openai):
    asked = ask_openai(model="any", messages=HELLO, tools=[strict(WEATHER)])
    (call,) = asked.message.tool_calls
    assert (asked.finish_reason, call.function.name, json.loads(call.function.arguments)) == (
        "tool_calls",
        "weather",
        OSLO,
    )
    assert asked.message.reasoning_content == "Ask."
    result = {"role": "tool", "tool_call_id": call.id, "content": "mild"}
    answered = ask_openai(model="any", messages=[*HELLO, asked.message, result], tools=[strict(WEATHER)])
    assert (answered.finish_reason, answered.message.content) == ("stop", "It is mild.")


def test_a_real_model_that_must_call_makes_a_valid_call(ask_openai):
    fields = {"model": SMOLLM2, "tools": [strict(WEATHER), strict(CLOCK)], "temperature": 0}
    asked = ask_openai(messages=HELLO, tool_choice={"type": "function", "function": {"name": "weather"}}, **fields)
    (call,) = asked.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])
    result = {"role": "tool", "tool_call_id": call.id, "content": "mild"}
    options = {
        "tool_choice": "none",
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "boolean"}}},
    }
    assert ask_openai(messages=[*HELLO, asked.message, result], **fields, **options).message.content in (
        "true",
        "false",
    )


def test_openais_client_parses_a_reply_into_its_own_class(url):
    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0).chat.completions
    reply = chat.parse(model=SMOLLM2, messages=HELLO, response_format=Forecast, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Forecast)


def test_langchain_finishes_a_round_trip(url):
    output = extras.run_script("langchain_tools.py", f"{url}/key/sesame/v1")
    assert json.loads(output.splitlines()[-1]) == {"answers": ["It is mild in Oslo for 2 days."] * 2}


@pytest.fixture
def client(url):
    return ollama.Client(url, headers={"authorization": "Bearer sesame"})


def test_ollamas_client_lists_and_shows(client, url):
    assert [each.model for each in client.list().models] == ["forecaster", SMOLLM2]
    assert "forecaster" in [each.model for each in client.ps().models]
    assert client.show("forecaster").capabilities == ["completion", "insert", "tools", "thinking"]
    shown = client.show(SMOLLM2)
    assert (shown.details.parameter_size, shown.modelinfo["llama.context_length"] > 0) == ("134.52M", True)
    with pytest.raises(ollama.ResponseError, match="tabstop import"):
        client.pull("other")
    with pytest.raises(ollama.ResponseError) as refused:
        ollama.Client(url).list()
    assert refused.value.status_code == 401


def test_ollamas_client_generates_with_a_suffix_what_openais_does(client, url):
    asked = {"model": "forecaster", "prompt": "def area(w, h):\n    ", "suffix": "\n    return size\n"}
    completions = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame").completions
    expected, other = (
        completions.create(**asked | more, temperature=0, max_tokens=12).choices[0].text
        for more in ({}, {"suffix": "?"})
    )
    options = {"temperature": 0, "num_predict": 12}
    assert client.generate(**asked, options=options).response == expected != other
    assert "".join(part.response for part in client.generate(**asked, options=options, stream=True)) == expected


def test_ollamas_client_chats_with_a_schema(client):
    reply = client.chat(SMOLLM2, HELLO, format=Forecast.model_json_schema(), options={"temperature": 0})
    assert (reply.done_reason, reply.eval_count > 0) == ("stop", True)
    Forecast.model_validate_json(reply.message.content)


@pytest.mark.parametrize("stream", [False, True])
def test_ollamas_client_finishes_a_round_trip(client, stream):
    def weather(city: str, days: int) -> str:
        """The weather in a city."""
        return f"mild in {city} for {days} days"

    def ask(messages):
        reply = client.chat("forecaster", messages, tools=[weather], think=True, stream=stream)
        return [part.message for part in reply] if stream else [reply.message]

    parts = ask(HELLO)
    (asked,) = (each for each in parts if each.tool_calls)
    assert "".join(each.thinking or "" for each in parts) == "Ask."
    result = {"role": "tool", "tool_name": "weather", "content": weather(**asked.tool_calls[0].function.arguments)}
    assert "".join(each.content for each in ask([*HELLO, asked, result])) == "It is mild in Oslo for 2 days."
