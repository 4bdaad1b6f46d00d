import asyncio
import threading

import pytest
import torch

from configs.errors import ContextLengthError, InvalidValueError
from llms import GPT2, LLM
from tests.conftest import GPT2 as GPT2_ID
from tests.support import checkpoints
from tests.support.http import force, serving
from tests.support.subclasses import Hooked, OwnGenerate


def test_constructing_loads_nothing_and_closing_stops_every_thread(tiny):
    GPT2("acme/never-fetched")
    before = threading.active_count()
    llm = GPT2(tiny("gpt2"), threads=3)
    with llm:
        assert threading.active_count() == before + 3
    assert threading.active_count() == before
    assert len(llm.generate("a", n=2, max_tokens=1)) == 2
    llm.close()


def test_generate_and_generate_one(gpt2):
    assert gpt2.generate("A", n=2, max_new_tokens=2, **force(3797)) == [" cat cat"] * 2
    assert gpt2.generate_one("A", ["t c"], **force(3797)) == [{"generated_text": " ca"}]
    assert gpt2.generate_one("A", [], **force(3797)) == [{"generated_text": " cat" * 200}]


def test_stream_gives_the_same_events_to_both_kinds_of_loop(gpt2):
    async def collect():
        return [event async for event in gpt2.stream("def f(", seed=3, max_tokens=6, logprobs=1)]

    events = list(gpt2.stream("def f(", seed=3, max_tokens=6, logprobs=1))
    assert [event.tokens for event in asyncio.run(collect())] == [event.tokens for event in events]
    usage = events[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.seed) == (3, 6, 3)
    assert [event.finish_reason for event in events] == [None] * 5 + ["length"]


def test_score_matches_transformers_with_a_warm_cache_too(gpt2):
    logits = checkpoints.reference(GPT2_ID)(torch.tensor([[32, 3797, 3332, 319]])).logits[0].log_softmax(-1)
    for _ in range(2):
        assert gpt2.score("A cat", " sat on") == pytest.approx(
            [float(logits[1, 3332]), float(logits[2, 319])], abs=0.02
        )
    assert gpt2.score("A", "") == []
    assert len(gpt2.score("", "A cat")) == 2


def test_mistakes_raise_at_the_call(gpt2):
    with pytest.raises(InvalidValueError, match="max_token"):
        gpt2.stream("A", max_token=3)
    with pytest.raises(InvalidValueError, match="prompt must be"):
        gpt2.stream(["A", "B"])
    with pytest.raises(ContextLengthError):
        gpt2.stream(" cat" * 1025)
    with pytest.raises(InvalidValueError, match="precison"):
        LLM(precison="int8")


def test_the_max_time_setting_caps_a_requests_own(tiny):
    with LLM.from_pretrained(tiny("gpt2"), max_time=0) as llm:
        assert llm.generate("a", max_time=100) == [""]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/engines/x/completions"])
def test_every_hook_and_import_model_are_seen_over_http(tiny, path):
    with Hooked.from_pretrained(tiny("qwen2")) as llm, serving(llm) as client:
        choice = client.complete(path, prompt="a ", max_tokens=3, token_healing=False, return_token_ids=True)
        assert llm.tokenizer.decode(choice["prompt_token_ids"]) == "# hooked\na "
        assert choice["text"] == "ZZZ"
        assert client.get("/v1/models").json()["data"][0]["id"] == "hooked-model"


def test_an_override_of_generate_is_obeyed_over_http(tiny):
    with LLM.from_pretrained(tiny("gpt2")) as plain, serving(plain) as client:
        expected = client.complete(seed=1, temperature=None)["text"]
    with OwnGenerate.from_pretrained(tiny("gpt2")) as llm, serving(llm) as client:
        assert client.complete(seed=1, temperature=None)["text"] == f"<{expected}>"
        assert [choice["index"] for choice in client.ok("/v1/completions", prompt=["a", "b"], n=2)["choices"]] == [
            0,
            1,
            2,
            3,
        ]
        assert client.refused("/v1/completions", logprobs=0)["param"] == "logprobs"
        assert llm.generate_one("A", [], max_tokens=0) == [{"generated_text": "<>"}]
