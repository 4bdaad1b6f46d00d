import logging
import re

import pytest
import torch

from llms.api.app import create_app
from llms.serving.host import Host
from tests.conftest import GPT2
from tests.support import checkpoints
from tests.support.http import Client, force

PATH = "/v1/completions"


def test_reply_has_openais_shape_and_defaults(api):
    response = api.post(PATH, content=b'{"prompt":"A","model":"any","unknown":1,"stop":null,"logit_bias":{"3797":100}}')
    reply = response.json()
    assert re.fullmatch(r"cmpl-\w+ text_completion fp_\w+", "{id} {object} {system_fingerprint}".format(**reply))
    assert reply["model"] == GPT2
    assert reply["choices"] == [{"index": 0, "text": " cat" * 16, "logprobs": None, "finish_reason": "length"}]
    details = {"prompt_tokens_details": {"cached_tokens": 0}}
    details["completion_tokens_details"] = {"accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}
    assert reply["usage"] == {"prompt_tokens": 1, "completion_tokens": 16, "total_tokens": 17, **details}
    assert '": ' not in response.text


def test_logprobs_are_the_models_own(api):
    choice = api.complete(prompt="é = [", max_tokens=3, logprobs=2, temperature=0.5, seed=1, **force(3797))
    logits = checkpoints.reference(GPT2)(torch.tensor([[2634, 796, 685, 3797, 3797]])).logits[0, 2:].log_softmax(-1)
    found = choice["logprobs"]
    assert (found["tokens"], found["text_offset"]) == ([" cat"] * 3, [5, 9, 13])
    assert found["token_logprobs"] == pytest.approx(logits[:, 3797].tolist(), abs=0.02)
    for top, row, own in zip(found["top_logprobs"], logits, found["token_logprobs"], strict=True):
        assert list(top.values())[:2] == pytest.approx(row.topk(2).values.tolist(), abs=0.02)
        assert top[" cat"] == own


def test_part_of_a_character_is_spelt_as_bytes_and_logprobs_0_gives_the_arrays(api):
    found = api.complete(max_tokens=1, logprobs=0, **force(47249))["logprobs"]
    assert found["tokens"] == list(found["top_logprobs"][0]) == ["bytes:\\xf0\\x9f\\x98"]


def test_cached_tokens_are_reported_and_usage_can_be_streamed(api):
    body = {"prompt": "cached " * 50, "max_tokens": 2, "n": 2, "ignore_eos": True}
    first = api.ok(PATH, **body)["usage"]
    *chunks, last, done = api.chunks(PATH, **body, stream_options={"include_usage": True})
    assert all(chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], done) == ([], "[DONE]")
    assert last["usage"] == first | {"prompt_tokens_details": {"cached_tokens": first["prompt_tokens"] - 1}}
    assert sorted(c["index"] for chunk in chunks for c in chunk["choices"] if c["finish_reason"]) == [0, 1]


def test_a_familys_sampling_defaults_do_not_reach_a_route_but_variables_do(api, gpt2, monkeypatch):
    assert (
        api.complete(temperature=None, seed=4)["text"]
        == gpt2.generate("A", seed=4, max_tokens=16, temperature=1, top_p=1)[0]
    )
    monkeypatch.setenv("TABSTOP_MAX_TOKENS", "2")
    assert api.complete(**force(3797))["text"] == " cat cat"
    assert api.complete(max_tokens=1, **force(3797))["text"] == " cat"


def test_max_tokens_is_clamped_to_the_context(api):
    reply = api.ok(PATH, prompt=[3797] * 1020, max_tokens=500, **force(3797))
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (1024, "length")


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b'"A"', b"\xff\xfe\xfd", b'{"temperature":NaN}', b'{"stream":"false"}']
)
def test_a_malformed_body_gets_400(api, content):
    response = api.post(PATH, content=content)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_unknown_paths_and_methods_get_openais_error_shape(api):
    api.refused("/v1/moderations", 404)
    api.refused("/v1/models", 405)


def test_models_and_health(api):
    (model,) = api.get("/v1/models").json()["data"]
    assert {"id": GPT2, "object": "model", "owned_by": "tabstop", "max_model_len": 1024}.items() <= model.items()
    assert api.get("/health").text == '{"status":"ok"}'


def test_a_server_that_is_loading_says_so():
    client = Client(create_app(Host()), base_url="http://127.0.0.1")
    assert client.get("/health").status_code == 503
    assert "loading" in client.refused(PATH, 503)["message"]


def test_copilot_gets_its_headers_on_errors_too(api):
    response = api.post("/v1/engines/copilot-codex/completions", json={"n": 0}, headers={"x-request-id": "abc-1"})
    assert (response.status_code, response.headers["x-request-id"]) == (400, "abc-1")
    assert response.headers["x-github-request-id"]


def test_each_request_logs_one_line_without_its_text(api, caplog):
    with caplog.at_level(logging.INFO, "tabstop"):
        api.post(
            "/v1/engines/secret/completions",
            json={"prompt": "secret\n", "seed": 7, "max_tokens": 3, "ignore_eos": True, "raw": True},
        )
    (line,) = [record.message for record in caplog.records if record.name == "tabstop"]
    assert re.search(r"done: 2 tokens in, \d cached, 3 out, wait \d+ ms, [\d.]+ tokens/s, seed 7, model \S+$", line)
    assert "secret" not in line
