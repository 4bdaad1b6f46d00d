"""Ollama's routes, with the requests that Continue and Zed send and the checks that their parsers make."""

import datetime
import json

import pytest

from tests.support import chats
from tests.support.chats import HELLO, WEATHER
from tests.support.http import guarded, serving, strict_json
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = chats.build(tmp_path_factory.mktemp("ollama") / "coder", chats.THINKING, eos_token="<|im_end|>")
    with chats.Forecaster(folder) as llm, serving(llm) as client:
        client.llm = lambda: client.app.state.host.catalogue.default.llm
        yield client


@pytest.fixture(scope="module")
def plain(tiny):
    with guarded(tiny) as client:
        yield client


def lines(client, path, **body):
    response = client.post(path, content=json.dumps(body))
    assert (response.status_code, response.headers["content-type"]) == (200, "application/x-ndjson"), response.text
    parts = list(map(strict_json, response.text.removesuffix("\n").split("\n")))
    assert [each["done"] for each in parts] == [False] * (len(parts) - 1) + [True]
    return parts


def test_continue_finds_out_that_it_may_send_a_suffix_and_sends_one(client):
    shown = client.ok("/api/show", name="coder:latest")
    assert ".Suffix" in shown["template"]
    assert shown["parameters"].split() == ["num_ctx", "8192"]
    options = {"temperature": 0.01, "num_predict": 8, "stop": ["/src/", "```"], "num_ctx": 8192, "seed": 1}
    asked = {"model": "coder:latest", "prompt": "def f(x):\n", "suffix": "\nprint(f(2))", "options": options}
    parts = lines(client, "/api/generate", **asked, keep_alive=1800, stream=True)
    assert "<|fim_suffix|>\nprint(f(2))<|fim_middle|>" in client.llm().prompt
    whole = client.ok("/api/generate", **asked, stream=False)
    assert "".join(each["response"] for each in parts) == whole["response"] != ""
    assert parts[-1]["eval_count"] == whole["eval_count"] > 0


def test_continues_raw_prompt_gets_no_template_and_any_other_does(client):
    for raw, expected in ((True, "def f"), (False, "<|im_start|>user \ndef f<|im_end|><|im_start|>assistant \n")):
        lines(client, "/api/generate", prompt="def f", raw=raw, keep_alive=1800, options={"num_predict": 1})
        assert client.llm().prompt == expected


def test_a_base_model_that_comes_with_an_instruct_models_template_continues_the_prompt(tmp_path):
    with chats.Scripted(chats.build(tmp_path, chats.THINKING, eos_token="<|endoftext|>")) as llm, serving(llm) as base:
        lines(base, "/api/generate", prompt="def f(", suffix="", options={"num_predict": 1})
        assert llm.prompt == "def f("


def test_twinnys_prompt_with_markers_gets_no_template(client):
    prompt, options = "<|fim_prefix|>a = <|fim_suffix|>\n<|fim_middle|>", {"temperature": 0.2, "num_predict": 2}
    lines(client, "/api/generate", model="m", prompt=prompt, stream=True, keep_alive="5m", options=options)
    assert client.llm().prompt.startswith("<|fim_prefix|>")


def test_a_question_that_quotes_markers_keeps_its_template_and_its_system_message(client):
    question = "Explain this:\n<fim_prefix>a<fim_suffix>b<fim_middle>"
    lines(client, "/api/generate", prompt=question, system="Be brief.", options={"num_predict": 1})
    assert "Be brief." in client.llm().prompt
    assert f"<|im_start|>user \n{question}<|im_end|>" in client.llm().prompt


def test_zed_lists_the_models_and_reads_their_context(client):
    (listed,) = client.get("/api/tags").json()["models"]
    assert datetime.datetime.fromisoformat(listed["modified_at"]).tzinfo
    assert (listed["name"], type(listed["size"]), len(listed["digest"])) == ("coder", int, 64)
    assert all(listed["details"][name] for name in ("format", "family", "parameter_size", "quantization_level"))
    shown = client.ok("/api/show", model="coder")
    assert {"tools", "thinking"} <= set(shown["capabilities"])
    assert shown["model_info"][f"{shown['model_info']['general.architecture']}.context_length"] == 8192


def test_zeds_agent_calls_a_tool_and_gets_an_answer(client):
    options = {"num_ctx": 4096, "num_predict": None, "stop": [], "temperature": 1.0, "top_p": None}
    asked = {"model": "coder", "stream": True, "keep_alive": -1, "options": options, "think": None}
    question = {"role": "user", "content": "Hello", "images": None}
    parts = [each["message"] for each in lines(client, "/api/chat", **asked, messages=[question], tools=[WEATHER])]
    (calling,) = (each for each in parts if "tool_calls" in each)
    assert calling["tool_calls"][0]["function"] == {
        "index": 0,
        "name": "weather",
        "arguments": {"city": "Oslo", "days": 2},
    }
    messages = [question, calling | {"thinking": None}, {"role": "tool", "tool_name": "weather", "content": "mild"}]
    parts = lines(client, "/api/chat", **asked, messages=messages, tools=[])
    assert ("".join(each["message"]["content"] for each in parts), parts[-1]["done_reason"]) == ("It is mild.", "stop")


@pytest.mark.parametrize(
    ("loose", "meant"),
    [
        ({"top_k": 3.7, "seed": 5.0, "num_predict": 6.0}, {"top_k": 3, "seed": 5, "num_predict": 6}),
        ({"mirostat": 1, "mirostat_eta": 3, "tfs_z": 2, "repeat_penalty": 0, "dry_multiplier": 0.8}, {}),
        ({"mirostat": 2, "top_k": 5}, {"top_k": 5}),
        ({"mirostat": 2.0}, {"mirostat_mode": 2}),
        ({"top_p": 1.5, "min_p": -1, "top_k": -7}, {"top_p": 1, "top_k": 0}),
        ({"temperature": -1}, {"temperature": 0}),
        ({"temperature": 3, "presence_penalty": 5}, {"temperature": 2, "presence_penalty": 2}),
    ],
    ids=str,
)
def test_options_that_ollama_accepts_are_accepted(plain, loose, meant):
    def reply(options):
        options = {"seed": 1, "num_predict": 12} | options
        return plain.ok("/api/generate", prompt="def", raw=True, stream=False, options=options)["response"]

    assert reply(loose) == reply(meant) != ""


def test_any_role_and_any_case_are_accepted(client):
    messages = [
        {"Role": "User", "Content": "first"},
        {"role": "thinking", "content": "pondering"},
        {"role": "ASSISTANT", "content": "second"},
        {"role": "document", "content": "third"},
    ]
    lines(client, "/api/chat", Messages=messages, Options={"num_predict": 1}, top_logprobs=2)
    turns = [turn.removesuffix("<|im_end|>").split() for turn in client.llm().prompt.split("<|im_start|>")[1:]]
    assert turns == [["user", "first"], ["assistant", "second"], ["user", "third"], ["assistant"]]


def test_a_tool_may_have_the_empty_type_and_parameters_that_go_writes(client):
    parameters = {"type": "", "properties": None, "required": None}
    tools = [{"type": "", "function": {"name": "tell_time", "parameters": parameters}}]
    lines(client, "/api/chat", messages=HELLO, tools=tools, options={"num_predict": 1})
    assert "tell_time" in client.llm().prompt


def test_an_empty_request_loads_the_model_or_unloads_it(client):
    def running():
        return [each["name"] for each in client.get("/api/ps").json()["models"]]

    client.ok("/api/generate", model="any", keep_alive=0)
    assert not any(
        each.closes_when_free or not each.is_loaded for each in client.app.state.host.registry.slots.values()
    )
    assert client.ok("/api/generate", model="coder", keep_alive="0s")["done_reason"] == "unload"
    wait_until(lambda: not running())
    assert (client.ok("/api/chat", model="coder")["done_reason"], running()) == ("load", ["coder"])


@pytest.mark.parametrize(
    ("method", "path", "body", "cause"),
    [
        ("POST", "/api/pull", {"model": "other"}, "tabstop import MODEL"),
        ("POST", "/api/create", {"model": "other"}, "--name NAME"),
        ("DELETE", "/api/delete", {"model": "coder"}, "tabstop remove MODEL"),
        ("POST", "/api/embed", {"input": "a"}, "cannot make embeddings; no model here can"),
        ("POST", "/api/generate", {"prompt": "a", "format": {"type": "strng"}}, "strng"),
        ("POST", "/api/generate", {"prompt": "a", "options": {"n": 2}}, "one reply"),
        ("POST", "/api/chat", {"messages": [HELLO[0] | {"images": ["AA=="]}]}, "images"),
        ("POST", "/api/chat", {"messages": HELLO, "options": {"temperature": "hot"}}, "temperature"),
    ],
)
def test_a_refusal_is_a_string_that_says_what_to_do(client, method, path, body, cause):
    response = client.request(method, path, content=json.dumps(body))
    assert (response.status_code, cause in response.json()["error"]) == (400, True), response.text
