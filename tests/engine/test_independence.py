"""A reply depends on its request alone, whatever else the engine is doing."""

import collections
import itertools

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llms import LLM
from tests.support import checkpoints, quantised, traffic
from tests.support.engines import Costs, Driver, ScriptedBackend, ids_of, mostly, random_logits, scripted
from tests.support.gpu import DEVICES

SALTS = map(str, itertools.count())


def outcome(choices):
    return [(choice.text, choice.tokens, choice.finish_reason) for choice in choices]


def once_for_each_request(run):
    """Hypothesis varies one part of an example at a time, so many visits come again."""
    known = {}

    def expected(visit):
        if (request := repr((visit["ids"], traffic.unaided(visit)))) not in known:
            known[request] = outcome(run(visit))
        return known[request]

    return expected


@once_for_each_request
def scripted_alone(visit):
    with scripted(pages=0) as quiet:
        return quiet.run(visit["ids"], **traffic.unaided(visit))


def assert_each_reply_is_as_if_alone(crowded, visits):
    results = traffic.play(crowded, visits)
    traffic.assert_nothing_is_held(crowded.engine.scheduler)
    for visit, choices in zip(visits, results, strict=True):
        assert choices is None or outcome(choices) == scripted_alone(visit)


@pytest.mark.parametrize(
    ("pages", "is_asynchronous"),
    [
        (0, False),
        (27, False),
        (27, True),
        pytest.param(200, False, marks=pytest.mark.full),
        pytest.param(200, True, marks=pytest.mark.full),
    ],
    ids=["not paged", "small pool", "small pool, scheduled ahead", "large pool", "large pool, scheduled ahead"],
)
@settings(max_examples=30)
@given(visits=st.lists(traffic.visits(), min_size=2, max_size=7), step_tokens=st.sampled_from([2, 7, 32]))
def test_on_a_scripted_backend(pages, is_asynchronous, visits, step_tokens):
    with scripted(pages=pages, step_tokens=step_tokens, is_asynchronous=is_asynchronous) as crowded:
        assert_each_reply_is_as_if_alone(crowded, visits)
        assert not crowded.backend.states


@pytest.mark.parametrize(("pages", "states"), [(27, 2), (27, 7), (200, 24)])
@settings(max_examples=30)
@given(
    visits=st.lists(traffic.visits(), min_size=2, max_size=7),
    step_tokens=st.sampled_from([2, 7, 32]),
    ahead=st.booleans(),
)
def test_on_a_scripted_hybrid(pages, states, visits, step_tokens, ahead):
    with scripted(pages=pages, states=states, step_tokens=step_tokens, is_asynchronous=ahead) as crowded:
        assert_each_reply_is_as_if_alone(crowded, visits)
        assert not crowded.engine._suspects


@pytest.mark.parametrize(
    ("pages", "spare"), [(200, 5), *(pytest.param(*each, marks=pytest.mark.full) for each in ((27, 0), (200, 40)))]
)
@settings(max_examples=30)
@given(
    visits=st.lists(traffic.visits(), min_size=2, max_size=7),
    step_tokens=st.sampled_from([2, 7, 32]),
    window=st.sampled_from([1, 6, 21]),
    ahead=st.booleans(),
)
def test_with_scripted_sliding_layers(pages, spare, visits, step_tokens, window, ahead):
    sizes = {"pages": pages, "window": window, "spare_window_pages": spare, "step_tokens": step_tokens}
    with scripted(**sizes, is_asynchronous=ahead) as crowded:
        assert_each_reply_is_as_if_alone(crowded, visits)


_LAYOUTS = st.sampled_from([{}, {"states": 2}, {"states": 7}, {"window": 6}])


@settings(max_examples=25)
@given(
    visits=st.lists(traffic.visits(), min_size=2, max_size=7),
    layouts=st.tuples(_LAYOUTS, _LAYOUTS),
    draft_sizes=st.sampled_from([(8, 4, 32), (20, 5, 7), (200, 4, 32)]),
    ahead=st.booleans(),
)
def test_with_a_scripted_draft_model(visits, layouts, draft_sizes, ahead):
    draft = ScriptedBackend(mostly(random_logits, 0.8), *draft_sizes, **layouts[1])
    with scripted(pages=27, step_tokens=32, is_asynchronous=ahead, draft=draft, **layouts[0]) as crowded:
        Costs(crowded.engine)
        assert_each_reply_is_as_if_alone(crowded, visits)
        assert not crowded.engine.draft_model._has_failed
        traffic.assert_nothing_is_held(crowded.engine.draft_model.scheduler)


_LONG_VISIT = {
    "ids": [3, 4],
    "options": {"max_tokens": 60, "seed": 1, "top_k": 3, "logprobs": 2, "ignore_eos": True},
    "arrives": 0,
    "cancels": None,
}


@pytest.mark.parametrize(("name", "draft"), [("qwen2", "qwen2"), ("qwen3.5", "qwen3.5"), ("qwen3.5", "qwen2")])
def test_bit_for_bit_with_a_draft_model(tiny, name, draft):
    """A model's own weights at `int8` are nearly always right, and another's nearly never."""
    sizes = {"threads": 1, "cache_mb": 4}
    with (
        LLM.from_pretrained(tiny(name), draft_model=str(tiny(draft)), **sizes) as crowded,
        LLM.from_pretrained(tiny(name), **sizes) as quiet,
    ):
        engine, counts = crowded._loaded.engine, collections.Counter()
        crowded.backend.page_count = 128 // crowded.backend.page_size
        drivers = (
            Driver(crowded.backend, crowded.tokenizer, engine.draft_model.backend),
            Driver(quiet.backend, quiet.tokenizer),
        )
        Costs(drivers[0].engine)

        @settings(max_examples=8)
        @given(visits=st.lists(traffic.visits(), min_size=2, max_size=5))
        @example(visits=[_LONG_VISIT, _LONG_VISIT | {"ids": [5, 6], "arrives": 3}])
        def check(visits):
            for visit, choices in zip(visits, traffic.play(drivers[0], visits), strict=True):
                assert choices is None or outcome(choices) == outcome(traffic.alone(drivers[1], visit, next(SALTS)))
                for usage in filter(None, (each.usage for each in choices or ())):
                    counts.update(usage.draft_tokens)

        try:
            check()
        finally:
            for driver in drivers:
                driver.engine.close()
        assert not drivers[0].engine.draft_model._has_failed
        accepted, rejected = counts["model", "accepted"], counts["model", "rejected"]
        # Rows cost nothing here, so drafts are long, and one wrong token has many more rejected.
        assert (accepted / (accepted + rejected) > 0.25) == (name == draft), counts


@pytest.fixture(
    scope="module",
    params=[
        ("gemma4-small", "float16"),
        pytest.param(("gemma4-moe", "int8"), marks=pytest.mark.full),
        pytest.param(("gpt-oss", "int8"), marks=pytest.mark.full),
        ("qwen3.5", "float16"),
        pytest.param(("qwen3.5-moe", "int8"), marks=pytest.mark.full),
        ("qwen2", "float16"),
        ("starcoder", "int8"),
        pytest.param(("gptj", "float32"), marks=pytest.mark.full),
        pytest.param(("qwen3-many-experts", "int8"), marks=pytest.mark.full),
        ("qwen3-moe", "every GGUF type"),
        pytest.param(("qwen3-moe", "GPTQ"), marks=pytest.mark.full),
        pytest.param(("qwen2", "int4"), marks=pytest.mark.full),
    ],
    ids=str,
)
def native_pair(request, tiny, tmp_path_factory):
    (name, weights), folder = request.param, tmp_path_factory.mktemp("quantised")
    if weights == "every GGUF type":
        file, plain = quantised.write_mixed_gguf(name, folder)
        settings = {"model": file, "tokenizer": str(plain)}
    elif weights == "GPTQ":
        source = checkpoints.build(name, folder / "source", **quantised.GPTQ_SIZES)
        settings = {"model": quantised.write_gptq(source, folder, desc_act=True)[0]}
    else:
        settings = {"model": tiny(name), "precision": weights}
    with LLM.from_pretrained(threads=3, **settings) as crowded, LLM.from_pretrained(threads=1, **settings) as quiet:
        crowded.backend.page_count = 128 // crowded.backend.page_size  # barely more than the longest request needs
        if crowded.backend.state_count:
            crowded.backend.state_count, crowded.backend.max_sequences = 8, 4
        if crowded.backend.window_page_count:
            crowded.backend.page_count, crowded.backend.window_page_count = 40, crowded.backend.window_pages_in_step
        drivers = Driver(crowded.backend, crowded.tokenizer), Driver(quiet.backend, quiet.tokenizer)
        drivers[1].alone = once_for_each_request(lambda visit: traffic.alone(drivers[1], visit, next(SALTS)))
        yield drivers
        for driver in drivers:
            driver.engine.close()


@settings(max_examples=40)
@given(
    visits=st.lists(traffic.visits(), min_size=2, max_size=7),
    step_tokens=st.sampled_from([5, 33, 96]),
    ahead=st.booleans(),
)
def test_bit_for_bit_on_the_native_backend(native_pair, visits, step_tokens, ahead):
    crowded, quiet = native_pair
    backend, cache = crowded.backend, crowded.engine.scheduler.cache
    backend.step_tokens, backend.is_asynchronous, take = step_tokens, ahead, type(cache)._take

    def take_a_page_of_nans():
        page = take(cache)
        for part in backend.parts_of_page(page.number):
            part[:] = np.nan
        return page

    cache._take = take_a_page_of_nans
    results = traffic.play(crowded, visits)
    traffic.assert_nothing_is_held(crowded.engine.scheduler)
    assert not crowded.engine._suspects
    for visit, choices in zip(visits, results, strict=True):
        assert choices is None or outcome(choices) == quiet.alone(visit)


def test_bit_for_bit_with_a_prediction_that_is_nearly_right(native_pair):
    crowded, quiet = native_pair
    crowded.backend.step_tokens = 96
    options = {"max_tokens": 90, "seed": 1, "logprobs": 2, "ignore_eos": True}
    (expected,) = quiet.run([3, 4], **options, cache_salt=next(SALTS))
    prediction = ids_of(expected)
    prediction[40:43] = [9]
    assert outcome(crowded.run([3, 4], **options, prediction=prediction)) == outcome([expected])


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=["starcoder2", "mixtral", "mamba"])
def torch_driver(request, tiny, device):
    settings = {"backend": "torch", "device": device, "precision": "float32", "cache_mb": 16}
    with LLM.from_pretrained(tiny(request.param), **settings) as llm:
        llm.backend.page_count = min(8, llm.backend.page_count)
        driver = Driver(llm.backend, llm.tokenizer)
        yield driver
        driver.engine.close()


@pytest.mark.full
@settings(max_examples=8)
@given(visits=st.lists(traffic.visits(), min_size=2, max_size=5))
def test_within_rounding_on_the_torch_backend(torch_driver, visits):
    backend, cache = torch_driver.backend, torch_driver.engine.scheduler.cache
    backend.step_tokens = 33

    @torch.inference_mode()
    def take_a_page_of_nans():
        page = type(cache)._take(cache)
        for layer in backend.pages.layers:
            layer[:, page.number * cache.size : (page.number + 1) * cache.size] = np.nan
        return page

    if cache:
        cache._take = take_a_page_of_nans
    results = traffic.play(torch_driver, visits)
    traffic.assert_nothing_is_held(torch_driver.engine.scheduler)
    for visit, choices in zip(visits, results, strict=True):
        if choices is None:
            continue
        for found, expected in zip(choices, traffic.alone(torch_driver, visit, next(SALTS)), strict=True):
            assert ids_of(found) == ids_of(expected)
            assert [each.logprob for each in found.tokens] == pytest.approx(
                [each.logprob for each in expected.tokens], abs=1e-4
            )
