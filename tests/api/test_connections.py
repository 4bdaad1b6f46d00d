"""Real sockets."""

import contextlib
import json
import socket
import threading

import httptools  # noqa: F401  # uvicorn would prefer it
import httpx
import pytest
import uvicorn

from llms.api import connections
from llms.serving import generation
from tests.support.chats import HELLO
from tests.support.http import guarded, metric
from tests.support.waiting import wait_until


def test_a_body_is_read_after_an_offer_to_upgrade(server):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABkAAQAAP__"}
    reply = httpx.post(f"{server.url}/tokenize", json={"prompt": "A cat"}, headers=offer)
    assert reply.json()["tokens"] == [32, 3797]


def test_a_key_in_a_websockets_path_reaches_no_log(server):
    offer = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    for path, status in (("v1/models", 200), ("nowhere", 404)):
        reply = httpx.get(f"{server.url}/key/s3cret/{path}", headers=offer | {"sec-websocket-key": "A" * 22 + "=="})
        assert reply.status_code == status
    assert "s3cret" not in server.log


@contextlib.contextmanager
def listening(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        server = uvicorn.Server(uvicorn.Config(app, http=connections.Connection, lifespan="off", log_config=None))
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            yield server, listener.getsockname()
        finally:
            server.should_exit = True
            thread.join(30)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("n", [1, 16], ids=["within uvicorn's buffer", "far more"])
def test_a_client_that_stops_reading_loses_its_connection_and_its_place(tiny, monkeypatch, stream, n):
    monkeypatch.setattr(connections, "WRITE_SECONDS", 0.2)
    body = json.dumps({"prompt": "a", "n": n, "max_tokens": 60, "logprobs": 20, "ignore_eos": True, "stream": stream})
    with guarded(tiny) as client, listening(client.app) as (server, address), socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.connect(address)
        reader.sendall(
            f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert reader.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not server.server_state.connections)
        wait_until(lambda: metric(client, "queue_length") == metric(client, "cache_pages_in_use") == 0)


def text_of(chunk):
    choice = chunk.get("choices", [chunk])[0]
    part = choice.get("delta") or choice.get("message") or choice
    return next((part[name] for name in ("text", "content", "response") if name in part), "")


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/infill", "/api/generate", "/api/chat"])
def test_a_slow_stream_gets_its_headers_and_then_empty_chunks(tiny, monkeypatch, path):
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.01, raising=False)
    may_write, options = threading.Event(), {"max_tokens": 3, "logit_bias": {"z": 100}, "raw": True}
    body = {"prompt": "a", "messages": HELLO, "stream": True, "options": options, **options}
    with guarded(tiny) as client, listening(client.app) as (_, (host, port)):
        client.llm.logits_processors = lambda _: [lambda _, scores: may_write.wait() and scores]
        try:
            with httpx.stream("POST", f"http://{host}:{port}{path}", json=body, timeout=10) as response:
                lines = (line.removeprefix("data: ") for line in response.iter_lines() if line)
                early = [json.loads(next(lines)) for _ in range(4)]
                may_write.set()
                rest = [json.loads(line) for line in lines if line != "[DONE]"]
        finally:
            may_write.set()
    assert list(map(text_of, early)) == [""] * 4
    assert early[-1].keys() == next(filter(text_of, rest)).keys()
    assert "".join(map(text_of, rest)) == "zzz"


def test_a_slow_response_is_kept_alive_by_events_and_ends_when_its_client_leaves(tiny, monkeypatch):
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.01)
    may_write = threading.Event()
    with guarded(tiny) as client, listening(client.app) as (_, (host, port)):
        client.llm.logits_processors = lambda _: [lambda _, scores: may_write.wait() and scores]
        try:
            with httpx.stream(
                "POST", f"http://{host}:{port}/v1/responses", json={"input": "a", "stream": True}
            ) as sent:
                names = (line for line in sent.iter_lines() if line.startswith("event: "))
                early = [next(names) for _ in range(5)]
            wait_until(lambda: metric(client, "requests_total", route="/v1/responses", outcome="cancelled") == 1)
        finally:
            may_write.set()
    assert early == ["event: response.created"] + ["event: response.in_progress"] * 4
