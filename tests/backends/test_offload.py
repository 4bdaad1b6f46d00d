import logging

import pytest
import torch

from configs.errors import InvalidValueError, ModelError
from llms import LLM
from llms.backends.pytorch.linear import NativeLinear
from tests.support import checkpoints, quantised
from tests.support.checkpoints import IDS
from tests.support.engines import all_logits

# Of which 70% may hold weights.
SOME, NONE = {"memory_mb": 2, "cache_mb": 1}, {"memory_mb": 1, "cache_mb": 1}


def offloaded_share(llm):
    parameters = list(llm.backend.model.parameters())
    return sum(each.numel() for each in parameters if each.is_meta) / sum(each.numel() for each in parameters)


@pytest.mark.parametrize(
    "name", ["qwen2", *(pytest.param(each, marks=pytest.mark.full) for each in ("mixtral", "gemma2"))]
)
def test_an_offloaded_model_gives_a_resident_ones_logits(tmp_path, name, caplog):
    caplog.set_level(logging.INFO, "tabstop")
    folder, parent = checkpoints.build(name, tmp_path / name, num_hidden_layers=12), tmp_path / "offload"
    with LLM.from_pretrained(folder, backend="torch", precision="float32", cache_mb=1) as llm:
        expected, resident = all_logits(llm.backend, IDS), llm.generate(IDS[:9], max_tokens=5, temperature=0)
    with LLM.from_pretrained(folder, offload=str(parent), **SOME) as llm:
        assert 0.3 < offloaded_share(llm) < 1
        assert not any(isinstance(module, NativeLinear) for module in llm.backend.model.modules())
        assert (llm.backend.precision, bool(llm.backend.page_count)) == ("float32", name != "gemma2")
        # Experts are joined as they load, so they cannot be read from the model's own files.
        assert any(parent.rglob("*.safetensors")) == (name == "mixtral")
        assert llm.generate(IDS[:9], max_tokens=5, temperature=0) == resident
        torch.testing.assert_close(all_logits(llm.backend, IDS), expected, atol=1e-4, rtol=0)
    assert "weights are offloaded" in caplog.text
    assert not list(parent.iterdir())


@pytest.mark.parametrize(("room", "share"), [(NONE, 1), ({}, 0)])
@pytest.mark.parametrize("name", ["qwen2", "t5", "rwkv"])
def test_all_of_a_model_may_be_offloaded_or_none(tiny, tmp_path, name, room, share):
    with LLM.from_pretrained(tiny(name), offload=str(tmp_path), **room) as llm:
        assert offloaded_share(llm) == share
        found = llm.score("def area", "(width, height)")
    assert found == pytest.approx(checkpoints.reply(tiny(name), precision="float32"), abs=1e-4)


@pytest.mark.full
def test_a_gguf_file_is_offloaded_dequantised(tmp_path):
    file, plain = quantised.write_mixed_gguf("qwen3-moe", tmp_path)
    options = {"tokenizer": str(plain), "precision": "float32"}
    found = checkpoints.reply(file, offload=str(tmp_path / "offload"), **NONE, **options)
    assert found == pytest.approx(checkpoints.reply(file, **options), abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"backend": "native"}, InvalidValueError, "offload needs the torch backend"),
        ({"tensor_parallel": 2}, InvalidValueError, "cannot be combined with tensor_parallel"),
        ({"precision": "int8"}, ModelError, "int8 needs the native kernels"),
        ({"offload": f"{__file__}/inside"}, ModelError, "cannot be written to"),
    ],
)
def test_what_cannot_be_offloaded_is_refused(tiny, tmp_path, settings, error, message):
    with pytest.raises(error, match=message):
        LLM.from_pretrained(tiny("qwen2"), **{"offload": str(tmp_path)} | settings)


def test_the_cache_leaves_room_for_the_largest_tensor_that_is_brought_in(tiny, tmp_path, monkeypatch):
    with LLM.from_pretrained(tiny("qwen2"), offload=str(tmp_path), **NONE) as llm:
        monkeypatch.setattr("llms.backends.pytorch.devices.free_memory", lambda _: 2**20)
        head = llm.backend.model.get_output_embeddings().weight
        assert llm.backend._free_for_cache(torch.device("cpu"), llm.settings) == 2**20 - head.nbytes
