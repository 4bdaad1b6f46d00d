"""The routes, on one server that has a model of each purpose, and through openai's and Ollama's own clients."""

import json
import logging

import numpy as np
import ollama
import openai
import pytest
from sentence_transformers import CrossEncoder

from llms.api.routes import embeddings
from llms.serving.host import welcome
from tests.embedding.conftest import TEXTS, build_qwen_embedder, oracle
from tests.serving.test_models import loaded, serving_all
from tests.support import servers
from tests.support.chats import HELLO
from tests.support.http import metric
from tests.support.waiting import wait_until

LONG = "private " * 100


@pytest.fixture(scope="module")
def client(embedder, reranker, tiny):
    with serving_all(embedder, reranker, tiny("qwen2")) as client:
        yield client


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.full
def test_openais_and_ollamas_clients_get_embeddings_from_a_real_server(embedder):
    expected, ids = oracle(embedder).encode(TEXTS), oracle(embedder).tokenizer(TEXTS)["input_ids"]
    with servers.tabstop(embedder) as server:
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").embeddings.create
        for request in ({}, {"encoding_format": "float"}, {"input": ids}, {"input": [each[1:-1] for each in ids]}):
            reply = create(**{"model": "embedder", "input": TEXTS} | request)  # unless told, it asks for base64
            assert_close([each.embedding for each in reply.data], expected)
            assert [each.index for each in reply.data] == list(range(len(TEXTS)))
            assert reply.usage.total_tokens == sum(map(len, ids))
        for one in (TEXTS[0], ids[0]):
            assert_close(create(model="any", input=one, dimensions=5).data[0].embedding, expected[0, :5])
        with pytest.raises(openai.BadRequestError, match="maximum context length is 90"):
            create(model="embedder", input=LONG)

        other = ollama.Client(server.url)
        assert_close(other.embed("embedder", TEXTS).embeddings, unit(expected))
        assert_close(other.embed("embedder:latest", TEXTS[0], dimensions=5).embeddings, unit(expected[:1, :5]))
        assert_close(other.embed("embedder", LONG).embeddings, unit(oracle(embedder).encode([LONG])))
        assert_close(other.embeddings("embedder", LONG).embedding, oracle(embedder).encode(LONG))
        assert (other.embed("embedder").embeddings, other.embeddings("embedder").embedding) == ([], [])
        assert other.show("embedder").capabilities == ["embedding"]
        with pytest.raises(ollama.ResponseError, match=r"maximum context length is 90.*400"):
            other.embed("embedder", LONG, truncate=False)
        with pytest.raises(ollama.ResponseError, match="cannot write text; no model here can"):
            other.generate("embedder", "a")
        assert "/v1/embeddings -d" in server.log


def test_rerank_lists_the_best_first_for_both_kinds_of_client(client, reranker):
    documents = [*TEXTS, LONG]
    expected = CrossEncoder(str(reranker), device="cpu").rank("area", documents)
    response = client.post("/v1/rerank", json={"query": "area", "documents": documents})
    reply = response.json()
    assert [each["index"] for each in reply["results"]] == [each["corpus_id"] for each in expected]
    assert_close([each["relevance_score"] for each in reply["results"]], [each["score"] for each in expected])
    assert (reply["data"], response.headers["x-tabstop-truncated"]) == (reply["results"], "true")
    objects = [{"text": each} for each in documents]
    best = client.ok("/v1/rerank", query="area", documents=objects, top_n=2, return_documents=True)["results"]
    assert [each["document"] for each in best] == [objects[each["corpus_id"]] for each in expected[:2]]
    assert client.ok("/v1/rerank", query="area", documents=[])["results"] == []


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"model": "qwen2", "input": "a"}, "qwen2 cannot make embeddings; use embedder."),
        ("/api/embed", {"model": "reranker", "input": "a"}, "reranker cannot make embeddings; use embedder."),
        ("/v1/rerank", {"model": "embedder", "query": "", "documents": []}, "cannot rerank documents; use reranker."),
        ("/v1/completions", {"model": "embedder", "prompt": "a"}, "embedder cannot write text; use qwen2."),
        ("/v1/chat/completions", {"model": "reranker", "messages": HELLO}, "cannot write text; use qwen2."),
        ("/infill", {"model": "embedder", "input_prefix": "a", "input_suffix": ""}, "cannot write text; use qwen2."),
        ("/v1/embeddings", {"input": ["a", LONG]}, "is 90 tokens, and input[1] has more"),
        ("/v1/embeddings", {"input": []}, "input may not be an empty list"),
        ("/v1/embeddings", {"input": [[5, 9999]]}, "Each token id in input must be"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048 texts"),
        ("/v1/embeddings", {"input": ["some words"] * 200}, "at most 1000 tokens together"),
        ("/v1/embeddings", {"input": "a", "dimensions": 33}, "dimensions must be from 1 to 32"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format must be"),
        ("/v1/rerank", {"query": "a", "documents": [LONG], "truncate": False}, "documents[0] have more"),
    ],
)
def test_a_refusal_names_its_cause(client, caplog, monkeypatch, path, body, message):
    monkeypatch.setattr(embeddings, "MAX_TOKENS", 1000)
    with caplog.at_level(logging.INFO, "tabstop"):
        response = client.post(path, json=body)
    assert (response.status_code, message in response.text, "private" in caplog.text) == (400, True, False)


def test_a_request_without_a_name_gets_the_first_model_that_can_answer(client):
    before = metric(client, "model_tokens_total", model="embedder", kind="prompt")
    reply = client.ok("/v1/embeddings", input="a")
    assert (reply["model"], client.ok("/v1/completions", prompt="a", max_tokens=1)["model"]) == ("embedder", "qwen2")
    assert metric(client, "model_tokens_total", model="embedder", kind="prompt") == before + 3
    listed = [(each["id"], each["purpose"], each["max_model_len"]) for each in client.get("/v1/models").json()["data"]]
    assert listed[1:] == [("embedder", "embed", 90), ("reranker", "rerank", 96)]
    assert "  rerank   reranker, loaded on first use" in welcome(client.host.catalogue)
    # Vectors of another model would spoil a client's index.
    client.refused("/v1/embeddings", 404, model="text-embedding-3-small", input="a")


def test_an_encoder_takes_its_turn_under_the_memory_budget(embedder, reranker):
    with serving_all(embedder, reranker, memory_mb=200) as client:
        client.ok("/v1/rerank", query="a", documents=["b"])
        assert loaded(client) == {"reranker"}
        client.ok("/api/embed", input="a", keep_alive=0)
        wait_until(lambda: not loaded(client))


def test_settings_for_the_code_model_leave_an_encoder_beside_it_alone(embedder, tiny):
    with serving_all(tiny("qwen2"), embedder, precision="int8", draft_model=str(tiny("qwen2"))) as client:
        assert_close(client.ok("/api/embeddings", prompt="a")["embedding"], oracle(embedder).encode("a"))
        assert [each["draft_model"] for each in client.get("/v1/models").json()["data"]] == ["qwen2", None]


def test_a_decoders_embeddings_reuse_only_their_own_clients_cache(tmp_path):
    body = json.dumps({"input": TEXTS[-1]})
    with serving_all(build_qwen_embedder(tmp_path / "qwen")) as client:
        replies, cached = [], []
        for address in ("127.0.0.1", "127.0.0.2", "127.0.0.1"):
            replies.append(client.post("/v1/embeddings", content=body, headers={"x-forwarded-for": address}).json())
            cached.append(metric(client, "tokens_total", kind="cached"))
    assert cached == [0, 0, replies[0]["usage"]["prompt_tokens"] - 1]
    assert replies[0] == replies[1] == replies[2]
