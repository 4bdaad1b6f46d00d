"""What a CPU can show of the GPU's path: the kernel, the trials at load, graphs, and the size of a batch."""

import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llms import LLM
from llms.backends.base import Span
from llms.backends.pytorch import graphs
from llms.backends.pytorch.in_place import Kernel
from llms.backends.pytorch.indexes import PAGE_SIZE
from llms.backends.pytorch.paged import BatchSize
from llms.engine.task import join_events
from tests.support import PROJECT, checkpoints, extras, traffic
from tests.support.checkpoints import IDS
from tests.support.engines import Driver, all_logits, ids_of, reciting, scripted
from tests.support.gpu import RunningAgain, replaying_on_a_cpu

SETTINGS = {"backend": "torch", "precision": "float32", "cache_mb": 16}


@pytest.mark.full
def test_the_kernel_in_tritons_interpreter():
    command = (extras.path("bin/python"), "-m", "pytest", "-q", "tests/backends/test_triton_attention.py")
    report = extras.run(*command, env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(PROJECT)})
    assert "4 passed" in report


@pytest.mark.full
def test_the_kernel_compiles_for_nvidia_gpus_within_their_shared_memory():
    needs = json.loads(extras.run_script("triton_build.py"))
    assert set(needs) == {"80", "86", "90"}
    assert max(needs.values()) <= 99 * 1024  # the least that any of them has


def plain_kernel(queries, cache, index, scale, window):
    """Reads the same index as the Triton kernel does, a token at a time."""
    out = torch.full_like(queries, torch.nan)
    for first, count in index.tiles.tolist():
        for token, stop in enumerate(range(index.positions[first] + 1, index.positions[first] + count + 1), first):
            seen = torch.arange(max(0, stop - (window or stop)), stop)
            slots = index.tables[index.table_starts[first] + seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
            out[token] = torch.nn.functional.scaled_dot_product_attention(
                queries[token, :, None], *cache[:, slots].transpose(1, 2), scale=scale, enable_gqa=True
            )[:, 0]
    return out


def use_kernel(monkeypatch, attend):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(Kernel, "load", lambda _: Kernel(attend, 8, 1024))


def fail_to_compile(*_):
    raise RuntimeError("Failed to find C compiler.\nPlease specify one.")


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (fail_to_compile, "(RuntimeError: Failed to find C compiler.)"),
        (lambda *arguments: plain_kernel(*arguments[:-1], None), "off by"),  # it forgets the window
        (lambda *arguments: plain_kernel(*arguments) + 0 * arguments[1].sum(), "off by nan"),  # it reads free pages
    ],
)
def test_a_kernel_that_fails_its_trial_is_left_out_with_a_line_in_the_log(tiny, monkeypatch, caplog, attend, reason):
    use_kernel(monkeypatch, attend)
    expected = checkpoints.reference(tiny("mistral"))(torch.tensor([IDS])).logits[0]
    with LLM.from_pretrained(tiny("mistral"), **SETTINGS) as llm:
        assert llm.backend.kernel is None
        torch.testing.assert_close(all_logits(llm.backend, IDS), expected, atol=1e-4, rtol=0)
    assert "Attention copies its pages" in caplog.text
    assert reason in caplog.text


def test_a_setting_turns_the_kernel_off_before_it_is_tried(tiny, monkeypatch, caplog):
    use_kernel(monkeypatch, fail_to_compile)
    with LLM.from_pretrained(tiny("qwen2"), **SETTINGS, attention_kernel=False) as llm:
        assert (llm.backend.kernel, "failed a trial" in caplog.text) == (None, False)


class NeverReplaying:
    def record(self, forward):
        return graphs.Recording(lambda: None, forward())


class FailingToRecord:
    def record(self, _):
        raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("recorder", "reason"), [(NeverReplaying, "a replay is off"), (FailingToRecord, "operation")])
def test_graphs_that_fail_their_trial_are_left_out_with_a_line_in_the_log(tiny, monkeypatch, caplog, recorder, reason):
    replaying_on_a_cpu(monkeypatch, recorder)
    use_kernel(monkeypatch, plain_kernel)
    with LLM.from_pretrained(tiny("qwen2"), **SETTINGS) as llm:
        assert (llm.backend.graphs, llm.backend.graph_tokens) == (None, 0)
    assert f"runs without CUDA graphs: {reason}" in caplog.text


def test_replayed_steps_of_mixed_requests_give_the_native_backends_replies(tiny, monkeypatch):
    replaying_on_a_cpu(monkeypatch)
    use_kernel(monkeypatch, plain_kernel)
    kinds = [
        {"temperature": 0, "echo": True},
        {"n": 2, "temperature": 1, "top_k": 0, "top_p": 1},
        {"penalty_alpha": 0.5, "top_k": 2},
    ]
    common = {"max_tokens": 5, "seed": 0, "logprobs": 0, "ignore_eos": True}
    visits = [
        {"ids": IDS[: 9 + 13 * n], "options": common | each, "arrives": n, "cancels": None}
        for n, each in enumerate(kinds)
    ]
    with LLM.from_pretrained(tiny("mistral"), **SETTINGS) as llm:
        assert llm.backend.graphs
        llm.backend.is_asynchronous = True
        for layer in llm.backend.pages.layers:
            with torch.inference_mode():
                layer.fill_(torch.nan)
        llm.backend._run = None  # so no step can take the ordinary way
        results = traffic.play(driver := Driver(llm.backend, llm.tokenizer), visits)
        driver.engine.close()
    with LLM.from_pretrained(tiny("mistral"), precision="float32") as native:
        for visit, choices in zip(visits, results, strict=True):
            expected = join_events(list(native.stream(visit["ids"], **visit["options"])))
            for ours, theirs in zip(choices, expected, strict=True):
                assert ids_of(ours) == ids_of(theirs)
                assert [each.logprob for each in ours.tokens] == pytest.approx(
                    [each.logprob for each in theirs.tokens], abs=1e-4
                )


def test_with_the_kernel_the_graphs_of_the_load_serve_any_context(tmp_path, monkeypatch):
    replaying_on_a_cpu(monkeypatch)
    use_kernel(monkeypatch, plain_kernel)
    folder = checkpoints.build("qwen2", tmp_path / "long", max_position_embeddings=32768)
    with LLM.from_pretrained(folder, **SETTINGS) as llm, torch.inference_mode():
        monkeypatch.setattr(RunningAgain, "record", lambda *_: pytest.fail("It recorded anew."))
        for layer in llm.backend.pages.layers:
            layer.normal_()
        spans = [Span(0, IDS[:3], 32000, [*range(2000), last], wanted=3) for last in (2000, 2001)]
        replayed = llm.backend.graphs.replay(spans).logits
        llm.backend.graphs = llm.backend.kernel = None
        torch.testing.assert_close(replayed.numpy(), llm.backend.forward(spans).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("graph_tokens", "longest"), [(0, 64), (32, 32)])
def test_a_draft_stays_within_the_graphs(graph_tokens, longest):
    reply = list(range(1, 200))
    with scripted(reciting(reply), pages=128, step_tokens=256) as driver:
        driver.backend.graph_tokens = graph_tokens
        (choice,) = driver.run([5], temperature=0, max_tokens=199, prediction=reply)
        assert ids_of(choice) == reply
        assert max(len(span.tokens) for (span,) in driver.backend.steps) == longest


@pytest.mark.parametrize("most", [16, 100])
def test_the_backend_says_how_many_sequences_run_at_once(most):
    with scripted(pages=1024, step_tokens=256) as driver:
        driver.backend.max_sequences = most
        assert len(driver.run([5], n=110, max_tokens=3, ignore_eos=True)) == 110
        assert max(map(len, driver.backend.steps)) == most


@given(st.integers(0, 2**37), st.integers(256, 300_000))
def test_a_batch_grows_with_the_memory_and_every_sequence_decodes_in_one_graph(spare, vocabulary):
    size, larger = BatchSize.fitting(spare, vocabulary), BatchSize.fitting(2 * spare, vocabulary)
    assert size.sequences <= size.graph_tokens <= size.step_tokens <= larger.step_tokens
    assert size.sequences <= larger.sequences


def test_a_large_card_gets_a_larger_batch_than_a_small_one():
    assert [BatchSize.fitting(gib << 30, 152_064) for gib in (2, 18)] == [BatchSize(512, 64), BatchSize(4096, 256)]
