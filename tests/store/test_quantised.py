"""Quantised checkpoints: what is stored, and that their own integers run."""

import argparse
import functools
import json
import logging
import shutil
from pathlib import Path

import attrs
import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from configs.errors import ModelError
from llms import LLM, Qwen2
from llms.backends.decoder import Linear
from llms.backends.native import formats
from llms.backends.native.kernels.processor import LANES
from llms.backends.quantised import as_tensor
from llms.store.checkpoint import Checkpoint
from tests.conftest import GPT2, SMOLLM2
from tests.support import checkpoints, extras, models, quantised
from tests.support.checkpoints import IDS, reply
from tests.support.engines import all_logits
from tests.support.gpu import DEVICES
from tests.support.to_gguf import write_gguf


def error(source, name, expected, **settings):
    with LLM.from_pretrained(source, **settings) as llm:
        return checkpoints.relative_error(name, all_logits(llm.backend, IDS[:40]).cpu(), expected), llm.backend


def logits_of(folder):
    return checkpoints.reference(folder)(torch.tensor([IDS[:40]])).logits[0]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file with every type, and the folder that holds its weights as floats."""
    return quantised.write_mixed_gguf("qwen2", tmp_path_factory.mktemp("mixed"))


def test_a_file_of_every_type_runs_and_is_stored_in_its_own_bytes(mixed):
    file, plain = mixed
    found, backend = error(file, "qwen2", logits_of(plain), tokenizer=str(plain))
    assert (backend.name, backend.precision) == ("native", "Q4_K")
    assert 0 < found < 0.05
    stored = LLM.for_model(file, tokenizer=str(plain)).import_model()
    assert stored.info.labels["tabstop_format"] == "2"
    in_store = sum(path.stat().st_size for path in Path(stored.path).glob("*.safetensors"))
    assert in_store < 1.1 * file.stat().st_size


@pytest.mark.parametrize(
    ("backend", "precision", "tolerance"),
    [
        ("native", "float32", 1e-5),
        ("native", "int8", 0.04),
        ("native", "int4", 0.4),
        ("torch", "float32", 1e-5),
        ("torch", None, 4e-3),
    ],
)
def test_blocks_are_dequantised_for_a_named_precision_and_for_torch(mixed, backend, precision, tolerance):
    file, plain = mixed
    found, used = error(file, "qwen2", logits_of(plain), tokenizer=str(plain), backend=backend, precision=precision)
    assert (used.name, used.precision) == (backend, precision or "float16")
    assert found < tolerance


@pytest.mark.parametrize("device", DEVICES[1:])
def test_blocks_serve_on_a_gpu(mixed, device):
    file, plain = mixed
    assert error(file, "qwen2", logits_of(plain), tokenizer=str(plain), device=device, precision="float32")[0] < 1e-3


@pytest.mark.parametrize("name", ["llama-biased", "gpt2", "starcoder", "qwen3-moe", "mixtral-unwindowed", "gemma"])
def test_each_architecture_keeps_its_blocks_through_reordering(tmp_path, name):
    """Heads of 48 do not end where blocks do. The gguf package rounds the weights, and rounds them for the oracle."""
    sizes = {"hidden_size": 96, "num_attention_heads": 2, "head_dim": 48, "num_key_value_heads": 1}
    sizes |= {"intermediate_size": 64, "moe_intermediate_size": 32}
    if name.startswith("mixtral"):
        sizes["num_local_experts"] = 2  # so that no rounding changes the choice
    if name in ("gpt2", "starcoder"):
        sizes = {"n_embd": 96, "n_head": 2, "n_inner": 64, "activation_function": "gelu_new"}
    folder = checkpoints.build(name, tmp_path / "plain", **sizes)
    file = write_gguf(folder, tmp_path / "model.gguf", "Q4_1", fused=name == "llama-biased")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    for key, tensor in tensors.items():
        if tensor.ndim == 2 and not key.endswith(("wpe.weight", ".gate.weight")):
            rows = tensor.T if name == "gpt2" and ".h." in key else tensor
            rows[:] = quantised.dequantised("Q4_1", gguf.quantize(rows.numpy(), gguf.GGMLQuantizationType.Q4_1))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    stored = Checkpoint(Path(LLM.for_model(file, tokenizer=str(folder)).import_model().path))
    torch.testing.assert_close({key: stored.tensor(key) for key in tensors}, tensors, atol=1e-6, rtol=0)
    for layer in (key.removesuffix(".weight") for key in tensors if key.endswith(("c_proj.weight", "o_proj.weight"))):
        assert torch.equal(as_tensor(stored.linear(layer, bias=False).weight), stored.tensor(f"{layer}.weight"))
    expected = logits_of(folder)
    assert error(file, name, expected, tokenizer=str(folder))[0] < 0.04
    assert error(file, name, expected, tokenizer=str(folder), backend="torch", precision="float32")[0] < 1e-4


@pytest.mark.full
@pytest.mark.parametrize(
    ("mix", "kind", "width"),
    [
        ("IQ4_XS", "IQ4_XS", 256),
        ("IQ4_NL", "IQ4_NL", 288),
        ("MXFP4_MOE", "MXFP4", 288),
        ("Q3_K_M", "Q3_K", 256),
        ("Q2_K", "Q2_K", 256),
    ],
)
def test_llama_cpps_quantiser_makes_experts_embeddings_and_heads_that_run_at_their_size(tmp_path, mix, kind, width):
    sizes = {"hidden_size": width, "moe_intermediate_size": width, "num_attention_heads": 4, "head_dim": 64}
    # Every expert is chosen, so that no rounding changes the choice.
    sizes |= {"num_experts": 3, "num_experts_per_tok": 3, "intermediate_size": 256, "tie_word_embeddings": False}
    plain, file = checkpoints.build("qwen3-moe", tmp_path / "plain", **sizes), tmp_path / "model.gguf"
    ends = ("--token-embedding-type", kind, "--output-tensor-type", kind)
    extras.run(extras.program("llama-quantize"), *ends, write_gguf(plain, tmp_path / "whole.gguf"), file, mix)
    assert kind in quantised.copy_dequantised(file, plain)
    found, backend = error(file, "qwen3-moe", logits_of(plain), tokenizer=str(plain))
    assert (backend.name, backend.precision) == ("native", mix.removesuffix("_MOE"))
    assert found < 0.05
    assert backend.weight_bytes < 1.04 * file.stat().st_size


def test_mxfp4_tensors_are_found_by_their_matrixs_name_and_damage_is_named(tmp_path):
    blocks, scales = torch.full((2, 6, 3, 16), 0xA3).byte(), torch.full((2, 6, 3), 129).byte()
    tensors = {"whole_blocks": blocks, "whole_scales": scales, "lone_blocks": blocks.clone()}
    tensors |= {"short_blocks": blocks.clone(), "short_scales": scales[1:].clone()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}')
    checkpoint = Checkpoint(tmp_path)
    assert (checkpoint.quantisation, checkpoint.stored("whole").encoding) == ("MXFP4", "MXFP4")
    assert torch.equal(checkpoint.tensor("whole"), torch.tensor([6.0, -4.0]).repeat(12, 48))
    for name, message in {"lone": "no tensor lone_scales", "short": "tensors of short do not fit"}.items():
        with pytest.raises(ModelError, match=message):
            checkpoint.stored(name)
    checkpoints.edit_config(tmp_path, model_type="llama")
    assert Checkpoint(tmp_path).quantisation is None


@pytest.mark.parametrize(("kind", "number_type"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_a_file_of_floats_is_not_a_quantised_one(tiny, tmp_path, kind, number_type):
    file = write_gguf(tiny("qwen2"), tmp_path / "model.gguf", kind)
    with LLM.from_pretrained(file, tokenizer=str(tiny("qwen2"))) as llm:
        stored = llm.import_model()
        assert (llm.backend.precision, stored.info.labels["tabstop_format"]) == ("float16", "1")
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.equal(
        Checkpoint(Path(stored.path)).tensor(name), Checkpoint(tiny("qwen2")).tensor(name).to(number_type)
    )


def test_importing_a_tag_of_format_1_upgrades_it_and_leaves_it_whole(mixed, tmp_path, caplog):
    file, plain = shutil.copy(mixed[0], tmp_path / "Old-Q4_K_M.gguf"), mixed[1]
    folder = shutil.copytree(plain, tmp_path / "dequantised")
    checkpoints.edit_config(folder, tabstop_precision="int8")
    old = LLM.for_model(folder).import_model()
    description = Path(old.path, "model.yaml")
    description.write_text(
        description.read_text().replace(f"source: {folder}", f"source: {file}\n  tokenizer: {plain}")
    )
    before = reply(str(old.tag))
    assert before == reply(plain, precision="int8")

    new = LLM.for_model(str(old.tag)).import_model(refresh=True)
    assert new.info.labels["tabstop_format"] == "2"
    assert reply(str(new.tag)) == reply(file, tokenizer=str(plain))
    data = bytearray(Path(file).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 2000] = bytes(2000)
    Path(file).write_bytes(data)
    assert LLM.for_model(str(old.tag)).import_model(refresh=True).tag == old.tag
    assert "now holds another model" in caplog.text
    Path(file).unlink()
    with caplog.at_level(logging.WARNING, "tabstop"):
        assert LLM.for_model(str(old.tag)).import_model(refresh=True).tag == old.tag
    assert "no such file" in caplog.text
    assert reply(str(old.tag)) == before


def test_qwen3_coder_30b_at_q4_k_m_fits_in_22_gib():
    layers, width, experts, mlp_width, queries, keys, vocabulary = 48, 2048, 128, 768, 4096, 512, 151936

    def size(kind, outputs, inputs):
        """With the bias that every panel has."""
        return outputs // LANES * formats.EXACT[kind].panel_bytes(inputs) + 4 * outputs

    total = size("Q6_K", vocabulary, width)
    for layer in range(layers):
        wide = "Q6_K" if layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2 else "Q4_K"
        total += size("Q4_K", queries + keys, width) + size(wide, keys, width) + size("Q4_K", width, queries)
        total += experts * (4 * width + size("Q4_K", 2 * mlp_width, width) + size(wide, width, mlp_width))
    largest_default_cache, python_and_buffers = 2 << 30, 1 << 30
    assert 17 << 30 < total < (22 << 30) - largest_default_cache - python_and_buffers


# GPTQ


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-biased", {}),
        ("llama-biased", {"desc_act": True, "group_size": 64}),
        ("qwen2", {"sym": True, "group_size": -1}),
        ("qwen2", {"checkpoint_format": "gptq_v2", "group_size": 128}),
        ("qwen2", {"bits": 8, "sym": True, "desc_act": True}),
        ("qwen3-moe", {"desc_act": True}),
    ],
    ids=str,
)
def test_gptq_runs_natively(tmp_path, name, options):
    source = checkpoints.build(name, tmp_path / "source", **quantised.GPTQ_SIZES)
    folder, plain = quantised.write_gptq(source, tmp_path, **options)
    expected = logits_of(plain)
    found, backend = error(folder, name, expected)
    assert (backend.name, backend.precision) == ("native", f"GPTQ-Int{options.get('bits', 4)}")
    assert found < (0.002 if "bits" in options else 0.04)
    assert error(folder, name, expected, precision="float32")[0] < 1e-5


def test_gptq_settings_may_stand_in_their_own_file_and_damage_is_named(tmp_path):
    folder, _ = quantised.write_gptq(checkpoints.build("qwen2", tmp_path / "source", **quantised.GPTQ_SIZES), tmp_path)
    expected, config = reply(folder), json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": false}')
    assert reply(folder) == expected

    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors["model.layers.1.mlp.up_proj.g_idx"][5] = 99
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"GPTQ tensors of model\.layers\.1\.mlp\.up_proj do not fit"):
        reply(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"desc_act": True}, "act-order, but has no tensor"),
        ({"group_size": None}, "quantised checkpoint"),
        ({"bits": 3}, "quantised checkpoint"),
    ],
    ids=str,
)
def test_gptq_that_would_be_misread_is_refused(tmp_path, changes, message):
    folder, _ = quantised.write_gptq(checkpoints.build("qwen2", tmp_path / "source", **quantised.GPTQ_SIZES), tmp_path)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file(
        {key: each for key, each in tensors.items() if "g_idx" not in key}, folder / "model.safetensors"
    )
    checkpoints.edit_config(folder, quantization_config=None)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32} | changes))
    with pytest.raises(ModelError, match=message):
        reply(folder, backend="native")


@pytest.mark.parametrize("text", ["", '{"bits": 4}'])
def test_gptq_settings_that_are_left_over_beside_floats_mean_nothing(tiny, tmp_path, text):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    (folder / "quantize_config.json").write_text(text)
    assert reply(folder) == reply(tiny("qwen2"))


def test_what_a_family_dequantises_itself_takes_no_more_than_int8(mixed):
    class Own(Qwen2):
        def read_layer(self, checkpoint, shape, index):
            up = Linear(checkpoint.tensor(f"model.layers.{index}.mlp.up_proj.weight"))
            return attrs.evolve(super().read_layer(checkpoint, shape, index), up=up)

    file, plain = mixed
    with Own(file, tokenizer=str(plain)) as own, Qwen2(file, tokenizer=str(plain)) as built_in:
        assert 0 < own.backend.weight_bytes - built_in.backend.weight_bytes < 0.55 * 3 * 256 * 512


# The quality gates


def divergence(source, oracle, **settings):
    with LLM.from_pretrained(source, **settings) as llm:
        ids = llm.tokenizer.encode(Path(argparse.__file__).read_text()[9000:14000])[:700]
        ours, size = all_logits(llm.backend, ids).double().log_softmax(-1), llm.backend.weight_bytes
    with torch.inference_mode():
        exact = oracle(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    found = float((exact.exp() * (exact - ours)).sum(-1).mean())
    agreement = float((exact.argmax(-1) == ours.argmax(-1)).float().mean())
    print(f"{Path(source).name} {settings}: mean KL {found:.1e}, same top token {agreement:.1%}, {size / 1e6:.1f} MB")
    return found, size


def dequantised_by_transformers(file):
    """Also returns the types of the file's tensors. Left alone, transformers spends most of its time on repeats."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "memmap", lambda path, mode: np.fromfile(path, np.uint8))  # whose slices are much cheaper
        reader = gguf.GGUFReader(file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gguf, "GGUFReader", lambda _: reader)
        patch.setattr(gguf, "get_tensor_name_map", functools.cache(gguf.get_tensor_name_map))
        model = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    return model, {each.tensor_type.name for each in reader.tensors}


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "kind", "types"),
    [
        # Most of SmolLM2's rows are not whole blocks of 256, so its files hold the older types too.
        (SMOLLM2, "Q4_0", "Q4_0"),
        (SMOLLM2, "Q4_K_M", "Q4_K Q5_0 Q6_K Q8_0"),
        (SMOLLM2, "Q5_K_M", "Q5_K Q5_1 Q6_K Q8_0"),
        (SMOLLM2, "Q8_0", "Q8_0"),
        (SMOLLM2, "IQ4_XS", "IQ4_XS IQ4_NL"),
        (GPT2, "Q4_K_M", "Q4_K Q6_K"),
        (GPT2, "IQ4_XS", "IQ4_XS"),
        (GPT2, "Q3_K_M", "Q3_K"),
        (GPT2, "Q2_K", "Q2_K"),
    ],
)
def test_each_file_is_close_to_transformers_on_its_dequantised_weights(source, kind, types):
    oracle, held = dequantised_by_transformers(file := models.gguf(source, kind))
    found, size = divergence(file, oracle)
    assert held >= set(types.split())
    assert found <= 5e-3
    assert size < 1.03 * file.stat().st_size or source == GPT2  # whose head stays in 16 bits


@pytest.mark.full
@pytest.mark.parametrize("source", [SMOLLM2, GPT2])
def test_int4_is_nearer_to_float32_than_a_q4_0_file(source):
    file, oracle = models.gguf(source, "Q4_0"), checkpoints.reference(source)
    (ours, size), (theirs, _) = divergence(source, oracle, precision="int4"), divergence(file, oracle)
    assert ours < theirs
    assert size <= 1.1 * file.stat().st_size or source == GPT2  # whose head stays in 16 bits
