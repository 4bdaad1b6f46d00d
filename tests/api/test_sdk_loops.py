"""The vendors' own clients, with their streaming helpers, run a loop of tool calls to its end."""

import json

import anthropic
import openai
import pytest

from tests.support import chats, servers
from tests.support.http import serving

QUESTION = "What is the weather in Oslo?"
RESULT = "-17 C and snowing"
TOOL = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
MOST_TURNS = 4


@pytest.fixture(scope="module")
def forced(tmp_path_factory):
    """A model that calls `weather` and then repeats the result, served in this process."""
    folder = chats.build(tmp_path_factory.mktemp("forecaster"), chats.THINKING)
    with chats.Forecaster(folder) as llm, serving(llm) as client:
        yield client


@pytest.fixture(scope="module")
def unforced_url():
    flags = ("--precision", "int8", "--context-length", "2048")
    with servers.tabstop("HuggingFaceTB/SmolLM2-1.7B-Instruct", *flags) as server:
        yield server.url


def loop_on_responses(client, tool):
    """Returns the arguments of each call, as they were streamed, and the last answer."""
    items, calls = [{"role": "user", "content": QUESTION}], []
    for _ in range(MOST_TURNS):
        fields = {"tools": [{"type": "function", **tool}], "temperature": 0, "max_output_tokens": 150}
        with client.responses.stream(model="any", input=items, **fields) as stream:
            so_far = [each for each in stream if each.type == "response.function_call_arguments.delta"]
            response = stream.get_final_response()
        if not (asked := [each for each in response.output if each.type == "function_call"]):
            return calls, response.output_text
        assert len(so_far) > len(asked)
        calls += map(json.loads, {each.item_id: each.snapshot for each in so_far}.values())
        items += response.output
        items += [{"type": "function_call_output", "call_id": each.call_id, "output": RESULT} for each in asked]
    pytest.fail(f"The loop did not end: {items}")


def loop_on_chat(client, tool):
    messages, calls = [{"role": "user", "content": QUESTION}], []
    for _ in range(MOST_TURNS):
        # The helper takes only strict tools.
        fields = {"tools": [{"type": "function", "function": tool | {"strict": True}}], "temperature": 0}
        with client.chat.completions.stream(model="any", messages=messages, max_tokens=150, **fields) as stream:
            so_far = [each for each in stream if each.type == "tool_calls.function.arguments.delta"]
            message = stream.get_final_completion().choices[0].message
        if not message.tool_calls:
            return calls, message.content
        assert len(so_far) > len(message.tool_calls)
        calls += [each.function.parsed_arguments for each in message.tool_calls]
        messages += [
            message,
            *({"role": "tool", "tool_call_id": each.id, "content": RESULT} for each in message.tool_calls),
        ]
    pytest.fail(f"The loop did not end: {messages}")


@pytest.mark.parametrize("loop", [loop_on_responses, loop_on_chat])
def test_openais_client_finishes_a_forced_loop(forced, loop):
    client = openai.OpenAI(base_url=f"{forced.base_url}/v1", api_key="none", http_client=forced, max_retries=0)
    assert loop(client, chats.WEATHER["function"]) == ([{"city": "Oslo", "days": 2}], f"It is {RESULT}.")


@pytest.mark.full
@pytest.mark.parametrize("loop", [loop_on_responses, loop_on_chat])
def test_openais_client_finishes_a_loop_with_a_real_model(unforced_url, loop):
    calls, answer = loop(openai.OpenAI(base_url=f"{unforced_url}/v1", api_key="none", max_retries=0), TOOL)
    assert calls == [{"city": "Oslo"}]
    assert "17" in answer


@pytest.mark.full
def test_anthropics_client_finishes_a_loop_with_a_real_model(unforced_url):
    client = anthropic.Anthropic(base_url=unforced_url, api_key="none", max_retries=0)
    tool = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": TOOL["parameters"]}
    messages, calls = [{"role": "user", "content": QUESTION}], []
    for _ in range(MOST_TURNS):
        fields = {"tools": [tool], "max_tokens": 150, "extra_body": {"temperature": 0}}
        with client.messages.stream(model="any", messages=messages, **fields) as stream:
            reply = stream.get_final_message()
        if not (asked := [each for each in reply.content if each.type == "tool_use"]):
            break
        calls += [each.input for each in asked]
        results = [{"type": "tool_result", "tool_use_id": each.id, "content": RESULT} for each in asked]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    assert (calls, reply.stop_reason) == ([{"city": "Oslo"}], "end_turn")
    assert "17" in reply.content[0].text
