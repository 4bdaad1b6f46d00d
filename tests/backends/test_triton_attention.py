"""The attention kernel. Without a GPU, `test_paged_attention.py` runs this file in Triton's interpreter."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llms import LLM
from llms.backends.base import Span
from llms.backends.pytorch import graphs
from llms.backends.pytorch.attention import AttentionShape, GatheringBatch, Pages
from llms.backends.pytorch.in_place import InPlaceBatch, Kernel, try_kernel
from llms.backends.pytorch.indexes import PAGE_SIZE
from tests.support import checkpoints
from tests.support.checkpoints import IDS
from tests.support.engines import all_logits
from tests.support.gpu import GPU, replaying_on_a_cpu

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")
# The interpreter computes in NumPy, which has no bfloat16.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3}
TOLERANCES |= {} if IS_INTERPRETED else {torch.float32: 1e-4, torch.bfloat16: 4e-2}

pytestmark = pytest.mark.skipif(
    GPU != "cuda" and not IS_INTERPRETED, reason="needs CUDA; test_paged_attention.py runs it in Triton's interpreter"
)


def by_definition(queries, keys, values, scale, window):
    """For one sequence, whose last tokens the queries are."""
    keys, values = (each.double().repeat_interleave(queries.shape[1] // keys.shape[1], 1) for each in (keys, values))
    rows = []
    for stop, query in enumerate(queries.double(), len(keys) - len(queries) + 1):
        seen = slice(max(0, stop - (window or stop)), stop)
        weights = (torch.einsum("hf,thf->th", query, keys[seen]) * scale).softmax(0)
        rows.append(torch.einsum("th,thf->hf", weights, values[seen]))
    return torch.stack(rows)


@settings(max_examples=25)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 200), st.just(1) | st.integers(1, 40)), min_size=1, max_size=3),
    key_heads=st.integers(1, 2),
    share=st.sampled_from([1, 3, 7]),
    size=st.sampled_from([10, 64]),
    window=st.none() | st.integers(1, 90),
    dtype=st.sampled_from(list(TOLERANCES)),
    splits=st.sampled_from([1, 3]),
)
def test_it_matches_plain_attention_on_random_pages_where_free_ones_hold_nan(
    lengths, key_heads, share, size, window, dtype, splits
):
    torch.manual_seed(sum(map(sum, lengths)))
    pages, spans, queries, expected = Pages(48), [], [], []
    cache = pages.layer(0, torch.empty(1, key_heads, size, dtype=dtype, device=DEVICE)).fill_(torch.nan)
    for (position, count), table in zip(lengths, torch.randperm(48).view(3, 16), strict=False):
        written = torch.arange(position + count)
        own = torch.randn(2, len(written), key_heads, size).to(dtype)
        cache[:, table[written // PAGE_SIZE] * PAGE_SIZE + written % PAGE_SIZE] = own.to(DEVICE)
        spans.append(Span(0, [0] * count, position, table.tolist()))
        queries.append(torch.randn(count, key_heads * share, size).to(dtype))
        expected.append(by_definition(queries[-1], *own, 0.2, window))

    kernel = Kernel.load([AttentionShape(key_heads * share, key_heads, size, window, dtype, DEVICE)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llms.backends.pytorch.triton_attention._MOST_SPLITS", 4)
        patch.setattr("llms.backends.pytorch.triton_attention._count_splits", lambda _: splits)
        for batch in (InPlaceBatch.of(pages, kernel, spans, spare_tiles=1), GatheringBatch(pages, spans)):
            found = batch.attend(torch.cat(queries).to(DEVICE), cache, 0.2, window)
            torch.testing.assert_close(found.cpu().double(), torch.cat(expected), atol=TOLERANCES[dtype], rtol=0)


def test_the_trial_passes_it():
    assert try_kernel([AttentionShape(7, 1, 64, 50, torch.float16, DEVICE)])


@pytest.mark.parametrize("replays", [False, True])
def test_a_model_with_windows_gives_transformers_logits(tiny, monkeypatch, replays):
    if IS_INTERPRETED:  # it is slow, so it is spared the trial, the larger graphs and most splits
        monkeypatch.setattr("llms.backends.pytorch.in_place._compare", lambda *_: None)
        monkeypatch.setattr("llms.backends.pytorch.triton_attention._MOST_SPLITS", 2)
        monkeypatch.setattr(graphs.Graphs, "record_ahead", lambda _: None)
        replaying_on_a_cpu(monkeypatch)
    folder, options = tiny("qwen2-window"), {"precision": "float32", "cache_mb": 16, "cuda_graphs": replays}
    expected = checkpoints.reference(folder)(torch.tensor([IDS[:42]])).logits[0]
    with LLM.from_pretrained(folder, backend="torch", device=DEVICE.type, **options) as llm:
        assert llm.backend.kernel
        assert bool(llm.backend.graphs) == replays
        torch.testing.assert_close(all_logits(llm.backend, IDS[:42], chunk=14), expected, atol=1e-3, rtol=0)
