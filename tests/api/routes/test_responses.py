"""/v1/responses, held to the types and helpers of OpenAI's own client."""

import json

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from tests.support import chats
from tests.support.agents import call
from tests.support.chats import CALL
from tests.support.http import metric, serving

PATH = "/v1/responses"
WEATHER = {"type": "function", **chats.WEATHER["function"]}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
DOCS = {"type": "namespace", "name": "mcp__docs", "description": "Manuals.", "tools": [WEATHER, PATCH]}
DIFF = '*** Begin\n-\tprint("é")\n+\\😀'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    template = chats.THINKING.replace("{{ message.content }}", "{{ message.reasoning_content }}|{{ message.content }}")
    with chats.Scripted(chats.build(tmp_path_factory.mktemp("responses"), template)) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm) as client:
        yield client


@pytest.fixture(scope="module")
def sdk(client):
    return openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="none", http_client=client, max_retries=0).responses


def events_of(client, **body):
    response = client.post(PATH, json={"input": "Hello", "stream": True} | body)
    assert (response.status_code, response.headers["content-type"].split(";")[0]) == (200, "text/event-stream")
    named = [each.split("\ndata: ") for each in response.text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data) for _, data in named]
    assert [name for name, _ in named] == [f"event: {each['type']}" for each in events]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    return events


def without_ids(items):
    return [{name: value for name, value in each.items() if name not in ("id", "call_id")} for each in items]


@pytest.fixture
def ask(llm, client):
    """The whole response, after checking that a stream's deltas, its items and its last event all say the same."""

    def ask(script, **body):
        llm.script, body = script, {"input": "Hello"} | body
        events = events_of(client, **body)
        for each in events:
            EVENT.validate_python(each)
        done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
        for item in done:
            deltas = [each["delta"] for each in events if "delta" in each and each["item_id"] == item["id"]]
            assert "".join(deltas) == (item.get("arguments") or item.get("input") or item["content"][0]["text"])
        whole = client.ok(PATH, **body)
        listed = events[-1]["response"]["output"]
        assert done == [each for each in listed if "call_id" not in each or each["status"] == "completed"]
        assert without_ids(done) == without_ids(whole["output"])
        assert events[-1]["type"] == f"response.{whole['status']}"
        return Response.model_validate(whole)

    return ask


def test_thinking_text_and_calls_are_items_in_order(ask):
    response = ask(f"<think>Ask.</think>I will look.\n{CALL}\n{CALL}", tools=[WEATHER])
    thought, _, first, second = response.output
    assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Ask.", "I will look.")
    assert (first.name, json.loads(first.arguments)) == ("weather", {"city": "Oslo", "days": 2})
    assert first.call_id != second.call_id
    usage = response.usage
    assert 0 < usage.output_tokens_details.reasoning_tokens < 10 < usage.output_tokens
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_a_conversation_gets_the_prompt_that_it_has_on_the_chat_route(ask, llm, client):
    image = {"type": "input_image", "image_url": "data:,"}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
        {"type": "message", "role": "user", "content": "Hello"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Ask."}]},
        {"type": "web_search_call", "action": {}, "output": {"odd": 1}},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"days": 1}'},
        {"type": "function_call", "call_id": "b", "name": "weather", "arguments": '{"days": 2}'},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Map: "}, image]},
        {"type": "function_call_output", "call_id": "a", "output": "Cold."},
    ]
    hosted = [{"type": "web_search"}, {"type": "image_generation", "format": "png"}]
    ignored = {"store": False, "include": ["reasoning.encrypted_content"], "client_metadata": {}, "new_field": 1}
    ask(
        "Yes.", input=items, instructions="Be brief.", tools=[WEATHER, *hosted], reasoning={"effort": "none"}, **ignored
    )
    prompt = llm.prompt
    calls = [{"id": id_, "function": {"name": "weather", "arguments": {"days": n}}} for id_, n in (("a", 1), ("b", 2))]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "reasoning_content": "Ask.", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Cold."},
        {"role": "tool", "tool_call_id": "b", "content": [{"text": "Map: "}, {"type": "image_url"}]},
    ]
    client.ok("/v1/chat/completions", messages=messages, tools=[chats.WEATHER], reasoning_effort="none")
    assert prompt == llm.prompt
    assert "Map: [An image was left out" in prompt


def test_custom_and_namespaced_tools_go_there_and_back(ask, llm, client):
    script = "\n".join([call("patch", input=DIFF), call("mcp__docs__weather", days=1), call("mcp__docs__patch", x="a")])
    response = ask(script, tools=[PATCH, DOCS])
    assert [(each.type, each.namespace, each.name) for each in response.output] == [
        ("custom_tool_call", None, "patch"),
        ("function_call", "mcp__docs", "weather"),
        ("custom_tool_call", "mcp__docs", "patch"),
    ]
    assert (response.output[0].input, response.output[2].input) == (DIFF, "a")
    assert all(each in llm.prompt for each in ("start: /.+/", "Manuals."))
    deltas = [each for each in events_of(client, tools=[PATCH]) if each["type"].endswith("call_input.delta")]
    assert len(deltas) > 10
    result = {"type": "custom_tool_call_output", "call_id": response.output[0].call_id, "output": "Patched."}
    ask("Done.", input=[*(each.model_dump() for each in response.output[:2]), result], tools=[PATCH, DOCS])
    assert json.dumps({"name": "patch", "arguments": {"input": DIFF}}, ensure_ascii=False) in llm.prompt
    assert call("mcp__docs__weather", days=1) in llm.prompt
    assert "Patched." in llm.prompt


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "name": "patch"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]},
    ],
)
def test_a_chosen_tool_is_the_one_that_is_called(ask, choice):
    script, tools = call("match", input="a"), [PATCH | {"name": "match"}, PATCH]
    assert [each.name for each in ask(script, tools=tools).output] == ["match"]
    assert [each.name for each in ask(script, tools=tools, tool_choice=choice).output] == ["patch"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"input": '\x01\\u0041"}\\'}, '\x01\\u0041"}\\'),
        ({"input": "a", "why": "b"}, "a"),
        ({"why": "b", "input": "a"}, "a"),
        ({"input": 3}, '{"input": 3}'),
    ],
)
def test_a_custom_tools_input_is_found_in_arguments_of_any_shape(ask, arguments, expected):
    assert [each.input for each in ask(call("patch", **arguments), tools=[PATCH]).output] == [expected]


def test_a_call_that_is_cut_off_is_never_done(ask):
    response = ask(call("patch", input="x" * 200), tools=[PATCH], max_output_tokens=70)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(each.type, each.status) for each in response.output] == [("message", "incomplete")]
    assert "xxx" in response.output_text


def test_the_clients_helper_gets_a_call_that_broke_as_incomplete(llm, sdk):
    broken = (call(name, input="rm a QUOTE b").replace("QUOTE", '"') for name in ("patch", "weather"))
    for script, field, text in zip(broken, ("input", "arguments"), ("", '{"input": "rm a'), strict=True):
        llm.script = f"{script}\n{CALL}"
        with sdk.stream(model="any", input="Hello", tools=[PATCH, WEATHER]) as stream:
            abandoned, message, whole = stream.get_final_response().output
        assert (abandoned.status, getattr(abandoned, field), whole.status) == ("incomplete", text, "completed")
        assert message.content[0].text == script


def test_the_clients_helpers_parse_structured_output(llm, sdk):
    class Forecast(pydantic.BaseModel):
        is_mild: bool

    llm.script, fields = None, {"model": "any", "input": "Hello", "text_format": Forecast, "temperature": 0}
    with sdk.stream(**fields, reasoning={"effort": "none"}) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Forecast)
    assert isinstance(sdk.parse(**fields, reasoning={"effort": "none"}).output_parsed, Forecast)


def test_an_overflow_is_an_event_in_a_stream_and_otherwise_a_400(llm, client):
    refusals = metric(client, "refusals_total")
    for text in ("x" * 9000, "x" * 300_000):
        assert events_of(client, input=text)[-1]["response"]["error"]["code"] == "context_length_exceeded"
        assert client.refused(PATH, input=text)["code"] == "context_length_exceeded"
    assert metric(client, "refusals_total") == refusals + 4
    llm.script = "x" * 200
    last = events_of(client, input="x" * 8100)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_a_failure_in_a_stream_is_its_last_event(llm, client, monkeypatch):
    monkeypatch.setattr(llm, "logits_processors", lambda _: [lambda *_: 1 / 0])
    last = EVENT.validate_python(events_of(client)[-1])
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "conv_1"}}, "conversation"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"input": []}, "input"),
        ({"input": [3]}, "input[0]"),
        ({"input": [{"type": ["message"]}]}, "input[0].type"),
        ({"input": [{"content": "Hello"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"metadata": {"a": float("nan")}}, None),
        ({"n": 2}, "n"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, body, param):
    assert client.refused(PATH, **{"input": "Hello", "stream": True} | body)["param"] == param


TYPES = ["message", "reasoning", "function_call", "custom_tool_call_output", "function", "custom", "namespace", "other"]
ODD = st.sampled_from([None, "", "a", "user", "{", "\ud83d", 1, [], {}, [{}], [{"name": "a"}], [{"type": "other"}]])
NAMES = st.sampled_from(["role", "content", "summary", "name", "namespace", "arguments", "output", "tools", "format"])
OBJECTS = st.builds(
    lambda kind, others: {"type": kind, "role": "assistant", "name": "a"} | others,
    st.sampled_from(TYPES) | ODD,
    st.dictionaries(NAMES, ODD, max_size=1),
)
LISTS = st.lists(OBJECTS, min_size=1, max_size=2)


@settings(max_examples=150)
@given(st.fixed_dictionaries({}, optional={"input": LISTS, "tools": LISTS, "tool_choice": OBJECTS}))
def test_no_odd_item_or_tool_gets_a_500(client, fields):
    response = client.post(PATH, content=json.dumps({"input": "a", "max_output_tokens": 1} | fields))
    assert response.status_code in (200, 400), response.text
