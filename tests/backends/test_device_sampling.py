"""Sampling as a GPU does it, run on a CPU's tensors. The oracle is the CPU's own, one row at a time."""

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
from llms.backends.native.arrays import HOST
from llms.backends.pytorch.arrays import DeviceArrays
from llms.backends.sampling import sampler
from llms.backends.sampling.sampler import NOT_FINITE, Draws, Edit, Sampling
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
    "tfs": st.floats(0.05, 0.97),
    "top_a": st.floats(0.01, 1),
}
EDITS = st.builds(
    Edit,
    st.sets(st.integers(0, SIZE - 1), min_size=1, max_size=40),
    st.sampled_from([1.0, 0.7, 1.3]),
    st.sampled_from([0.0, -1.5, 4.0, -math.inf]),
)


Draw = collections.namedtuple("Draw", "sampling position edits")


def sampling(**options):
    return Sampling.of(GenerationOptions(**options))


OPTIONS = st.fixed_dictionaries({}, optional=SAMPLING | {"do_sample": st.booleans(), "logprobs": st.integers(0, 5)})
DRAWS = st.builds(
    Draw, OPTIONS.map(lambda options: sampling(**options)), st.integers(1, 999), st.lists(EDITS, max_size=3)
)
CPU_TENSORS = DeviceArrays(torch.device("cpu"))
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


def samples(arrays, logits, rows):
    samplings, positions, edits = zip(*rows, strict=True)
    draws = Draws(samplings, positions, dict(enumerate(edits)))
    return sampler.read_samples(arrays.to_host(sampler.sample(arrays, logits, draws)), draws)


def probabilities(arrays, logits, draw):
    ids, p = sampler.distribution(arrays, sampler.apply_edits(arrays, logits, {0: draw.edits}), [draw.sampling])
    full = np.zeros(SIZE)
    full[slice(None) if ids is None else ids[0].tolist()] = p[0].tolist()
    return full


@pytest.mark.parametrize("device", DEVICES)
@given(st.lists(DRAWS, min_size=1, max_size=8), st.integers(0, 1000), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_mix_of_options_keeps_and_draws_the_cpus_tokens(device, draws, seed, dtype):
    logits, arrays = random_scores(len(draws), seed, dtype), DeviceArrays(torch.device(device))  # bfloat16s often tie
    for found, row, draw in zip(samples(arrays, logits.to(device), draws), logits[:, None], draws, strict=True):
        (expected,) = samples(HOST, row.numpy(), [draw])
        assert (found.token, found.logprob) == pytest.approx((expected.token, expected.logprob), abs=1e-5)
        np.testing.assert_allclose(found.alternatives, expected.alternatives, atol=1e-5)
        if draw.sampling.temperature:
            ours, theirs = probabilities(arrays, row.to(device), draw), probabilities(HOST, row.numpy(), draw)
            np.testing.assert_array_equal(ours > 0, theirs > 0)
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


@given(st.integers(0, 1000), SAMPLING["temperature"])
def test_equal_scores_are_equally_likely_wherever_they_lie_in_the_vocabulary(seed, temperature):
    logits = random_scores(1, seed).numpy()
    logits[0, -20:] = logits[0, :20]  # the last few fill no whole vector
    (p,) = HOST.softmax(logits, HOST.column([1 / temperature]))
    np.testing.assert_array_equal(p[-20:], p[:20])


@given(st.lists(DRAWS, min_size=1, max_size=4), st.integers(0, 1000))
def test_on_a_cpu_a_rows_sample_is_the_same_to_the_bit_in_any_batch(draws, seed):
    draws = [draw._replace(position=draw.position + copy) for copy in range(3) for draw in draws]
    logits = random_scores(len(draws), seed).numpy()
    alone = [samples(HOST, row[None], [draw])[0] for row, draw in zip(logits, draws, strict=True)]
    assert samples(HOST, logits, draws) == alone


@pytest.mark.parametrize("arrays", [HOST, CPU_TENSORS], ids=["NumPy", "torch"])
@pytest.mark.parametrize("quantile", [0, 1 - 2**-48])
def test_a_banned_token_is_not_drawn_at_either_end(monkeypatch, arrays, quantile):
    monkeypatch.setattr(Sampling, "quantile", lambda *_: quantile)
    ban, logits = Edit([*range(69), *range(73, SIZE)], shift=-math.inf), arrays.library.asarray(random_scores(1, 0))
    assert samples(arrays, logits, [Draw(sampling(), 0, [ban])])[0].token == (72 if quantile else 69)


@pytest.mark.parametrize("arrays", [HOST, CPU_TENSORS], ids=["NumPy", "torch"])
@pytest.mark.filterwarnings("ignore:invalid value")
@given(DRAWS, st.sampled_from([math.nan, math.inf]))
def test_a_row_that_is_not_finite_is_reported_and_spoils_no_other(arrays, draw, poison):
    logits = random_scores(2, 0)
    (expected,) = samples(arrays, arrays.library.asarray(logits[1:]), [draw])
    logits[0, 7] = poison
    found = samples(arrays, arrays.library.asarray(logits), [draw] * 2)
    assert [each.token for each in found] == [NOT_FINITE, expected.token]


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
    edits = [Edit([1, 2], penalty=1.2), Edit([3], shift=-math.inf)]
    four, counts = [Draw(sampling(logprobs=5, **each), 3, edits) for each in options], []
    for draws in (four, four * 16):
        logits = random_scores(len(draws), 0)
        with Counting() as counting:
            assert all(each.token >= 0 for each in samples(CPU_TENSORS, logits, draws))
        assert counting.transfers == 1
        counts.append(counting.calls)
    assert counts[0] == counts[1]


def transfers_in_each_step(driver, visits):
    """None may happen in `launch`, or the engine could not work while the device does."""
    launch, collect, transfers = driver.backend.launch, driver.backend.collect, []

    def counted_launch(spans):
        with Counting() as counting:
            launch(spans)
        assert not counting.transfers

    def counted_collect():
        with Counting() as counting:
            collected = collect()
        transfers.append(counting.transfers)
        return collected

    driver.backend.launch, driver.backend.collect = counted_launch, counted_collect
    traffic.play(driver, visits)
    driver.engine.close()
    return transfers


def visit(ids, options):
    common = {"max_tokens": 12, "seed": 1, "logprobs": 3, "ignore_eos": True, "prediction": [7, 10] * 4}
    return {"ids": ids, "options": common | options, "arrives": 0, "cancels": None}


@pytest.mark.parametrize(("rare", "expected"), [([], {1}), ([{"mirostat_mode": 2}], {1, 2})])
def test_a_step_of_a_model_has_one_transfer_to_the_host_and_one_for_each_rare_row(tiny, rare, expected):
    kinds = [*COMMON, {"tfs": 0.9}, *COMMON]
    visits = [visit(IDS[n : 3 * n + 2], options) for n, options in enumerate(kinds)]
    visits += [visit([5], options | {"prediction": (), "max_tokens": 3}) for options in rare]
    with LLM.from_pretrained(tiny("qwen2"), backend="torch", cache_mb=16) as llm:
        llm.backend.is_asynchronous = True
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
    with scripted(pages=pages, step_tokens=32, on_device=True) as crowded:
        results = traffic.play(crowded, visits)
    with scripted(pages=0) as quiet:
        for each, choices in zip(visits, results, strict=True):
            if choices is not None:
                assert_alike(choices, quiet.run(each["ids"], **traffic.unaided(each)))


@pytest.mark.parametrize("options", [{"token_healing": True, "presence_penalty": 2}, {"grammar": "root ::= [a-f]+"}])
def test_a_constrained_reply_is_the_hosts(tiny, options):
    replies, options = [], options | {"max_tokens": 12, "min_tokens": 6, "seed": 2, "logprobs": 1}
    for backend in ("native", "torch"):
        with LLM.from_pretrained(tiny("qwen2"), backend=backend, precision="float32", cache_mb=16) as llm:
            llm.backend.is_asynchronous = backend == "torch"
            (first,) = join_events(list(llm.stream("def area(wid", **options)))
            replies.append(join_events(list(llm.stream("def area(wid", prediction=first.text, **options))))
    assert_alike(*replies)


def test_banning_every_token_is_an_error():
    with scripted(on_device=True) as driver, pytest.raises(GenerationError, match="ban every token"):
        driver.run([1], suppress_tokens=list(range(driver.engine._tokenizer.size)), top_p=0.5)


def test_alternatives_for_a_whole_prompt_need_no_array_larger_than_its_logits():
    class Sizes(TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            sizes.append(result.nbytes if isinstance(result, torch.Tensor) else 0)
            return result

    logits, sizes = torch.randn(256, SIZE, generator=torch.Generator().manual_seed(0)), []
    with Sizes():
        best = CPU_TENSORS.best(logits, 5)
    assert best.tolist() == logits.topk(5).indices.tolist()
    assert 0 < max(sizes) <= logits.nbytes
