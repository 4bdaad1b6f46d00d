"""The way that logits take on a GPU, run on a CPU's tensors. The row-by-row sampler is the oracle."""

import collections
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from configs.errors import GenerationError
from configs.generation import GenerationOptions
from llms import LLM
from llms.engine import rows
from llms.engine.adjustments import Edit
from llms.engine.device import sampler as batched
from llms.engine.device.answers import answer
from llms.engine.queries import Draw, Query
from llms.engine.rows import Row
from llms.engine.sampler import Sampler
from llms.engine.task import join_events
from tests.support import traffic
from tests.support.checkpoints import IDS
from tests.support.engines import Driver, ids_of, scripted
from tests.support.gpu import DEVICES

SIZE = 600
SAMPLING = {
    "temperature": st.floats(0.3, 2),
    "top_k": st.integers(1, 700),
    "top_p": st.floats(0, 0.97),
    "min_p": st.floats(0.001, 0.9),
    "typical_p": st.floats(0.05, 0.97),
    "epsilon_cutoff": st.floats(1e-4, 0.5),
    "eta_cutoff": st.floats(1e-4, 0.5),
    "top_a": st.floats(0.01, 1),
}
EDITS = st.builds(
    Edit,
    st.sets(st.integers(0, SIZE - 1), min_size=1, max_size=40),
    st.sampled_from([1.0, 0.7, 1.3]),
    st.sampled_from([0.0, -1.5, 4.0, -math.inf]),
)
DRAWS = st.builds(
    Draw,
    st.just(0),
    st.fixed_dictionaries({}, optional=SAMPLING | {"do_sample": st.booleans()}).map(
        lambda options: Sampler(GenerationOptions(**options))
    ),
    st.integers(1, 999).map(lambda thousandths: thousandths / 1000.7),
    st.lists(EDITS, max_size=3),
)
COMMON = [
    {"temperature": 0, "logit_bias": {7: 3, 10: 3}, "presence_penalty": 0.4, "frequency_penalty": 0.1},
    {"temperature": 0.8, "top_k": 5, "repetition_penalty": 1.3, "repetition_penalty_range": 9},
    {"temperature": 1.1, "top_p": 0.9, "min_p": 0.01, "suppress_tokens": [8], "min_confidence": 1e-300},
    {"temperature": 0, "echo": True, "no_repeat_ngram_size": 2, "encoder_repetition_penalty": 1.2},
]
OTHERS = [
    {"n": 3},
    {"n": 2, "best_of": 3, "top_k": 300},
    {"temperature": 0, "logit_bias": {7: 30, 10: 30, 0: 40}, "frequency_penalty": 1, "min_tokens": 1},
    {"mirostat_mode": 2},
    {"tfs": 0.9},
    {"processors": [lambda ids, scores: scores.roll(ids.shape[1], 1)]},
    {"num_beams": 3, "n": 2},
    {"penalty_alpha": 0.5, "top_k": 3},
]


def random_scores(count, seed, dtype=torch.float32):
    return (torch.randn(count, SIZE, generator=torch.Generator().manual_seed(seed)) * 2).to(dtype).float()


def edited(scores, draw):
    values = scores.numpy().copy()
    for edit in draw.edits:
        edit.apply(values)
    return Row(values)


def spread(ids, p):
    full = np.zeros(SIZE)
    full[slice(None) if ids is None else ids] = p
    return full


@pytest.mark.parametrize("device", DEVICES)
@given(st.lists(DRAWS, min_size=1, max_size=8), st.integers(0, 1000), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_mix_of_options_keeps_and_draws_the_row_by_row_samplers_tokens(device, draws, seed, dtype):
    scores = random_scores(len(draws), seed, dtype)  # in bfloat16, many tie
    on_host = [edited(row, draw) for row, draw in zip(scores, draws, strict=True)]
    tokens = batched.choose(adjusted := scores.to(device), draws).tolist()
    assert tokens == [draw.sampler.choose(row, draw.quantile) for row, draw in zip(on_host, draws, strict=True)]
    for is_shortlisted in {bool(draw.sampler.shortlist) for draw in draws}:
        members = [index for index, draw in enumerate(draws) if bool(draw.sampler.shortlist) == is_shortlisted]
        ids, p = batched.distribution(adjusted[members], [draws[index] for index in members])
        for place, index in enumerate(members):
            found = spread(None if ids is None else ids[place].cpu().numpy(), p[place].cpu().numpy())
            expected = spread(*draws[index].sampler.distribution(on_host[index]))
            np.testing.assert_array_equal(found > 0, expected > 0)
            np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("quantile", [0, 1 - 2**-48])
def test_a_banned_token_is_not_drawn_at_either_end(quantile):
    ban = Edit([*range(5), *range(9, SIZE)], shift=-math.inf)
    (token,) = batched.choose(random_scores(1, 0), [Draw(0, Sampler(GenerationOptions()), quantile, [ban])])
    assert token == (8 if quantile else 5)


@given(st.integers(1, 5), st.integers(0, 20), st.integers(1, 30))
def test_a_row_comes_to_the_host_only_if_its_query_was_not_enough(count, foreseen, asked):
    logits = random_scores(count, asked)
    logits[1:2, -1] = torch.nan
    for row, whole in zip(answer(logits, [Query(foreseen, 3)] * count), map(Row, logits.numpy()), strict=True):
        assert row.is_finite == whole.is_finite
        if whole.is_finite:
            assert row.logprob(3) == pytest.approx(whole.logprob(3), abs=1e-5)
            np.testing.assert_array_equal(row.best(asked), whole.best(asked))
            assert ("values" in vars(row)) == (asked > foreseen)
            assert row.logprob(0) == pytest.approx(whole.logprob(0), abs=1e-5)


class Counting(TorchFunctionMode):
    """Counts torch's calls, and those among them that would make a GPU's host wait for a value."""

    READS = ("cpu", "item", "tolist", "nonzero", "unique", "masked_select", "__bool__", "__int__", "__float__")

    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        self.calls[function.__name__] += 1
        return function(*arguments, **keywords or {})

    @property
    def transfers(self):
        return sum(self.calls[name] for name in self.READS)


def test_sampling_takes_as_many_torch_calls_for_64_rows_as_for_4():
    options = [{"temperature": 0}, {"top_k": 40, "top_p": 0.9}, {"top_p": 0.8, "min_p": 0.05}, {"typical_p": 0.9}]
    edits = [Edit([1, 2], weakening=1.2), Edit([3], shift=-math.inf)]
    four = [Query(5, draws=[Draw(0, Sampler(GenerationOptions(**each)), 0.3, edits)]) for each in options]
    counts = []
    for queries in (four, four * 16):
        logits = random_scores(len(queries), 0)
        with Counting() as counting:
            assert all(row.drawn for row in answer(logits, queries))
        assert counting.transfers == 1
        counts.append(counting.calls)
    assert counts[0] == counts[1]


@pytest.fixture
def as_on_a_device(monkeypatch):
    monkeypatch.setattr(rows, "is_on_device", torch.is_tensor)


def transfers_in_each_step(driver, visits):
    run, transfers = driver.engine._run, []

    def counted(batch):
        with Counting() as counting:
            run(batch)
        transfers.append(counting.transfers)

    driver.engine._run = counted
    traffic.play(driver, visits)
    driver.engine.close()
    return transfers


def visit(ids, options):
    common = {"max_tokens": 12, "seed": 1, "logprobs": 3, "ignore_eos": True, "prediction": [7, 10] * 4}
    return {"ids": ids, "options": common | options, "arrives": 0, "cancels": None}


@pytest.mark.usefixtures("as_on_a_device")
@pytest.mark.parametrize(("rare", "expected"), [([], {1}), ([{"mirostat_mode": 2}], {1, 2})])
def test_a_step_of_a_model_has_one_transfer_to_the_host_and_one_for_each_rare_row(tiny, rare, expected):
    kinds = [*COMMON, {"n": 3}, *COMMON]
    visits = [visit(IDS[n : 3 * n + 2], options) for n, options in enumerate(kinds)]
    visits += [visit([5], options | {"prediction": (), "max_tokens": 3}) for options in rare]
    with LLM.from_pretrained(tiny("qwen2"), backend="torch", cache_mb=16) as llm:
        llm.backend.cheap_tokens = 128  # as on a GPU, so that drafts are checked too
        transfers = transfers_in_each_step(Driver(llm.backend, llm.tokenizer), visits)
    assert len(transfers) > 10
    assert set(transfers) == expected


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ids_of(ours), ours.text, ours.finish_reason) == (ids_of(theirs), theirs.text, theirs.finish_reason)
        for token, same in zip(ours.tokens, theirs.tokens, strict=True):
            assert token.logprob == pytest.approx(same.logprob, abs=1e-5)
            assert [each.id for each in token.alternatives] == [each.id for each in same.alternatives]


@settings(max_examples=12)
@given(st.lists(traffic.visits(COMMON + OTHERS), min_size=2, max_size=6), st.sampled_from([0, 27, 200]))
def test_random_traffic_gets_the_hosts_replies(visits, pages):
    with pytest.MonkeyPatch.context() as patch, scripted(pages=pages, step_tokens=32) as crowded:
        patch.setattr(rows, "is_on_device", torch.is_tensor)
        results = traffic.play(crowded, visits)
    with scripted(pages=0) as quiet:
        for each, choices in zip(visits, results, strict=True):
            if choices is not None:
                assert_alike(choices, quiet.run(each["ids"], **traffic.unaided(each)))


@pytest.mark.usefixtures("as_on_a_device")
@pytest.mark.parametrize("options", [{"token_healing": True, "presence_penalty": 2}, {"grammar": "root ::= [a-f]+"}])
def test_a_constrained_reply_is_the_hosts(tiny, options):
    replies, options = [], options | {"max_tokens": 12, "min_tokens": 6, "seed": 2, "logprobs": 1}
    for backend in ("native", "torch"):  # the native one gives NumPy, and so stays on the host
        with LLM.from_pretrained(tiny("qwen2"), backend=backend, precision="float32", cache_mb=16) as llm:
            (first,) = join_events(list(llm.stream("def area(wid", **options)))
            replies.append(join_events(list(llm.stream("def area(wid", prediction=first.text, **options))))
    assert_alike(*replies)


@pytest.mark.usefixtures("as_on_a_device")
def test_banning_every_token_is_an_error():
    with scripted() as driver, pytest.raises(GenerationError, match="ban every token"):
        driver.run([1], suppress_tokens=list(range(driver.engine._tokenizer.size)), top_p=0.5)
