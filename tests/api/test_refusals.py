"""A refusal names its cause, to the client and in the log."""

import gzip
import json
import logging
import zlib

import pytest

from tests.support.http import guarded

PATH = "/v1/completions"
BODY = json.dumps({"prompt": "a", "max_tokens": 1}).encode()


@pytest.fixture(scope="module")
def client(tiny):
    with guarded(tiny) as client:
        yield client


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("Deflate", zlib.compress)])
def test_a_compressed_body_gets_415(client, encoding, compress):
    response = client.post(PATH, content=compress(BODY), headers={"content-encoding": encoding})
    assert (response.status_code, encoding.lower() in response.json()["error"]["message"]) == (415, True)


@pytest.mark.parametrize("encoding", ["identity", "utf-8", "gzip"])
def test_plain_json_is_read_whatever_its_header_claims(client, encoding):
    assert client.post(PATH, content=BODY, headers={"content-encoding": encoding}).status_code == 200


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("/completions", "POST /v1/completions"),
        ("/completion", "POST /v1/completions"),
        ("/v1/v1/completions", "POST /v1/completions"),
        ("/v1/completions/", "POST /v1/completions"),
        ("/v1//completions", "POST /v1/completions"),
        ("/key/s3cret/chat/completions", "POST /v1/chat/completions"),
        ("/v1/infill", "POST /infill"),
        ("/models", "GET /v1/models"),
        ("/v1/v1/engines/tabstop/completions", "POST /v1/engines/{engine}/completions"),
        ("/v1/chat/completions/chat/completions", "POST /v1/chat/completions"),
        ("/embeddings", "POST /v1/embeddings"),
        ("/v1/moderations", None),
        ("/api/blobs", None),
        ("/v1", None),
    ],
)
def test_a_404_names_the_route_that_was_meant(client, path, meant):
    hint = f"; did you mean {meant}?" if meant else "."
    assert client.refused(path, 404)["message"] == f"There is no such route{hint}"


def test_a_405_names_the_method(client):
    response = client.get(PATH)
    assert (response.status_code, "POST /v1/completions" in response.text) == (405, True)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (PATH, {"prompt": "private " * 100}, "maximum context length is 150"),
        (PATH, {"prompt": {"private": 1}}, "prompt must be a string"),
        (PATH, {"stop": ["private", 1]}, "stop must be a list"),
        ("/v1/chat/completions", {"messages": [{"role": "private"}]}, "role must be"),
        ("/generate", {"inputs": "private", "parameters": {"top_p": "private"}}, "top_p must be a number"),
        ("/key/private/v1/v1/completions", {}, "did you mean POST /v1/completions"),
    ],
)
def test_the_log_has_the_cause_without_the_users_text(client, caplog, path, body, cause):
    with caplog.at_level(logging.INFO, "tabstop"):
        assert client.post(path, json=body).status_code >= 400
    (line,) = (record.message for record in caplog.records if record.name == "tabstop")
    assert cause in line
    assert "private" not in line


def test_a_chat_templates_complaint_reaches_the_client_but_not_the_log(client, caplog, monkeypatch):
    monkeypatch.setitem(client.llm.tokenizer.config, "chat_template", "{{ raise_exception(messages[0].content) }}")
    with caplog.at_level(logging.INFO, "tabstop"):
        error = client.refused("/v1/chat/completions", messages=[{"role": "user", "content": "private"}])
    assert ("private" in error["message"], "private" in caplog.text, "template" in caplog.text) == (True, False, True)
