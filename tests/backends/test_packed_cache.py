"""Packed weights that are kept from one start to the next."""

import logging
import shutil
import subprocess
import sys

import bentoml
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llms import LLM, Qwen2
from llms.backends.native import packer
from tests.support import PROJECT, checkpoints, quantised, servers
from tests.support.checkpoints import reply


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("llms.backends.resources.cache_folder", lambda: tmp_path)
    return tmp_path / "packed"


@pytest.fixture
def packings(monkeypatch):
    calls, pack = [], packer.pack_decoder
    monkeypatch.setattr(packer, "pack_decoder", lambda *arguments: calls.append(1) or pack(*arguments))
    return calls


def entries(cache):
    return sorted(cache.glob("*/weights"))


@pytest.mark.parametrize("name", ["gpt2", "qwen3-moe", "bfloat16", "gguf"])
def test_a_second_start_packs_nothing_and_gives_the_same_bits(tiny, tmp_path, cache, packings, name):
    given = {}
    if name == "gguf":
        model, plain = quantised.write_mixed_gguf("qwen2", tmp_path)
        given["tokenizer"] = str(plain)
    elif name == "bfloat16":
        model = shutil.copytree(tiny("gemma"), tmp_path / "narrow")
        tensors = safetensors.torch.load((model / "model.safetensors").read_bytes())
        safetensors.torch.save_file(
            {key: each.bfloat16() for key, each in tensors.items()}, model / "model.safetensors"
        )
        assert reply(model) == pytest.approx(reply(model, backend="torch", precision="float32"), abs=0.02)
        shutil.rmtree(cache)
    else:
        model = tiny(name)
    expected = reply(model, packed_cache_gb=0, **given)
    assert not entries(cache)
    packings.clear()
    assert [reply(model, **given), reply(model, **given)] == [expected] * 2
    assert len(packings) == len(entries(cache)) == 1


def test_any_damage_is_noticed_and_mended(tiny, cache, packings, caplog):
    expected = reply(tiny("qwen2"))
    (path,) = entries(cache)
    whole = path.read_bytes()

    @settings(max_examples=20)
    @given(st.integers(0, 60) | st.integers(0, len(whole) - 1), st.booleans())
    def check(at, is_cut):
        path.write_bytes(whole[:at] if is_cut else whole[:at] + bytes([whole[at] ^ 64]) + whole[at + 1 :])
        packings.clear()
        assert reply(tiny("qwen2")) == expected
        assert packings or (not is_cut and whole[at] == 0)  # padding between arrays is never read

    check()
    assert "are damaged, so they are packed again" in caplog.text


def test_pages_that_changed_places_are_noticed(tiny, cache, packings):
    expected = reply(tiny("qwen2"))
    (path,) = entries(cache)
    whole, page = path.read_bytes(), 4096
    for at in range(len(whole) // 4 // page * page, len(whole) - 2 * page, len(whole) // 8 // page * page):
        first, second = whole[at : at + page], whole[at + page : at + 2 * page]
        path.write_bytes(whole[:at] + second + first + whole[at + 2 * page :])
        packings.clear()
        assert reply(tiny("qwen2")) == expected
        assert packings or first == second


def test_other_code_or_another_precision_is_packed_anew(tiny, cache, packings, monkeypatch):
    assert reply(tiny("qwen2")) != reply(tiny("qwen2"), precision="int8")
    monkeypatch.setattr("llms.backends.native.packed_cache._source_hash", lambda: "a later release")
    reply(tiny("qwen2"))
    assert (len(packings), len(entries(cache))) == (3, 2)


def test_a_family_of_ones_own_is_read_at_every_start(tiny, cache, packings):
    class Own(Qwen2):
        pass

    Own(tiny("qwen2")).load().close()
    assert (len(packings), entries(cache)) == (1, [])


def test_the_least_recently_used_makes_room_and_a_deleted_models_weights_go(tmp_path, cache, packings):
    first, second, third = (checkpoints.build("qwen2", tmp_path / name) for name in ("one", "two", "three"))
    reply(first)
    size = entries(cache)[0].stat().st_size
    for model in (second, first, third, first):
        reply(model, packed_cache_gb=2.5 * size / 2**30)
    assert (len(packings), len(entries(cache))) == (3, 2)
    assert reply(second, packed_cache_gb=0.5 * size / 2**30)
    assert len(entries(cache)) == 2

    bentoml.models.delete(LLM.for_model(third).import_model().tag)
    reply(first)
    assert len(entries(cache)) == 1


def test_a_cache_that_cannot_be_written_costs_only_the_packing(tiny, cache, caplog, monkeypatch):
    def fail_halfway(file, *_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("llms.backends.native.packed_file.write", fail_halfway)
    with caplog.at_level(logging.INFO, "tabstop"):
        assert reply(tiny("qwen2")) == reply(tiny("qwen2"), packed_cache_gb=0)
    assert "Packing" in caplog.text
    assert "No space left on device" in caplog.text
    assert not [path for path in cache.rglob("*") if path.is_file() and path.name != "lock"]


SCRIPT = """
import sys, llms
with llms.LLM.from_pretrained(sys.argv[1], device="auto") as llm:
    llm.generate("def f", max_tokens=3, suffix="x", logprobs=2, repetition_penalty=1.2)
    llm.generate("def f", max_tokens=3, num_beams=2)
    llm.generate("def f", max_tokens=3, penalty_alpha=0.5, top_k=2)
    print("torch" in sys.modules)
    llm.generate("a", max_tokens=1, logits_processor=[lambda ids, scores: print(type(scores).__name__) or scores])
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="`auto` needs torch where there is a GPU")
def test_a_second_start_imports_no_torch_until_a_hook_needs_it(tiny):
    reply(tiny("qwen2"))
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, tiny("qwen2")], cwd=PROJECT, text=True)
    assert printed.split() == ["False", "Tensor"]


def test_another_process_reads_packed_blocks(tiny):
    expected = reply(tiny("qwen2"), precision="int4")
    script = (
        "import sys; from llms.backends.native import packer; from tests.support.checkpoints import reply;"
        "del packer.pack_decoder; print(reply(sys.argv[1], precision='int4'))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tiny("qwen2")], cwd=PROJECT, text=True)
    assert printed.strip() == str(expected)


@pytest.mark.full
def test_no_process_of_a_server_has_torch_at_a_second_start(tmp_path):
    file, plain = quantised.write_mixed_gguf("qwen2", tmp_path)
    expected = reply(file, tokenizer=str(plain))
    with servers.tabstop(file, "--tokenizer", plain) as server:
        scored = server.post(
            "/v1/completions", {"prompt": "def area(width, height)", "echo": True, "logprobs": 0, "max_tokens": 0}
        )
        assert not [each for process in server.processes for each in process.memory_maps() if "libtorch" in each.path]
        assert "Loading mixed:" in server.log
    assert scored["choices"][0]["logprobs"]["token_logprobs"][-len(expected) :] == expected
