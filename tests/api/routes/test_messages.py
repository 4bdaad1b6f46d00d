"""Anthropic's own SDK talks to /v1/messages, and the model's replies are forced."""

import json
import threading

import anthropic
import httpx
import pytest

from configs.errors import GenerationError
from llms.serving import generation
from tests.api.test_connections import listening
from tests.support import chats
from tests.support.agents import call
from tests.support.chats import CALL, HELLO, WEATHER
from tests.support.http import metric, serving
from tests.support.waiting import wait_until

TOOL = {"name": "weather", "description": "The weather in a city.", "input_schema": WEATHER["function"]["parameters"]}
OSLO = {"city": "Oslo", "days": 2}
THINKS = {"type": "adaptive"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
ASKED = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": OSLO}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = chats.build(tmp_path_factory.mktemp("messages"), chats.THINKING)
    with (
        chats.Scripted(folder, api_key="sesame") as llm,
        serving(llm) as client,
        listening(client.app) as (_, (host, port)),
    ):
        client.llm, client.url = llm, f"http://{host}:{port}"
        client.headers["x-api-key"] = "sesame"
        yield client


@pytest.fixture
def sdk(server):
    server.llm.script = "Hi."
    with anthropic.Anthropic(base_url=server.url, api_key="sesame", max_retries=0) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request, server, sdk):
    def ask(script, messages=HELLO, **fields):
        server.llm.script, fields = script, {"model": "any", "max_tokens": 500, "messages": messages} | fields
        if not request.param:
            return anthropic.types.Message.model_validate(sdk.messages.create(**fields).to_dict(), strict=True)
        with sdk.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def answered(*content, **fields):
    return {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "a", "content": list(content), **fields}],
    }


def test_a_loop_of_calls_has_the_prompts_of_the_chat_route_and_stays_cached(server, ask):
    fields = {"system": "Be brief.", "tools": [TOOL], "thinking": THINKS}
    first = ask(f"<think>Ask.</think>Wait.{CALL}{CALL.replace('Oslo', 'Lima')}", **fields)
    thought, text, *calls = first.content
    assert (first.stop_reason, thought.thinking, text.text) == ("tool_use", "Ask.", "Wait.")
    assert [(each.name, each.input) for each in calls] == [("weather", OSLO), ("weather", OSLO | {"city": "Lima"})]
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": each.input["city"]} for each in calls]
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results[::-1]}]
    second = ask("It is mild.", history, **fields)
    assert (second.stop_reason, [each.text for each in second.content]) == ("end_turn", ["It is mild."])
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + first.usage.cache_read_input_tokens

    prompt, made = server.llm.prompt, [{"id": c.id, "function": {"name": c.name, "arguments": c.input}} for c in calls]
    as_chat = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Wait.", "tool_calls": made},
        *({"role": "tool", "tool_call_id": each.id, "content": each.input["city"]} for each in calls),
    ]
    usage = server.ok("/v1/chat/completions", messages=as_chat, tools=[WEATHER])["usage"]
    assert server.llm.prompt == prompt
    assert usage["prompt_tokens"] == second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert usage["completion_tokens"] == second.usage.output_tokens


def test_a_calls_input_streams_in_pieces_between_the_events_of_its_block(server, sdk):
    server.llm.script = CALL.replace("Oslo", "Oslo, which is the capital of Norway")
    events = list(sdk.messages.create(model="any", max_tokens=500, messages=HELLO, tools=[TOOL], stream=True))
    start, opened, *deltas, closed, ending, stop = events
    kinds = ["message_start", "content_block_start", "content_block_stop", "message_delta", "message_stop"]
    assert [each.type for each in (start, opened, closed, ending, stop)] == kinds
    assert len(deltas) > 3
    assert json.loads("".join(each.delta.partial_json for each in deltas))["city"].endswith("Norway")


@pytest.mark.parametrize("after", ["", CALL], ids=["alone", "before a whole one"])
def test_a_streamed_call_that_breaks_is_an_error_and_not_a_call_with_half_its_input(server, sdk, after):
    server.llm.script = call("weather", days=2, city="OsQUOTElo").replace("QUOTE", '"') + after
    fields = {"model": "any", "messages": HELLO, "tools": [TOOL]}
    with (
        pytest.raises(anthropic.APIStatusError, match="did not write it correctly"),
        sdk.messages.stream(**fields, max_tokens=500) as stream,
    ):
        stream.get_final_message()
    server.llm.script = call("weather", city="~" * 200)
    with sdk.messages.stream(**fields, max_tokens=70) as stream:
        cut = stream.get_final_message()
    assert (cut.stop_reason, cut.content[0].type) == ("max_tokens", "tool_use")


def test_thinking_is_off_unless_it_is_asked_for(server, ask):
    assert [each.type for each in ask("Hi.").content] == ["text"]
    assert server.llm.prompt.endswith("<think></think>")
    assert [each.type for each in ask("<think>Hm.</think>Hi.", thinking=THINKS).content] == ["thinking", "text"]


def test_each_way_to_end_has_its_reason(server, ask):
    stopped = ask("One. Two.", stop_sequences=["Two"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == ("stop_sequence", "Two", "One. ")
    assert ask("One. Two.", max_tokens=2).stop_reason == "max_tokens"
    assert ask("").content == []
    filling = [{"role": "user", "content": "~" * (server.llm.backend.context_length - 40)}]
    assert ask("~" * 99, filling).stop_reason == "model_context_window_exceeded"


def test_a_choice_of_tool_and_an_output_format_are_enforced(ask):
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        (made,) = ask(CALL + CALL, tools=[TOOL], tool_choice=choice).content
        assert made.input == OSLO
    assert ask(CALL, tools=[TOOL], tool_choice={"type": "none"}).stop_reason == "end_turn"
    formatted = ask("Hi.", output_config={"format": {"type": "json_schema", "schema": {"enum": [7]}}})
    assert formatted.content[0].text == "7"
    older = {"output_format": {"type": "json_schema", "schema": {"enum": [7]}}}
    assert ask("Hi.", extra_body=older).content[0].text == "7"


def test_the_assistants_last_message_is_continued(server, ask):
    assert ask(" mild.", [*HELLO, {"role": "assistant", "content": "It is"}]).content[0].text == " mild."
    assert server.llm.prompt.endswith("It is")


def test_what_only_anthropic_has_is_ignored(server, ask):
    ask("Hi.", system="Be brief.", tools=[TOOL])
    plain, cached = server.llm.prompt, {"cache_control": {"type": "ephemeral"}}
    header = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.358.9d0; cc_entrypoint=sdk-cli;"}
    ask(
        "Hi.",
        [{"role": "user", "content": [{"type": "text", "text": "Hello", **cached}, {"type": "not_yet_invented"}]}],
        model="claude-haiku-4-5",
        system=[header, {"type": "text", "text": "Be brief.", **cached}],
        tools=[TOOL | cached, {"type": "web_search_20250305", "name": "web_search"}],
        extra_body={"context_management": {"edits": []}, "output_config": {"effort": "max"}, "metadata": {}, "n": 3},
        extra_query={"beta": "true"},
    )
    assert server.llm.prompt == plain


def test_an_image_in_a_result_becomes_a_note_and_one_from_the_user_is_refused(server, ask):
    ask("Hi.", [*HELLO, ASKED, answered({"type": "text", "text": "A map."}, IMAGE, is_error=True)], tools=[TOOL])
    assert "Error: A map.\n\n[An image was left out" in server.llm.prompt
    with pytest.raises(anthropic.BadRequestError, match="Images and files are not supported"):
        ask("Hi.", [{"role": "user", "content": [IMAGE]}])


def test_a_deferred_tool_is_shown_where_it_is_found_so_the_prompts_start_stays(server, ask):
    search = {"name": "search", "input_schema": {"type": "object"}}
    ask("Hi.", tools=[search])
    start, found = server.llm.prompt.partition("Hello")[0], answered({"type": "tool_reference", "tool_name": "weather"})
    tools, choice = [search, TOOL | {"defer_loading": True}], {"type": "tool", "name": "weather"}
    assert ask(CALL, [*HELLO, ASKED, found], tools=tools, tool_choice=choice).content[0].input == OSLO
    assert server.llm.prompt.startswith(start)
    assert TOOL["description"] in server.llm.prompt


def test_a_tool_is_described_once_however_often_it_is_referred_to(server, ask):
    found = answered(*[{"type": "tool_reference", "tool_name": "weather"}] * 3)
    ask("Hi.", [*HELLO, ASKED, found], tools=[TOOL | {"defer_loading": True}])
    assert server.llm.prompt.count(TOOL["description"]) == 1


def test_results_count_towards_the_limit_on_messages(server):
    results = [{"role": "user", "content": answered()["content"] * 4097}]
    assert "at most 4096 messages and results" in server.post("/v1/messages", json={"messages": results}).text


def test_the_text_of_documents_and_search_results_reaches_the_model(server, ask):
    parts = [{"type": "text", "text": each} for each in ("One.", "Two.")]
    blocks = [
        {"type": "search_result", "title": "Found", "source": "https://example.com", "content": parts},
        {"type": "document", "title": "Notes", "context": "Old.", "source": {"type": "content", "content": parts}},
    ]
    for messages in ([{"role": "user", "content": blocks}], [*HELLO, ASKED, answered(*blocks)]):
        ask("Hi.", messages)
        assert "Found\nhttps://example.com\nOne.\nTwo.\n\nNotes\nOld.\nOne.\nTwo." in server.llm.prompt


def test_half_an_emoji_in_a_document_or_a_tools_schema_is_replaced(server):
    cut = {"type": "document", "source": {"type": "text", "data": "One\n\ud83d"}}
    found = answered(cut, {"type": "tool_reference", "tool_name": "weather"})
    body = {"messages": [*HELLO, ASKED, found], "tools": [TOOL | {"input_schema": {"title": "\ud83d"}}]}
    assert server.post("/v1/messages/count_tokens", content=json.dumps(body)).status_code == 200


def test_tokens_are_counted_even_past_the_context_where_a_request_is_refused(server, sdk, ask):
    fields, limit = {"system": "Be brief.", "tools": [TOOL]}, server.llm.backend.context_length
    usage = ask("Hi.", **fields).usage
    counted = sdk.messages.count_tokens(model="any", messages=HELLO, **fields)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    long = [{"role": "user", "content": "~" * limit}]
    needed = sdk.messages.count_tokens(model="any", messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refused:
        ask("Hi.", long)
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {needed} tokens > {limit} maximum"}
    assert refused.value.body == {"type": "error", "error": error}


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
@pytest.mark.parametrize(
    ("given", "status", "kind", "words"),
    [
        ({"headers": {"x-api-key": "wrong"}}, 401, "authentication_error", "x-api-key"),
        ({"json": {"messages": HELLO, "model": "other"}}, 404, "not_found_error", "other"),
        ({"json": {"messages": [{"role": "tool", "content": ""}]}}, 400, "invalid_request_error", "messages[0].role"),
        ({"json": {"messages": HELLO, "temperature": 9}}, 400, "invalid_request_error", "temperature"),
        ({"content": b" " * (9 << 20)}, 413, "request_too_large", "at most"),
    ],
    ids=["key", "model", "role", "option", "size"],
)
def test_errors_have_anthropics_form(server, path, given, status, kind, words):
    response = server.post(path, **given)
    refusal = response.json()
    assert (response.status_code, refusal["type"], refusal["error"]["type"]) == (status, "error", kind)
    assert words in refusal["error"]["message"]


def test_a_failure_in_a_stream_is_an_error_event(server, sdk, monkeypatch):
    def fail(input_ids, scores):
        raise GenerationError("It broke.")

    monkeypatch.setattr(server.llm, "logits_processors", lambda _: [fail])
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(sdk.messages.create(model="any", max_tokens=5, messages=HELLO, stream=True))


def test_a_slow_stream_pings_holds_its_keys_place_and_ends_when_the_client_leaves(server, sdk, monkeypatch):
    may_write, labels = threading.Event(), {"route": "/v1/messages", "outcome": "cancelled"}
    monkeypatch.setattr(server.app.state.host.limiter, "_per_key", 1)
    wait_until(lambda: not server.app.state.host.limiter.open_requests)
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(server.llm, "logits_processors", lambda _: [lambda _, scores: may_write.wait() and scores])
    before, body = metric(server, "requests_total", **labels), {"messages": HELLO, "stream": True}
    try:
        with httpx.stream("POST", f"{server.url}/v1/messages", json=body, headers={"x-api-key": "sesame"}) as response:
            names = (line for line in response.iter_lines() if line.startswith("event:"))
            assert [next(names) for _ in range(3)] == ["event: message_start", "event: ping", "event: ping"]
            with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
                sdk.messages.create(model="any", max_tokens=5, messages=HELLO)
        wait_until(lambda: metric(server, "requests_total", **labels) == before + 1)
    finally:
        may_write.set()
