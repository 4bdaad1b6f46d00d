"""Faults that users of other servers have met. Cancellation and the cache have theirs in the engine's tests too."""

import concurrent.futures

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llms import LLM
from tests.conftest import GPT2
from tests.support import traffic
from tests.support import vocabularies as v
from tests.support.engines import Driver, reciting, scripted
from tests.support.http import force, serving

PATH = "/v1/completions"
CAT, END = 3797, 50256


@pytest.mark.parametrize(
    ("body", "text", "reason"),
    [
        pytest.param({**force(CAT), "max_tokens": 5, "stop": "at cat c"}, " c", "stop", id="a stop spans tokens"),
        pytest.param({**force(1776), "prompt": "f(x", "stop": ")"}, "", "stop", id="a stop starts a token"),
        pytest.param({**force(1776), "prompt": "f(x", "stop": ";"}, ")", "stop", id="a stop is inside a token"),
        pytest.param({**force(CAT), "max_tokens": 1, "stop": "cat!"}, " cat", "length", id="held text is flushed"),
        pytest.param(
            {"logit_bias": {CAT: 100, END: 90}, "no_repeat_ngram_size": 1, "stop": "cat!"},
            " cat",
            "stop",
            id="at an end token too",
        ),
        pytest.param({**force(END), "max_tokens": 5, "stop": "zzz"}, "", "stop", id="stops add to the end token"),
        pytest.param(
            {**force(47249, 222), "prompt": "😀😀😀", "max_tokens": 4}, "😀😀", "length", id="a split character"
        ),
        pytest.param({**force(CAT), "max_tokens": 1}, " cat", "length", id="the first space"),
        pytest.param(
            {**force(14512), "prompt": "if x", "max_tokens": 1, "echo": True}, "if x !=", "length", id="spaces in code"
        ),
        pytest.param(
            {"prompt": "s = \ud83d", "max_tokens": 0, "echo": True}, "s = \ufffd", "length", id="half an emoji"
        ),
        pytest.param(
            {**force(CAT), "max_tokens": 2, "temperature": 1e-4}, " cat cat", "length", id="a tiny temperature"
        ),
        pytest.param({**force(CAT), "max_tokens": 2, "temperature": 1e-40}, " cat cat", "length", id="a tinier one"),
    ],
)
def test_text_and_finish_reason(api, body, text, reason):
    choice = api.complete(**body)
    assert (choice["text"], choice["finish_reason"]) == (text, reason)


def test_a_stop_inside_a_token_ends_after_that_token(api):
    assert api.ok(PATH, prompt="f(x", stop=";", **force(1776))["usage"]["completion_tokens"] == 1


def test_the_first_space_survives_sentencepiece(tiny):
    with LLM.from_pretrained(tiny("llama")) as llm, serving(llm) as client:
        assert client.complete(max_tokens=1, logit_bias={"def": 100})["text"] == " def"
        echoed = client.complete(prompt="def a", max_tokens=0, echo=True, logprobs=0)
    assert (echoed["text"], echoed["logprobs"]["text_offset"][:2]) == ("def a", [0, 3])


def test_echoed_tokens_and_offsets_match_the_text(api):
    found = api.complete(prompt="A cat sat", echo=True, logprobs=1, max_tokens=0)["logprobs"]
    assert (found["tokens"], found["text_offset"], found["top_logprobs"][0]) == (["A", " cat", " sat"], [0, 1, 5], None)
    assert found["token_logprobs"] == [None, pytest.approx(-9.79, abs=0.02), pytest.approx(-7.04, abs=0.02)]


def test_logprobs_stay_finite_under_narrow_sampling(api):
    found = api.complete(temperature=0.02, top_p=0.1, logprobs=5, seed=0)["logprobs"]
    assert all(len(top) == 5 and min(top.values()) > -100 for top in found["top_logprobs"])


def test_part_of_a_character_reports_its_own_bytes(api):
    reply = api.ok(
        "/v1/chat/completions", messages=[{"role": "user", "content": "A"}], max_tokens=1, logprobs=True, **force(47249)
    )
    assert reply["choices"][0]["logprobs"]["content"][0]["bytes"] == [240, 159, 152]


@pytest.mark.parametrize("token", [50257, -1])
@pytest.mark.parametrize("name", ["logit_bias", "prompt", "stop_token_ids", "suppress_tokens"])
def test_an_id_outside_the_vocabulary_is_refused_and_the_engine_goes_on(api, name, token):
    assert api.refused(PATH, **force(token) if name == "logit_bias" else {name: [token]})["param"] == name
    assert api.refused(PATH, prompt=[token, 1, 2, 3], truncation_length=2, token_healing=True)["param"] == "prompt"
    assert api.complete(max_tokens=1)["text"]


@pytest.mark.parametrize(
    ("own", "neighbour"),
    [({"seed": 5, "temperature": 1}, {"temperature": 1}), ({}, {"prompt": " cat" * 200, "frequency_penalty": 2})],
    ids=["a seed", "a penalty"],
)
def test_neighbours_change_nothing(api, own, neighbour):
    bodies = [
        {"prompt": "A", "temperature": 0, "max_tokens": 20} | each for each in (neighbour, own, neighbour, neighbour)
    ]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda body: api.ok(PATH, **body)["choices"], bodies))
    assert together[1] == api.ok(PATH, **bodies[1])["choices"]


def test_both_ends_of_top_p(api):
    assert api.complete(temperature=1, top_p=0)["text"] == api.complete()["text"]
    assert api.complete(temperature=1, top_p=1, seed=0)["text"] != api.complete()["text"]


@pytest.mark.parametrize("prompt", [["A", "One two"], [[32], [3198, 734]]])
def test_choices_are_listed_by_prompt_and_all_are_counted(api, prompt):
    reply = api.ok(PATH, prompt=prompt, n=2, max_tokens=3, echo=True, **force(CAT))
    texts = [start + " cat" * 3 for start in ("A", "A", "One two", "One two")]
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(texts))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 12)


@pytest.mark.parametrize("prompt", ["", None, ["A", ""], [[32], []]])
def test_an_empty_prompt_starts_a_document(api, prompt):
    assert api.ok(PATH, prompt=prompt, max_tokens=1, return_token_ids=True)["choices"][-1]["prompt_token_ids"] == [END]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_small_limits_are_exact(api, count):
    choice = api.complete(max_tokens=count, **force(CAT))
    assert (choice["text"], choice["finish_reason"]) == (" cat" * count, "length")
    assert api.ok(PATH, prompt="A", max_tokens=count, **force(CAT))["usage"]["completion_tokens"] == count


def test_a_prompt_past_the_context_is_refused_with_both_sizes(api):
    error = api.refused(PATH, prompt=" cat" * 1100)
    assert error["message"] == "This model's maximum context length is 1024 tokens; the request needs 1100."
    assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded")


def test_prompt_logprobs_do_not_depend_on_the_cache(api):
    body = {"prompt": " cat" * 100, "max_tokens": 0, "echo": True, "logprobs": 1}
    cold = api.complete(**body, cache_salt="cold")["logprobs"]
    api.complete(prompt=" cat" * 100, max_tokens=1)
    assert len(cold["token_logprobs"]) == 100
    assert api.complete(**body)["logprobs"] == api.complete(**body)["logprobs"] == cold


@pytest.mark.full
def test_a_small_cache_under_load_restores_no_other_requests_state():
    options = {"max_tokens": 6, "temperature": 0, "logprobs": 0}
    shared = list(range(1000, 1200))
    visits = [
        {
            "ids": shared + [2000 + index % 8] * 40,
            "options": options,
            "arrives": 0,
            "cancels": 4 + index if index % 5 == 2 else None,
        }
        for index in range(16)
    ]
    with LLM.from_pretrained(GPT2, precision="int8", cache_mb=14) as llm:
        driver = Driver(llm.backend, llm.tokenizer)
        assert llm.backend.context_length < 200 + 8 * 40
        results, expected = (
            traffic.play(driver, visits),
            [traffic.alone(driver, visit, str(n)) for n, visit in enumerate(visits[:8])],
        )
        driver.engine.close()
    assert all(found is None or found[0].tokens == expected[index % 8][0].tokens for index, found in enumerate(results))


@pytest.mark.full
def test_the_cache_keeps_to_its_budget():
    with scripted(pages=10) as driver:
        for number in range(2000):
            driver.run([1 + number % 50, 1 + number // 50], max_tokens=1, cache_salt=str(number % 700))
        cache = driver.engine.scheduler.cache
        traffic.assert_nothing_is_held(driver.engine.scheduler)
    assert max(page for page, _ in driver.backend.slots) < 10
    assert len(cache._children) <= 10
    assert not driver.engine._jobs


@given(
    st.lists(st.integers(1, v.plain().size - 1), max_size=20),
    st.lists(st.text("ein s", min_size=1, max_size=2), max_size=2),
    st.integers(1, 4),
)
def test_for_any_tokens_the_events_join_to_the_text_and_offsets_index_it(ids, stops, interval):
    tokenizer = v.plain()
    with scripted(reciting(ids)) as driver:
        events = list(driver.stream([5], temperature=0, stop=stops, stream_interval=interval))
        (whole,) = driver.run([5], temperature=0, stop=stops)
    tokens, text = [token for event in events for token in event.tokens], tokenizer.decode([5]) + whole.text
    assert ("".join(event.text for event in events), tuple(tokens)) == (whole.text, whole.tokens)
    assert tokenizer.decode(ids).startswith(whole.text)
    assert [token.offset for token in tokens] == sorted(min(token.offset, len(text)) for token in tokens)
    for token in tokens:
        if token.bytes.isascii() and token.id:
            # A byte before it that never became a character shows up only now.
            assert token.text.startswith(text[token.offset :].lstrip("\ufffd")[: len(token.text)])


@pytest.mark.parametrize("options", [{}, {"best_of": 3}, {"n": 2, "best_of": 3}, {"n": 2, "num_beams": 2}])
@pytest.mark.parametrize("limit", [{"max_tokens": 0}, {"max_time": 0}])
def test_with_nothing_to_write_each_choice_is_empty(api, caplog, options, limit):
    choices = api.ok("/v1/completions", prompt=["a", "b"], **options, **limit)["choices"]
    assert [choice["text"] for choice in choices] == [""] * 2 * options.get("n", 1)
    assert "failed" not in caplog.text


def test_a_time_limit_never_passes_off_part_of_a_prompts_scores_as_all(api):
    body = {"prompt": "a b c", "max_time": 0, "echo": True}
    assert api.refused("/v1/completions", **body, logprobs=0)["param"] == "max_time"
    assert api.ok("/v1/completions", **body)["choices"][0]["text"] == "a b c"


def test_one_seed_repeats_a_list_of_prompts_and_equal_prompts_still_differ(api):
    body = {"prompt": ["A", "A", "B"], "max_tokens": 8, "ignore_eos": True}
    first = api.ok("/v1/completions", **body)
    assert api.ok("/v1/completions", **body, seed=first["seed"])["choices"] == first["choices"]
    assert first["choices"][0]["text"] != first["choices"][1]["text"]
