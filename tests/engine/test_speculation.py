import pytest
from hypothesis import given
from hypothesis import strategies as st

from llms import LLM
from llms.engine.drafting import Drafter
from llms.engine.task import join_events
from tests.support.engines import ids_of, reciting, scripted


@given(st.lists(st.sampled_from([1, 2, 256, 512, 65536]), min_size=1, max_size=40))
def test_a_draft_goes_on_from_an_earlier_place_with_the_same_last_tokens(tokens):
    drafter = Drafter(tokens[:-1], greedy=True)
    drafter.observe(tokens[-1])
    followers = {tokens[at] for at in range(2, len(tokens)) if tokens[at - 2 : at] == tokens[-2:]}
    assert set(drafter.draft()[:1]) <= followers
    assert bool(drafter.draft()) == bool(followers)


def test_copying_a_passage_takes_few_steps():
    passage = list(range(10, 90))
    with scripted(reciting(passage, after=80)) as driver:
        (choice,) = driver.run(passage, temperature=0, max_tokens=70)
    assert ids_of(choice) == passage[:70]
    assert len([step for step in driver.backend.steps if step[0].position >= 80]) <= 12


def test_drafts_dry_up_when_they_are_wrong():
    misleading = [token for n in range(10, 70) for token in (1, 2, n)]
    with scripted(reciting(misleading)) as driver:
        driver.run([5], temperature=0, max_tokens=180)
    assert sum(len(step[0].tokens) - 1 for step in driver.backend.steps) <= 6


def test_a_full_batch_gets_no_drafts():
    with scripted(reciting([7] * 30), pages=200) as driver:
        driver.run([7], temperature=0, max_tokens=20, n=9)
    assert {len(span.tokens) for step in driver.backend.steps for span in step} == {1}


@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_speculation_changes_no_reply(tiny, precision):
    replies, steps = [], []
    for speculation in (True, False):
        with LLM.from_pretrained(tiny("starcoder"), precision=precision, speculation=speculation) as llm:
            step, llm.backend.step = llm.backend.step, lambda spans: steps.append(speculation) or step(spans)  # noqa: B023
            options = {
                "logit_bias": {"a": 9, "b": 9},
                "logprobs": 2,
                "max_tokens": 60,
                "seed": 0,
                "token_healing": True,
                "ignore_eos": True,
            }
            streams = [
                llm.stream("ababab", temperature=heat, n=n, stop=stop, **options)
                for heat, n, stop in ((0, 1, []), (0.7, 2, ["bbbbbb"]))
            ]
            replies.append([(choice.text, choice.tokens) for stream in streams for choice in join_events(list(stream))])
    assert replies[0] == replies[1]
    assert steps.count(True) < steps.count(False)
