"""`inputs_embeds`, against the same prompt in tokens and against transformers."""

import queue

import numpy as np
import pytest
import torch

from configs.errors import ContextLengthError, InvalidValueError
from llms import LLM
from llms.engine.task import join_events
from llms.prompts.layout import Layout
from llms.qwen2 import Qwen2
from tests.support import checkpoints
from tests.support.checkpoints import IDS
from tests.support.engines import ids_of
from tests.support.http import serving
from tests.test_codet5p import LARGE

GREEDY = {"max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True, "raw": True}
WIDTH = checkpoints.LLAMA["hidden_size"]
# Learned positions, scaled embeddings, paged torch, a model's own cache, a recurrent model and an encoder.
MODELS = [
    *((name, "native") for name in ("qwen2", "gpt2", "gemma")),
    *((name, "torch") for name in ("qwen2", "gpt2", "gemma", "bloom", "mamba", "t5")),
]


def reply(llm, prompt=None, **options):
    return join_events(list(llm.stream(prompt, **GREEDY | options)))[0]


def logprobs(choice):
    return [token.logprob for token in choice.tokens]


def random_embeddings(tokens, width=WIDTH, seed=0):
    return torch.randn(tokens, width, generator=torch.Generator().manual_seed(seed)) * 0.3


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM.from_pretrained(tiny("qwen2"), precision="float32") as loaded:
        yield loaded


@pytest.mark.parametrize(("name", "backend"), MODELS)
def test_a_prompts_own_embeddings_give_its_logprobs_and_random_ones_give_transformers(tiny, name, backend):
    reference = checkpoints.reference(tiny(name))
    own = reference.get_input_embeddings()(torch.tensor(IDS[:40]))
    soft = random_embeddings(*own.shape)
    with LLM.from_pretrained(tiny(name), backend=backend, precision="float32", cache_mb=16) as llm:
        llm.backend.step_tokens = 17  # so that the embeddings come in several steps
        expected, found, random = reply(llm, IDS[:40]), reply(llm, inputs_embeds=own), reply(llm, inputs_embeds=soft)
    assert ids_of(found) == ids_of(expected)
    assert logprobs(found) == pytest.approx(logprobs(expected), abs=1e-5)
    assert found.usage.prompt_tokens == 40

    written = torch.tensor(ids_of(random))
    if name == "t5":
        started = torch.tensor([[0, *written[:-1]]])
        logits = reference(inputs_embeds=soft[None], decoder_input_ids=started).logits[0]
    else:
        whole = torch.cat([soft, reference.get_input_embeddings()(written[:-1])])
        logits = reference(inputs_embeds=whole[None]).logits[0, -len(written) :]
    theirs = logits[:, :-3].log_softmax(1)  # without the spare rows
    assert ids_of(random) == theirs.argmax(1).tolist()
    assert logprobs(random) == pytest.approx(theirs.amax(1).tolist(), abs=1e-4)


def test_only_the_same_embeddings_share_cached_pages(llm):
    first, other = random_embeddings(70, seed=1), random_embeddings(70, seed=1)
    other[3, 0] += 1
    prompts = [{"prompt": [0] * 70}, {"inputs_embeds": first}, {"inputs_embeds": other}]
    replies = [reply(llm, **each) for each in prompts]
    assert [each.usage.cached_tokens for each in replies[1:]] == [0, 0]
    again = reply(llm, inputs_embeds=first.numpy()[None])
    assert (again.usage.cached_tokens, again.tokens) == (69, replies[1].tokens)
    assert reply(llm, inputs_embeds=first, cache_salt="other").usage.cached_tokens == 0


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_embeddings_and_tokens_in_one_step_keep_to_their_rows(tiny, backend):
    prompts = [{"prompt": IDS[:9]}, {"inputs_embeds": random_embeddings(5)}, {"inputs_embeds": random_embeddings(30)}]
    with LLM.from_pretrained(tiny("qwen2"), backend=backend, precision="float32", cache_mb=16) as llm:
        expected = [reply(llm, **each, cache_salt="alone") for each in prompts]
        streams, inboxes = [llm.stream(**each, **GREEDY) for each in prompts], [queue.Queue() for _ in prompts]
        with llm._loaded.engine._changed:  # so that they arrive together
            for stream, inbox in zip(streams, inboxes, strict=True):
                stream.start(inbox.put)
        for inbox, alone in zip(inboxes, expected, strict=True):
            events = [inbox.get()]
            while not events[-1].usage:
                events.append(inbox.get())
            assert logprobs(join_events(events)[0]) == pytest.approx(logprobs(alone), abs=1e-4)


def test_penalties_and_hooks_see_only_the_reply_as_in_transformers(llm, tiny):
    soft, seen = random_embeddings(12), []
    options = {"repetition_penalty": 1.8, "no_repeat_ngram_size": 2, "suppress_tokens": [1]}

    def favour_the_placeholder(ids, scores):
        seen.append(ids.tolist())
        return scores.index_add(1, torch.tensor([0]), torch.tensor([[0.5]]))

    found = ids_of(reply(llm, inputs_embeds=soft, logits_processor=[favour_the_placeholder], **options))
    assert seen == [[found[:count]] for count in range(6)]
    expected = checkpoints.reference(tiny("qwen2")).generate(
        inputs_embeds=soft[None],
        max_new_tokens=6,
        eos_token_id=None,
        logits_processor=[favour_the_placeholder],
        **options,
    )
    assert found == expected[0].tolist()
    forced = {"logit_bias": {0: 100}, "no_repeat_ngram_size": 1}
    assert ids_of(reply(llm, inputs_embeds=soft, **forced)).count(0) == 1


def test_truncation_keeps_the_last_embeddings(llm):
    soft = random_embeddings(200)
    assert reply(llm, inputs_embeds=soft, truncation_length=26).tokens == reply(llm, inputs_embeds=soft[-20:]).tokens
    with pytest.raises(ContextLengthError):
        llm.generate(inputs_embeds=soft)


def test_a_subclass_with_its_own_encoder_answers_a_route(tiny, llm):
    class Encoding(Qwen2):
        def generate(self, prompt=None, **options):
            return super().generate(inputs_embeds=random_embeddings(len(prompt)), **options)

    with Encoding(tiny("qwen2"), precision="float32") as own, serving(own) as client:
        choice = client.ok("/v1/completions", prompt="def area", max_tokens=6, temperature=0)["choices"][0]
    assert [choice["text"]] == llm.generate(inputs_embeds=random_embeddings(8), max_tokens=6, temperature=0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"inputs_embeds": torch.zeros(3, WIDTH + 1)}, rf"shape \[tokens, {WIDTH}\], not \[3, {WIDTH + 1}\]"),
        ({"inputs_embeds": torch.zeros(0, WIDTH)}, "shape"),
        ({"inputs_embeds": torch.zeros(2, 3, WIDTH)}, "shape"),
        ({"inputs_embeds": torch.zeros(3, WIDTH, dtype=torch.long)}, "of floats"),
        ({"inputs_embeds": "text"}, "of floats"),
        ({"inputs_embeds": np.full((3, WIDTH), np.nan)}, "NaN"),
        ({"prompt": "def"}, "combined with prompt"),
        ({"suffix": ")"}, "combined with suffix"),
        ({"echo": True}, "combined with echo"),
        ({"token_healing": True}, "combined with token_healing"),
        ({"inputs_embeds": None}, "prompt"),
    ],
)
def test_bad_embeddings_are_refused(llm, given, message):
    with pytest.raises(InvalidValueError, match=message):
        llm.generate(**{"inputs_embeds": torch.zeros(3, WIDTH, dtype=torch.bfloat16)} | given)


def test_a_layout_that_would_shift_the_embeddings_is_refused(llm, monkeypatch):
    monkeypatch.setattr(Layout, "body", lambda _, request: [7, *request.prompt])
    with pytest.raises(InvalidValueError, match="layout adds tokens"):
        llm.generate(inputs_embeds=random_embeddings(3))


def test_a_backend_that_takes_no_embeddings_says_so():
    with LLM.from_pretrained(LARGE, cache_mb=16) as llm, pytest.raises(InvalidValueError, match="does not take"):
        llm.generate(inputs_embeds=torch.zeros(3, WIDTH))
