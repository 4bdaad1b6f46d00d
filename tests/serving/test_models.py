"""Several models behind one port."""

import concurrent.futures
import contextlib
import shutil
import threading
import time
import weakref

import pytest

from configs.errors import InvalidValueError
from configs.server_config import ModelEntry
from llms import LLM
from llms.api.app import create_app
from llms.serving import registry
from llms.serving.host import Host
from llms.serving.models import ServedModel
from llms.store import bento
from tests.conftest import GPT2, SMOLLM2
from tests.support import chats, checkpoints, servers
from tests.support.chats import HELLO
from tests.support.http import Client, metric
from tests.support.waiting import wait_until

CHAT = "/v1/chat/completions"
# Each takes a little over its cache_mb.
ROOM_FOR_TWO = {"cache_mb": 20, "memory_mb": 50}


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return chats.build(tmp_path_factory.mktemp("models") / "chatty", chats.THINKING)


@contextlib.contextmanager
def serving_all(*entries, **settings):
    entries = [each if isinstance(each, ModelEntry) else ModelEntry(model=str(each)) for each in entries]
    host = Host(*(ServedModel(LLM.for_model(each.model, **settings | each.settings), each) for each in entries))
    try:
        with Client(create_app(host), base_url="http://127.0.0.1:3000") as client:
            client.host = host
            yield client
    finally:
        host.stop()


def ask(client, model):
    return client.ok("/v1/completions", model=model, prompt="def", temperature=0, logprobs=1, max_tokens=4)


def loaded(client):
    return {each["name"] for each in client.get("/api/ps").json()["models"]}


def held(client, name):
    return client.host.registry.hold(client.host.catalogue.find(name))


def test_a_name_picks_a_model_and_a_placeholder_gets_the_default(tiny, chatty):
    named = ModelEntry(model=str(tiny("llama")), name="Big", aliases=("large",))
    with serving_all(tiny("qwen2"), chatty, named) as client:
        listed = client.get("/v1/models").json()["data"]
        assert [(each["id"], each["loaded"], each["chat_default"]) for each in listed] == [
            ("qwen2", True, False),
            ("chatty", False, True),
            ("Big", False, False),
        ]
        for name, expected in {
            "big:latest": "Big",
            "large": "Big",
            "llama": "Big",
            "tabstop": "qwen2",
            "": "qwen2",
        }.items():
            assert ask(client, name)["model"] == expected
        for name, expected in {None: "chatty", "Any": "chatty", "qwen2": "qwen2"}.items():
            assert client.ok(CHAT, model=name, messages=HELLO, max_tokens=1)["model"] == expected
        assert client.ok("/v1/engines/large/completions", prompt="a")["model"] == "Big"
        assert client.get("/tokenizer_info?model=large").json()["bos_token"] == "<s>"
        # What was said of them before they were loaded holds.
        for before, after in zip(listed, client.get("/v1/models").json()["data"], strict=True):
            assert before | {"loaded": True, "draft_tokens": after["draft_tokens"]} == after
        assert metric(client, "model_requests_total", model="Big", outcome="done") == 4
        assert len({id(each.llm.backend._pool) for each in client.host.catalogue.models}) == 1


def test_the_model_that_is_marked_for_chat_comes_before_one_with_a_template(tiny, chatty):
    with serving_all(ModelEntry(model=str(tiny("qwen2")), chat=True), chatty) as client:
        assert client.ok(CHAT, messages=HELLO, max_tokens=1)["model"] == "qwen2"


def test_a_base_model_with_an_instruct_models_template_is_not_the_default_for_chat(tmp_path):
    instruct = chats.build(tmp_path / "instruct", chats.THINKING, eos_token="<|im_end|>")
    base = chats.build(tmp_path / "base", chats.THINKING, eos_token="<|endoftext|>")
    with serving_all(instruct, base) as client:
        assert client.ok(CHAT, messages=HELLO, max_tokens=1)["model"] == "instruct"
        assert [client.ok("/api/show", model=name)["capabilities"] for name in ("instruct", "base")] == [
            ["completion", "insert", "tools", "thinking"],
            ["completion", "insert"],
        ]


def test_the_model_with_the_wildcard_gets_every_unknown_name_but_an_editors(tiny):
    with serving_all(tiny("qwen2"), ModelEntry(model=str(tiny("llama")), aliases=("*",))) as client:
        assert [ask(client, name)["model"] for name in ("gpt-4", "any", "qwen2")] == ["llama", "qwen2", "qwen2"]
        assert client.ok("/v1/completions", model="gpt-4", prompt="a", suffix="b")["model"] == "qwen2"


def test_two_models_of_one_name_and_a_model_past_the_budget_are_refused(tiny):
    with (
        pytest.raises(InvalidValueError, match="Two models are called qwen2"),
        serving_all(tiny("qwen2"), tiny("qwen2")),
    ):
        pass
    with (
        pytest.raises(InvalidValueError, match="needs at least 21 MB"),
        serving_all(tiny("qwen2"), cache_mb=20, memory_mb=20),
    ):
        pass


def test_the_least_recently_used_is_closed_to_make_room_unless_it_is_held(tiny):
    with serving_all(tiny("qwen2"), tiny("llama"), tiny("gpt2"), **ROOM_FOR_TWO) as client:
        first = [ask(client, name)["choices"] for name in ("llama", "qwen2", "gpt2")]
        assert loaded(client) == {"qwen2", "gpt2"}
        with held(client, "qwen2"):
            ask(client, "llama")
            assert loaded(client) == {"qwen2", "llama"}
        assert [ask(client, name)["choices"] for name in ("llama", "qwen2", "gpt2")] == first


def test_a_busy_model_drains_for_one_that_waits(tiny):
    with (
        serving_all(tiny("qwen2"), tiny("llama"), tiny("gpt2"), **ROOM_FOR_TWO) as client,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        ask(client, "llama")
        with held(client, "llama"), held(client, "llama"):
            with held(client, "qwen2"):
                third = pool.submit(ask, client, "gpt2")
                wait_until(lambda: metric(client, "queue_length") == 1)
                for _ in range(20):  # steady requests, until one is held back
                    if concurrent.futures.wait([later := pool.submit(ask, client, "qwen2")], timeout=0.5).not_done:
                        break
                assert (ask(client, "llama")["model"], third.done(), later.done()) == ("llama", False, False)
            assert (third.result()["model"], later.result()["model"]) == ("gpt2", "qwen2")
        assert metric(client, "model_loads_total", model="llama") == 1


def test_a_request_that_gets_no_room_in_time_gets_503_and_the_draining_ends(tiny, monkeypatch):
    monkeypatch.setattr(registry, "ROOM_SECONDS", 0.01)
    with serving_all(tiny("qwen2"), tiny("llama"), cache_mb=20, memory_mb=30) as client, held(client, "qwen2"):
        assert "no memory for llama" in client.refused("/v1/completions", 503, model="llama")["message"]
        assert ask(client, "qwen2")["model"] == "qwen2"


def test_an_idle_model_is_closed_and_freed_and_the_server_stays_ready(tiny):
    with serving_all(tiny("qwen2"), idle_unload=0.05) as client:
        with held(client, "qwen2"):
            before = ask(client, "qwen2")["choices"]
            backend = weakref.ref(client.host.catalogue.default.llm.backend)
            time.sleep(0.2)
            assert loaded(client) == {"qwen2"}
        wait_until(lambda: backend() is None)
        assert (loaded(client), client.get("/health").status_code, metric(client, "model_loaded")) == (set(), 200, 0)
        assert ask(client, "qwen2")["choices"] == before


def test_a_model_that_fails_to_load_fails_only_its_own_requests(tiny, tmp_path):
    checkpoints.edit_config(broken := shutil.copytree(tiny("llama"), tmp_path / "broken"), num_hidden_layers=3)
    with serving_all(tiny("qwen2"), broken) as client:
        for _ in range(2):
            assert (
                "broken failed to load. The model is damaged"
                in client.refused("/infill", 503, model="broken")["message"]
            )
        assert (ask(client, None)["model"], client.get("/health").status_code) == ("qwen2", 200)


def test_a_model_that_is_removed_meanwhile_fails_only_its_own_requests(tiny, tmp_path):
    with serving_all(tiny("qwen2"), shutil.copytree(tiny("llama"), tmp_path / "gone")) as client:
        bento.delete(client.host.catalogue.find("gone").stored)
        shutil.rmtree(tmp_path / "gone")
        assert [client.get(path).status_code for path in ("/v1/models", "/api/tags", "/api/ps")] == [200] * 3
        assert client.ok("/api/show", model="gone")["capabilities"] == ["completion"]
        assert "gone failed to load" in client.refused("/infill", 503, model="gone")["message"]


def test_a_models_own_options_come_after_the_requests_and_before_variables(tiny, monkeypatch):
    monkeypatch.setenv("TABSTOP_MAX_TOKENS", "2")
    monkeypatch.setenv("TABSTOP_IGNORE_EOS", "true")
    with serving_all(tiny("qwen2"), ModelEntry(model=str(tiny("llama")), options={"max_tokens": 3})) as client:
        asked = ({"model": "qwen2"}, {"model": "llama"}, {"model": "llama", "max_new_tokens": 4})
        assert [client.ok(CHAT, messages=HELLO, **each)["usage"]["completion_tokens"] for each in asked] == [2, 3, 4]
        assert client.ok("/api/generate", model="llama", prompt="a", stream=False)["eval_count"] == 3
        assert (
            len(client.ok("/generate", model="llama", inputs="a", parameters={"details": True})["details"]["tokens"])
            == 3
        )


def test_a_keystroke_on_one_model_goes_before_a_chat_on_another(tiny, chatty):
    with serving_all(tiny("qwen2"), chatty, speculation=False, idle_prefill=False) as client:
        ask(client, "chatty")
        steps, chat_runs, may_go_on = [], threading.Event(), threading.Event()

        def recording(name, step):
            def recorded(spans):
                steps.append(name)
                chat_runs.set()
                may_go_on.wait()
                return step(spans)

            return recorded

        code, chat = (each.llm for each in client.host.catalogue.models)
        code.backend.forward, chat.backend.forward = (
            recording("code", code.backend.forward),
            recording("chat", chat.backend.forward),
        )
        chat.stream("a", max_tokens=40, ignore_eos=True).start(lambda _: None)
        chat_runs.wait()
        code.stream("x = ", suffix="\n", max_tokens=8, ignore_eos=True, token_healing=False).start(lambda _: None)
        may_go_on.set()
        wait_until(lambda: steps.count("chat") == 40)
        assert steps == ["chat", *["code"] * 8, *["chat"] * 39]


@pytest.mark.full
def test_on_one_port_each_real_model_replies_as_it_does_alone(tmp_path):
    (file := tmp_path / "tabstop.toml").write_text(
        f'max_queue = 64\n[[models]]\nmodel = "{SMOLLM2}"\nprecision = "int8"'
    )
    prompts = [f"def function_{number}(x):" for number in range(6)]
    options = {"max_tokens": 24, "logprobs": 2, "temperature": 1, "top_p": 1, "seed": 3}

    def served(model, prompt):
        (choice,) = server.post("/v1/completions", {"model": model, "prompt": prompt, **options})["choices"]
        return choice["text"], choice["logprobs"]["token_logprobs"]

    with servers.tabstop(GPT2, SMOLLM2, "--config", file) as server, concurrent.futures.ThreadPoolExecutor(12) as pool:
        running = {(model, each): pool.submit(served, model, each) for each in prompts for model in (GPT2, SMOLLM2)}
        replies = {asked: each.result() for asked, each in running.items()}
        assert server.post(CHAT, {"messages": HELLO, "max_tokens": 1})["model"] == SMOLLM2
        assert f"model {SMOLLM2}" in server.log
    for model, precision in ((GPT2, None), (SMOLLM2, "int8")):
        with LLM.from_pretrained(model, precision=precision) as llm:
            for prompt in prompts:
                events = list(llm.stream(prompt, **options))
                logprobs = [token.logprob for event in events for token in event.tokens]
                assert replies[model, prompt] == ("".join(event.text for event in events), logprobs)
