"""Keys, origins, limits and metrics."""

import asyncio
import io
import json
import logging
import re
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configs.errors import InvalidValueError
from configs.settings import Settings
from llms.api import openapi
from llms.api.app import ENDPOINTS
from llms.serving import generation
from llms.serving.keys import Keys
from tests.support import checkpoints
from tests.support import vocabularies as v
from tests.support.http import guarded, metric

PATH = "/v1/completions"
SHORT = {"prompt": "def area(width, height):", "max_tokens": 1}


@pytest.fixture(scope="module")
def open_server(tiny):
    with guarded(tiny, allowed_origins="https://ide.example, http://box.lan:3000/, vscode-webview://*") as client:
        yield client


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_a_key_protects_every_route_of_the_model_and_no_probe(tiny):
    with guarded(tiny, api_key="s3cret") as client:
        for endpoint in ENDPOINTS:
            path = endpoint.route.format(engine="e", name="m")
            for headers in (
                {},
                bearer("wrong"),
                {"authorization": "Bearer"},
                {"authorization": "Basic s3cret"},
                bearer("s3cre"),
            ):
                assert client.request(endpoint.method, path, headers=headers, json={}).status_code == 401
            assert client.request(endpoint.method, path, headers=bearer("s3cret"), json={}).status_code != 401
        assert {client.get(path).status_code for path in ("/health", "/metrics", "/", "/openapi.json")} == {200}
        assert "s3cret" not in repr(client.llm.settings)


def test_a_key_in_the_path_works_and_reaches_no_log_or_metric(tiny, tmp_path, caplog):
    (tmp_path / "keys").write_text("first-user s3cret\n")
    with guarded(tiny, api_keys_file=str(tmp_path / "keys")) as client, caplog.at_level(logging.INFO, "tabstop"):
        paths = [
            "/key/s3cret/v1/engines/e/completions",
            "/key/s3cret/nowhere",
            "/key/s3cret2/infill",
            "/key/s3cret/infill/",
            "/key/s3cret",
        ]
        replies = [client.post(path, json=SHORT, headers=bearer("github-token")) for path in paths]
        assert [reply.status_code for reply in replies] == [200, 404, 401, 404, 404]
        log = "\n".join(record.message for record in caplog.records if record.name == "tabstop")
        shown = log + client.get("/metrics").text + "".join(reply.text + str(reply.headers) for reply in replies)
    assert "key first-user" in log
    assert "s3cret" not in shown
    assert "github-token" not in shown


def test_the_keys_file_is_read_again_and_a_slip_grants_nothing(tmp_path, caplog):
    file = tmp_path / "keys"
    file.write_text("# the team\r\n\r\nfirst one\r\n second:\ttwo==  # new\r\nthird=three", encoding="utf-8-sig")
    keys = Keys(Settings(api_keys_file=str(file)))

    def names():
        return [key.name for secret in ("one", "two==", "three", "four", "") if (key := keys.find([secret]))]

    assert names() == ["first", "second", "third"]
    file.write_text("second two==\nfourth four\nunnamed-secret\n")
    assert names() == ["second", "fourth"]
    with pytest.raises(InvalidValueError, match="line 3"):
        Keys(Settings(api_keys_file=str(file)))
    file.unlink()
    assert (names(), keys.required) == ([], True)
    assert "line 3" in caplog.text
    assert "unnamed-secret" not in caplog.text


def test_each_key_has_its_own_cache(tiny, tmp_path):
    (tmp_path / "keys").write_text("first one\nsecond two\n")
    with guarded(tiny, api_keys_file=str(tmp_path / "keys")) as client:
        usages = [client.post(PATH, json=SHORT, headers=bearer(key)).json()["usage"] for key in ("one", "two", "one")]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, False, True]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": "http://127.0.0.1:3000"}, 200),
        ({"host": "localhost:3000", "origin": "http://localhost:3000"}, 200),
        ({"host": "[::1]:3000"}, 200),
        ({"origin": "https://ide.example"}, 200),
        ({"host": "box.lan:3000"}, 200),
        ({"origin": "vscode-webview://1a2b"}, 200),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://127.0.0.1:8080"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "other.example:3000", "origin": "http://other.example:3000"}, 403),
        ({"host": "127.0.0.1.other.example"}, 403),
    ],
)
def test_without_a_key_other_sites_are_refused(open_server, headers, status):
    assert open_server.post(PATH, json=SHORT, headers=headers).status_code == status


@pytest.mark.parametrize(
    "headers",
    [{"host": "host.docker.internal:3000"}, {"origin": "vscode-file://app"}, {"origin": "http://localhost:5173"}],
)
def test_a_refused_host_or_origin_is_told_the_value_that_admits_it(tiny, open_server, headers):
    message = open_server.post(PATH, json=SHORT, headers=headers).json()["error"]["message"]
    (value,) = re.findall(r"add (\S+) to allowed_origins", message)
    with guarded(tiny, allowed_origins=value) as client:
        assert client.post(PATH, json=SHORT, headers=headers).status_code == 200


def test_an_allowed_origin_gets_its_preflight_and_can_read_a_refusal(tiny):
    origin = {"origin": "https://ide.example"}
    with guarded(tiny, api_key="s3cret", allowed_origins=[origin["origin"]]) as client:
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        replies = [client.options(PATH, headers=origin | asking), client.post(PATH, json=SHORT, headers=origin)]
    assert [(each.status_code, each.headers["access-control-allow-origin"]) for each in replies] == [
        (200, origin["origin"]),
        (401, origin["origin"]),
    ]


def nested(depth):
    return json.loads("[" * (depth - 1) + "]" * (depth - 1))


@pytest.mark.parametrize(
    ("make", "limit", "status"),
    [
        (lambda n: {"pad": "x" * (n - len(json.dumps(SHORT | {"pad": ""})))}, 8 << 20, 413),
        (lambda n: {"deep": nested(n)}, 32, 400),
        (lambda n: {"n": n}, 128, 400),
        (lambda n: {"best_of": n}, 20, 400),
        (lambda n: {"prompt": ["a"] * n}, 256, 400),
        (lambda n: {"prompt": ["a"] * (n - 252), "n": 64}, 256, 400),
        (lambda n: {"prompt": [1] * n, "truncation_length": 9}, 1 << 18, 400),
        (lambda n: {"prompt": [1] * n}, 150, 400),
        (lambda n: {"stop": ["a"] * n}, 64, 400),
        (lambda n: {"stop": "a" * n}, 1024, 400),
        (lambda n: {"stop_token_ids": [1] * n}, 64, 400),
        (lambda n: {"suppress_tokens": [1] * n}, 1024, 400),
        (lambda n: {"logit_bias": {f"a{each}": 0 for each in range(n)}}, 1024, 400),
        (lambda n: {"logit_bias": {"a" * n: 1}}, 256, 400),
        (lambda n: {"cache_salt": "a" * n}, 256, 400),
        (lambda n: {"logprobs": n}, 20, 400),
        (lambda n: {"num_beams": n}, 16, 400),
        (lambda n: {"penalty_alpha": 0.5, "top_k": n}, 16, 400),
    ],
)
def test_each_limit_on_both_sides(open_server, make, limit, status):
    open_server.ok(PATH, **SHORT | make(limit))
    assert str(limit) in open_server.refused(PATH, status, **SHORT | make(limit + 1))["message"]


@pytest.mark.parametrize(
    ("path", "make", "limit"),
    [
        ("/v1/chat/completions", lambda n: {"messages": [{"role": "user"}], "logprobs": True, "top_logprobs": n}, 20),
        ("/v1/chat/completions", lambda n: {"messages": [{"role": "user"}] * n, "truncation_length": 9}, 4096),
        ("/infill", lambda n: {"input_extra": [{"text": "a"}] * n}, 1024),
        ("/tokenize", lambda n: {"prompt": "a " * (n // 2) + "a" * (n % 2)}, 1 << 20),
    ],
)
def test_the_other_routes_limits_on_both_sides(open_server, path, make, limit):
    open_server.ok(path, max_tokens=1, **make(limit))
    assert str(limit) in open_server.refused(path, max_tokens=1, **make(limit + 1))["message"]


def test_a_body_of_undeclared_length_is_limited_too(open_server):
    assert open_server.post(PATH, content=iter([b" " * (1 << 20)] * 9)).status_code == 413


@pytest.mark.parametrize(("unit", "most"), [("a b ", 5000), (" ", 1 << 18), ("\n\t", 1 << 18)])
def test_a_huge_prompt_is_not_tokenised_whole(tmp_path, monkeypatch, unit, most):
    long_tokens = v.byte_level(unflagged=[" " * 64, "\n\t" * 32, *v.QWEN])
    with guarded(lambda name: checkpoints.build(name, tmp_path / name, long_tokens)) as client:
        tokenizer, sizes, huge = client.llm.tokenizer, [], unit * (2_000_000 // len(unit))
        encode = tokenizer.encode
        monkeypatch.setattr(tokenizer, "encode", lambda text, **given: sizes.append(len(text)) or encode(text, **given))
        for path, fields in (
            (PATH, {"prompt": huge}),
            (PATH, {"prompt": "a", "suffix": huge, "raw": True}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": huge}]}),
        ):
            assert client.refused(path, **fields)["code"] == "context_length_exceeded"
        with pytest.raises(InvalidValueError, match="maximum context length"):
            client.llm.score("a", huge)
        assert max(sizes) < 5000
        for fields in (
            {"truncation_length": 50},
            {"suffix": huge},
            {"suffix": huge, "raw": True, "truncation_length": 50},
        ):
            assert client.post(PATH, json={"prompt": huge, **fields}).headers["x-tabstop-truncated"] == "true"
        assert max(sizes) <= most


def test_a_full_queue_and_a_keys_cap_refuse_at_once_and_recover(tiny, tmp_path):
    (tmp_path / "keys").write_text("first one\nsecond two\n")
    with guarded(tiny, api_keys_file=str(tmp_path / "keys"), max_queue=3, max_requests_per_key=2) as client:
        gate, step, held, statuses = threading.Event(), client.llm.backend.forward, [], []
        client.llm.backend.forward = lambda spans: gate.wait() and step(spans)

        def hold(key):
            held.append(
                threading.Thread(
                    target=lambda: statuses.append(client.post(PATH, json=SHORT, headers=bearer(key)).status_code)
                )
            )
            held[-1].start()
            while metric(client, "queue_length") < len(held):
                assert held[-1].is_alive()

        try:
            hold("one"), hold("one")
            capped = client.post(PATH, json=SHORT, headers=bearer("one"))
            hold("two")
            full, full_tgi = (client.post(path, json=SHORT, headers=bearer("two")) for path in (PATH, "/generate"))
        finally:
            gate.set()
            for thread in held:
                thread.join()
        assert [(each.status_code, each.headers["retry-after"]) for each in (capped, full, full_tgi)] == [
            (429, "1"),
            (503, "1"),
            (429, "1"),
        ]
        assert "max_requests_per_key (2)" in capped.text
        assert "max_queue (3)" in full.text
        assert (statuses, metric(client, "queue_length")) == ([200] * 3, 0)


def call_directly(client, messages, send):
    """Plays a client that the test client cannot: one that is slow."""

    async def receive():
        return messages.pop(0) if messages else await asyncio.Future()

    scope = {"type": "http", "method": "POST", "path": PATH, "headers": [], "query_string": b""}
    asyncio.run(asyncio.wait_for(client.app(scope, receive, send), 60))


@pytest.mark.parametrize("stream", [False, True])
def test_a_requests_place_is_free_when_its_last_byte_is_sent(open_server, stream):
    open_requests = []

    async def send(_):
        open_requests.append(open_server.app.state.host.limiter.open_requests)

    call_directly(
        open_server, [{"type": "http.request", "body": json.dumps(SHORT | {"stream": stream}).encode()}], send
    )
    assert (set(open_requests[:-1]), open_requests[-1]) == ({1}, 0)


def test_a_client_that_falls_behind_holds_little(open_server, monkeypatch):
    monkeypatch.setattr(generation, "MAX_UNREAD_EVENTS", 50)
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))
        while message["type"] == "http.response.body" and open_server.llm.engine_occupancy.pages_in_use:
            await asyncio.sleep(0.01)

    before = metric(open_server, "tokens_total", kind="completion")
    request = {"prompt": "a", "n": 8, "max_tokens": 140, "logit_bias": {"b": 100}, "stream": True}
    call_directly(open_server, [{"type": "http.request", "body": json.dumps(request).encode()}], send)
    assert b"fell more than 50 events behind" in b"".join(sent)
    assert metric(open_server, "tokens_total", kind="completion") - before < 8 * 140
    assert metric(open_server, "queue_length") == metric(open_server, "cache_pages_in_use") == 0


def test_a_body_that_never_ends_gets_408(open_server, monkeypatch):
    monkeypatch.setattr("llms.api.endpoint.READ_SECONDS", 0.05)
    sent = []

    async def send(message):
        sent.append(message)

    call_directly(open_server, [{"type": "http.request", "body": b"{", "more_body": True}], send)
    assert sent[0]["status"] == 408


def test_metrics_count_what_happened_under_fixed_labels(tiny):
    with guarded(tiny) as client:
        usages = [
            client.ok(f"/v1/engines/{n}/completions", **SHORT | {"max_tokens": 3, "ban_eos_token": True})["usage"]
            for n in range(2)
        ]
        client.refused(PATH, n=0), client.refused("/unknown", 404)
        assert metric(client, "requests_total", route="/v1/engines/{engine}/completions", outcome="done") == 2
        assert metric(client, "tokens_total", kind="cached") == usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
        assert (metric(client, "tokens_total", kind="completion"), metric(client, "refusals_total", status="400")) == (
            6,
            1,
        )
        assert (
            metric(client, "time_to_first_token_seconds_count")
            == metric(client, "time_per_token_seconds_bucket", le="+Inf")
            == 2
        )
        assert "unknown" not in client.get("/metrics").text


OPERATIONS = {path: item["post"] for path, item in openapi.describe(ENDPOINTS)["paths"].items() if "post" in item}
TEXT = st.text(st.characters(), max_size=6) | st.sampled_from(
    ["\ud83d", "<|fim_prefix|>", "\r\n", "{0}", "never", "12", "\ufeff", "private"]
)
SCALARS = st.none() | st.booleans() | st.integers(-2, 20) | st.integers() | st.floats(0, 1) | st.floats() | TEXT
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2), max_leaves=5
)


@st.composite
def fields_of(draw, schema):
    names = draw(st.lists(st.sampled_from(sorted(schema["properties"])), max_size=3)) if schema["properties"] else []
    kinds = {name: schema["properties"][name]["anyOf"][0] for name in names}
    return {name: draw(VALUES | fields_of(kind) if "properties" in kind else VALUES) for name, kind in kinds.items()}


@pytest.fixture(scope="module")
def log():
    logger, handler = logging.getLogger("tabstop"), logging.StreamHandler(io.StringIO())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield handler.stream
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)


@pytest.mark.full
@settings(max_examples=600)
@given(st.sampled_from(sorted(OPERATIONS)), st.data())
def test_no_body_gets_a_500_or_puts_its_text_in_the_log(open_server, log, path, data):
    valid = {
        "prompt": "def a",
        "inputs": "a",
        "tokens": [1],
        "messages": [{"role": "user", "content": "a"}],
        "max_tokens": 2,
    }
    changes = data.draw(fields_of(OPERATIONS[path]["requestBody"]["content"]["application/json"]["schema"]))
    response = open_server.post(path.format(engine="e"), content=json.dumps(valid | changes))
    assert response.status_code in (200, 400, 404, 422), response.text
    assert response.status_code != 200 or '{"error":' not in response.text
    assert "private" not in log.getvalue()
