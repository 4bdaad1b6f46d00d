"""The GPU's benchmark, run through on a CPU with a tiny model."""

import re

import pytest
from click.testing import CliRunner

from benchmarks import gpu, models
from benchmarks.workloads import Round

TINY = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 100_000}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": False}


@pytest.mark.full
def test_it_compares_each_workload_and_gives_the_share_of_the_bandwidth(monkeypatch):
    monkeypatch.setitem(models.QWEN_SHAPES, "qwen-7b", TINY | HEADS)
    monkeypatch.setattr(gpu, "_PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(gpu, "_WORKLOADS", {"cold": (1, 200, 2), "decode": (1, 16, 8), "team": (3, 20, 4)})
    result = CliRunner().invoke(gpu.main, ["qwen-7b", "--device", "cpu", "--rounds", "1"], catch_exceptions=False)
    assert re.findall(r"(?m)^\| (\w+) \| float32", result.output) == ["cold", "decode", "team"]
    assert "tokens/s of 6.4 MB each" in result.output  # the head, and not the embedding


@pytest.mark.full
def test_the_share_is_of_the_median_round():
    rounds = [Round(seconds, 16, 128) for seconds in (0.5, 1, 9)]
    assert "128 tokens/s of 15000.0 MB each: 64% of the 3000 GB/s" in gpu._decode_report(rounds, 15 * 10**9, 3e12)
