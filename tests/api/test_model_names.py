"""Which names get an answer, and which a 404."""

import logging
import re

import pytest

from tests.support import PROJECT
from tests.support.chats import HELLO
from tests.support.http import guarded

UNKNOWN = "llama3:70b"
SHORT = {"max_tokens": 1, "options": {"num_predict": 1}, "parameters": {"max_new_tokens": 1}, "stream": False}
MARKED = "<fim_prefix>a = <fim_suffix>\n<fim_middle>"
PLAIN_REQUESTS = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "a"},
    "/generate": {"inputs": "a"},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
    "/api/generate": {"prompt": "a", "suffix": ""},
    "/api/chat": {"messages": HELLO},
    "/api/show": {},
}
DUET = [{"role": "user", "content": "<editable_region>\na<cursor_position/></editable_region>"}]


@pytest.fixture(scope="module")
def client(tiny):
    with guarded(tiny) as client:
        yield client


@pytest.mark.parametrize("path", PLAIN_REQUESTS)
def test_an_unknown_model_gets_404_with_the_names_that_are_served(client, path, caplog):
    with caplog.at_level(logging.INFO, "tabstop"):
        response = client.post(path, json=PLAIN_REQUESTS[path] | SHORT | {"model": UNKNOWN})
    assert (response.status_code, UNKNOWN in response.text, "qwen2" in response.text) == (404, True, True)
    assert UNKNOWN not in caplog.text
    for name in (None, "", "tabstop", "any", "QWEN2:latest"):
        client.ok(path, **PLAIN_REQUESTS[path], **SHORT, model=name)


def test_an_unknown_name_in_a_path_a_query_or_another_field_gets_404(client):
    assert client.get("/v1/models/nonsense").json()["error"]["code"] == "model_not_found"
    assert client.get("/tokenizer_info?model=nonsense").status_code == 404
    assert client.post("/api/show", json={"name": "nonsense"}).status_code == 404
    assert client.refused("/v1/completions", model=7)["param"] == "model"
    client.ok("/v1/completions", name="a label of the client's own", **SHORT)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/infill", {}),
        ("/v1/engines/copilot-codex/completions", {"prompt": "a"}),
        ("/v1/completions", {"prompt": "a", "suffix": ""}),
        ("/v1/completions", {"prompt": "a", "path": "a.py"}),
        ("/v1/completions", {"prompt": MARKED}),
        ("/v1/completions", {"prompt": "<PRE> a <SUF> <MID>"}),
        ("/v1/completions", {"prompt": "<|code_suffix|><|code_prefix|>a<|code_middle|>"}),
        ("/v1/completions", {"prompt": "<|file_sep|>current/a\nx\n<|file_sep|>updated/a\n"}),
        ("/v1/chat/completions", {"messages": DUET}),
        ("/generate", {"inputs": MARKED}),
        ("/api/generate", {"prompt": "a", "suffix": "b"}),
        ("/api/generate", {"prompt": MARKED, "raw": True}),
        ("/api/chat", {"messages": DUET}),
    ],
)
def test_an_editor_may_name_any_model(client, path, body):
    client.ok(path, **body, **SHORT, model="qwen2.5-coder")


def test_each_placeholder_that_the_manual_shows_gets_an_answer(client):
    manual = "".join(path.read_text() for path in (*PROJECT.glob("docs/*.md"), *PROJECT.glob("examples/*.py")))
    names = set(re.findall(r"""(?:model=|model_name = |"model": |Model": |Engine": )"?(\w+)[",]""", manual))
    assert names >= {"m", "any", "tabstop"}
    for name in names:
        client.ok("/v1/completions", prompt=[[1, 2]], model=name, **SHORT)
