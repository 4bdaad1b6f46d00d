import asyncio
import subprocess
import sys
import threading

import pytest
import torch

from configs.errors import ContextLengthError, InvalidValueError, ModelError
from llms import GPT2, LLM
from tests.conftest import GPT2 as GPT2_ID
from tests.support import checkpoints
from tests.support.http import force, serving
from tests.support.subclasses import Hooked


def test_constructing_loads_nothing_and_closing_stops_every_thread(tiny):
    GPT2("acme/never-fetched")
    folder = tiny("gpt2")  # building it may start the thread of transformers' progress bars
    before = set(threading.enumerate())
    llm = GPT2(folder, threads=3)
    assert set(threading.enumerate()) <= before
    with llm:
        assert len(set(threading.enumerate()) - before) == 3
    assert set(threading.enumerate()) <= before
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


def test_a_hook_can_use_the_tokenizer_while_the_model_loads_but_not_the_model(tiny):
    class Early(GPT2):
        def create_backend(self, checkpoint):
            self.ids = self.tokenizer.encode("def")
            return super().create_backend(checkpoint)

    class TooEarly(GPT2):
        def create_layout(self, checkpoint, tokenizer):
            self.generate("a")

    with Early(tiny("gpt2")) as llm:
        assert llm.ids == llm.tokenizer.encode("def")
    with pytest.raises(ModelError, match="while it was loading"):
        TooEarly(tiny("gpt2")).load()


@pytest.mark.parametrize("name", ["configs.py", "configs/__init__.py"])
def test_a_users_own_configs_module_is_named_as_the_clash(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("LEARNING_RATE = 1")
    (tmp_path / "script.py").write_text("from llms import LLM")
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert f"ImportError: {tmp_path / name} hides tabstop's package `configs`. Rename it" in result.stderr
    subprocess.run([sys.executable, "-P", tmp_path / "script.py"], check=True)
