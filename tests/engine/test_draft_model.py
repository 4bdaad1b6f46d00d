"""When a draft model drafts, and how much. Each step has a given cost, and nothing is timed."""

import contextlib
import logging
import random

import pytest
import torch

from configs.request import Priority
from llms.engine.draft_control import StepCost
from tests.support import traffic, vocabularies
from tests.support.engines import Costs, ScriptedBackend, ids_of, scripted

# In milliseconds, about those of a 1.7B model and a 135M one on two cores.
TARGET, DRAFT = (0.034, 0.004), (0.006, 0.0007)
SIZES = {"pages": 400, "page_size": 16, "step_tokens": 96, "cheap_tokens": 12}
GREEDY = {"temperature": 0, "ignore_eos": True}


def peaked(token, height=12.0):
    logits = torch.zeros(vocabularies.plain().size)
    logits[token] = height
    return logits


def writer(context):
    """Its text hardly repeats, so next to nothing can be looked up."""
    return peaked(random.Random(f"{context[0]} {len(context)}").randrange(1, 250))


def right_for(share, height_if_wrong=12.0):
    def script(context):
        is_right = random.Random(f"right {context[0]} {len(context)}").random() < share
        return writer(context) if is_right else peaked(251, height_if_wrong)

    return script


@contextlib.contextmanager
def pair(draft_script, script=writer, target=TARGET, draft=DRAFT, **draft_settings):
    with scripted(script, draft=ScriptedBackend(draft_script, **SIZES | draft_settings), **SIZES) as driver:
        yield driver, Costs(driver.engine, target, draft)


def prompt(first, length=20):
    return [first, *random.Random(first).choices(range(1, 250), k=length - 1)]


def speed_up(driver, costs, prompts, tokens=128, **options):
    """Against one step for each token, and with the same prefill."""
    began, (fixed, per_row) = costs.now, costs.target
    for each in prompts:
        driver.run(each, max_tokens=tokens, **GREEDY | options)
    steps = sum(-(-len(each) // SIZES["step_tokens"]) + tokens - 1 for each in prompts)
    return (fixed * steps + per_row * sum(len(each) + tokens - 1 for each in prompts)) / (costs.now - began)


@pytest.mark.parametrize("states", [0, 8], ids=["attention", "hybrid"])
def test_a_good_draft_model_is_used_from_the_first_request(states):
    with pair(right_for(0.8), states=states) as (driver, costs):
        assert speed_up(driver, costs, [prompt(1), prompt(2)]) > 1.4


def test_a_draft_ends_where_the_draft_model_is_unsure():
    with pair(right_for(0.8)) as sure, pair(right_for(0.8, height_if_wrong=2.0)) as unsure:
        prompts = [prompt(first) for first in range(1, 4)]
        assert speed_up(*unsure, prompts) > 1.1 * speed_up(*sure, prompts)
        (choice,) = unsure[0].run(prompt(9), max_tokens=100, **GREEDY)
        assert choice.usage.draft_tokens["model", "rejected"] < 0.1 * choice.usage.draft_tokens["model", "accepted"]


def test_the_draft_model_runs_each_token_once():
    with pair(writer) as (driver, costs):
        speed_up(driver, costs, [prompt(1)])
        assert sum(costs.rows["draft"]) <= 20 + 128


@pytest.mark.parametrize("height", [12.0, 0.1], ids=["sure", "unsure"])
def test_a_draft_model_that_is_always_wrong_costs_little_and_is_used_again_once_it_is_right(height):
    with pair(right_for(0, height)) as (driver, costs):
        assert speed_up(driver, costs, [prompt(1)]) > 0.95
        assert speed_up(driver, costs, [prompt(first) for first in range(2, 6)]) > 0.98
        driver.engine.draft_model.backend.script = right_for(0.9)
        speed_up(driver, costs, [prompt(6), prompt(7)])
        assert speed_up(driver, costs, [prompt(8)]) > 1.5


@pytest.mark.parametrize(
    ("target", "draft"), [(TARGET, TARGET), ((0.002, 0.036), DRAFT)], ids=["a slow draft model", "costly rows"]
)
def test_drafts_that_are_right_but_cost_more_than_they_save_are_given_up(target, draft):
    with pair(right_for(0.9), target=target, draft=draft) as (driver, costs):
        speed_up(driver, costs, [prompt(1)])
        assert speed_up(driver, costs, [prompt(2), prompt(3)]) > 0.97


def test_a_long_prompt_is_prefilled_only_for_a_reply_that_repays_it():
    with pair(right_for(0.85)) as (driver, costs):
        speed_up(driver, costs, [prompt(1)])
        costs.rows["draft"].clear()
        driver.run(prompt(2, 1000), max_tokens=12, priority=Priority.KEYSTROKE, **GREEDY)
        assert not costs.rows["draft"]
        assert speed_up(driver, costs, [prompt(3, 1000)], tokens=300) > 1.25


def test_a_prompt_that_the_draft_model_has_cached_costs_nothing_to_draft_for():
    with pair(right_for(0.85)) as (driver, costs):
        speed_up(driver, costs, [prompt(3, 1000)], tokens=200)
        costs.rows["draft"].clear()
        driver.run([*prompt(3, 1000), 7], max_tokens=12, priority=Priority.KEYSTROKE, **GREEDY)
        assert 0 < sum(costs.rows["draft"]) < 40


def play(driver, count, tokens):
    options = {"max_tokens": tokens, **GREEDY}
    visits = [{"ids": prompt(1 + n, 8), "options": options, "arrives": 0, "cancels": None} for n in range(count)]
    return traffic.play(driver, visits)


def test_a_few_sequences_share_the_draft_models_steps_and_a_full_batch_gets_none():
    with pair(right_for(0.9)) as (driver, costs):
        results = play(driver, 3, 60)
        assert all(choice.usage.draft_tokens["model", "accepted"] > 20 for (choice,) in results)
        assert any(len(spans) == 3 for spans in driver.engine.draft_model.backend.steps)
    with pair(right_for(0.9)) as (driver, costs):
        play(driver, 8, 60)
        assert not costs.rows["draft"]


def test_sequences_that_do_not_fit_the_draft_models_cache_together_do_not_push_each_other_out():
    with pair(right_for(0.9), pages=25) as (driver, costs):
        visit = {"options": {"max_tokens": 150, **GREEDY}, "arrives": 0, "cancels": None}
        # The first has some drafts to look up, and needs none from the model in those steps.
        (first,) = driver.run(prompt(1, 200), **visit["options"], cache_salt="apart")
        patchy = [token if place % 30 < 15 else 250 for place, token in enumerate(ids_of(first))]
        predicted = visit | {"options": visit["options"] | {"prediction": patchy}}
        costs.rows["draft"].clear()
        traffic.play(driver, [predicted | {"ids": prompt(1, 200)}, visit | {"ids": prompt(2, 200)}])
        assert sum(costs.rows["draft"]) < 1.2 * 2 * 350


def spread(context):
    return torch.randn(vocabularies.plain().size, generator=torch.Generator().manual_seed(len(context))) * 3


@pytest.mark.parametrize(
    "options", [{}, {"n": 2, "top_k": 5}, {"logit_bias": {7: 6}, "frequency_penalty": 2.0}], ids=str
)
def test_a_draft_is_drawn_with_the_replys_own_options_and_random_numbers(options):
    with pair(spread, spread, draft=(0, 0)) as (driver, _):
        *_, last = driver.run(prompt(1), max_tokens=60, temperature=1.0, seed=3, ignore_eos=True, **options)
        assert last.usage.draft_tokens["model", "accepted"] > 30
        assert not last.usage.draft_tokens["model", "rejected"]


def test_a_draft_that_can_be_looked_up_goes_first():
    with pair(right_for(0.8)) as (driver, costs):
        (first,) = driver.run(prompt(1), max_tokens=100, **GREEDY)
        costs.rows["draft"].clear()
        (again,) = driver.run(prompt(1), max_tokens=100, prediction=ids_of(first), **GREEDY)
        assert again.usage.draft_tokens["text", "accepted"] > 80
        assert not costs.rows["draft"]


def test_a_draft_model_that_fails_costs_no_reply(caplog):
    def broken(context):
        if len(context) > 40:
            raise RuntimeError("out of order")
        return writer(context)

    with pair(broken) as (driver, _), scripted(writer, **SIZES) as plain, caplog.at_level(logging.ERROR):
        for first in (1, 2):
            found, expected = (each.run(prompt(first), max_tokens=60, **GREEDY)[0] for each in (driver, plain))
            assert ids_of(found) == ids_of(expected)
    assert caplog.text.count("The draft model failed") == 1


def test_a_steps_cost_is_found_despite_noise_stalls_and_drift():
    cost, noise = StepCost(cheap_rows=12), random.Random(0)
    cost.observe(1, 5.0)
    for step in range(300):
        rows, fixed = noise.randint(1, 8), 0.030 + step * 0.00005
        cost.observe(rows, (fixed + 0.008 * rows) * noise.uniform(0.97, 1.03) + (step % 50 == 10) * 2.0)
    assert (cost(1), cost.per_row) == pytest.approx((0.053, 0.008), rel=0.15)
