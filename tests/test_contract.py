"""What every family must do, checked against transformers."""

import argparse
import json
import shutil
import statistics
from pathlib import Path

import attrs
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import llms
from configs.errors import ModelError
from llms import LLM
from llms.backends.decoder import Linear
from tests.conftest import GPT2, SMOLLM2
from tests.support import checkpoints, models
from tests.support.checkpoints import IDS
from tests.support.engines import all_logits


@pytest.mark.parametrize("name", checkpoints.DECODERS)
def test_family_is_recognised_and_matches_transformers(tiny, name):
    reference = checkpoints.reference(tiny(name))
    with LLM.from_pretrained(tiny(name), precision="float32") as llm:
        assert type(llm) is getattr(llms, checkpoints.RECIPES[name][0])
        assert (llm.backend.name == "native") == (name in checkpoints.NATIVE)
        assert bool(llm.backend.page_count) == (name not in checkpoints.UNPAGED)
        events = llm.stream(IDS[:9], max_tokens=12, temperature=0, ignore_eos=True, logprobs=0)
        tokens = [token for event in events for token in event.tokens]
        logits, real = all_logits(llm.backend, IDS), llm.tokenizer.size
    torch.testing.assert_close(logits, reference(torch.tensor([IDS])).logits[0], atol=1e-4, rtol=0)

    written = [token.id for token in tokens]
    expected = reference(torch.tensor([IDS[:9] + written])).logits[0, 8:-1, :real].log_softmax(-1)
    assert written == expected.argmax(-1).tolist()
    assert [token.logprob for token in tokens] == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_gemma_whose_config_says_gelu_gets_the_tanh_form(tiny, tmp_path, backend):
    folder = shutil.copytree(tiny("gemma"), tmp_path / "first-gemma")
    checkpoints.edit_config(folder, hidden_act="gelu")
    reference = checkpoints.reference(tiny("gemma"))
    assert reference.config.hidden_act == "gelu_pytorch_tanh"
    with LLM.from_pretrained(folder, precision="float32", backend=backend) as llm:
        logits = all_logits(llm.backend, IDS)
    torch.testing.assert_close(logits, reference(torch.tensor([IDS])).logits[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 0.002), ("int8", 0.04), ("int4", 0.45)])
@pytest.mark.parametrize("name", ["starcoder", "gptj", "llama", "qwen3-many-experts"])
def test_narrow_precisions_stay_close_and_ignore_chunks_and_threads(tiny, name, precision, tolerance):
    expected = checkpoints.reference(tiny(name))(torch.tensor([IDS])).logits[0]
    results = []
    for threads, chunk in ((1, 96), (3, 1), (2, 7)):
        with LLM.from_pretrained(tiny(name), precision=precision, threads=threads) as llm:
            results.append(all_logits(llm.backend, IDS, chunk))
    assert 0 < checkpoints.relative_error(name, results[0], expected) < tolerance
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


def divergence_from(exact, logits):
    exact, ours = exact.double().log_softmax(-1), logits.double().log_softmax(-1)
    return float(exact.exp() @ (exact - ours))


@pytest.mark.parametrize(
    "source",
    [
        GPT2,
        pytest.param(SMOLLM2, marks=pytest.mark.full),
        pytest.param("starcoder", marks=pytest.mark.full),
        pytest.param("qwen-coder", marks=pytest.mark.full),
    ],
)
def test_quality_gate(source, monkeypatch):
    monkeypatch.delenv("TABSTOP_THREADS")  # as users run it
    source = source if "/" in source else models.standin(source)
    exact = None
    for precision, most_divergence, least_agreement in (("float16", 1e-5, 0.995), ("int8", 3e-3, 0.97)):
        with LLM.from_pretrained(source, precision=precision) as llm:
            ids = llm.tokenizer.encode(Path(argparse.__file__).read_text()[9000:14000])[:700]
            ours = all_logits(llm.backend, ids)
        if exact is None:
            exact = checkpoints.reference(source)(torch.tensor([ids])).logits[0]
        divergence = statistics.fmean(map(divergence_from, exact, ours))  # by rows, which stay in the processor's cache
        agreement = float((exact.argmax(-1) == ours.argmax(-1)).float().mean())
        print(f"{source} at {precision}: mean KL {divergence:.1e}, same top token {agreement:.1%}")
        assert len(ids) == 700
        assert divergence <= most_divergence
        assert agreement >= least_agreement


def test_older_configs_spell_rotary_settings_differently(tiny, tmp_path):
    folder = checkpoints.build("llama", tmp_path / "old")
    checkpoints.edit_config(
        folder, rope_parameters=None, rope_theta=1e5, rope_scaling={"type": "linear", "factor": 4.0}
    )
    with LLM.from_pretrained(folder) as old, LLM.from_pretrained(tiny("llama")) as new:
        assert torch.equal(all_logits(old.backend, IDS), all_logits(new.backend, IDS))


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral"])
def test_experts_may_be_saved_as_transformers_holds_them(tiny, tmp_path, name):
    folder, reference = shutil.copytree(tiny(name), tmp_path / "stacked"), checkpoints.reference(tiny(name))
    assert any(key.endswith("gate_up_proj") for key in reference.state_dict())
    safetensors.torch.save_file(reference.state_dict(), folder / "model.safetensors")
    assert checkpoints.reply(folder, backend="native") == checkpoints.reply(tiny(name))


def test_a_layer_may_have_its_own_rope_and_heads(tmp_path):
    """SmolLM3 is a Llama that leaves RoPE out of some layers. Heads whose outputs are zeroed may as well be absent."""
    folder = checkpoints.build("llama-biased", tmp_path / "model", attention_bias=False, num_hidden_layers=3)
    config = transformers.SmolLM3Config.from_pretrained(folder, no_rope_layers=[1, 0, 1], rope_theta=1e4)
    reference = transformers.SmolLM3ForCausalLM.from_pretrained(folder, config=config).requires_grad_(False)
    reference.model.layers[0].self_attn.o_proj.weight[:, 30:] = 0

    class Uneven(llms.Llama):
        def read_mixer(self, config, shape, index):
            return attrs.evolve(shape.mixer, **[{"heads": 3, "key_heads": 1}, {"rotary": None}, {}][index])

        def read_layer(self, checkpoint, shape, index):
            layer = super().read_layer(checkpoint, shape, index)
            halves = {name: Linear(getattr(layer, name).weight.chunk(2)[0]) for name in ("query", "key", "value")}
            return layer if index else attrs.evolve(layer, **halves, output=Linear(layer.output.weight[:, :30]))

    with Uneven(folder, precision="float32", backend="native") as llm:
        expected = reference(torch.tensor([IDS])).logits[0]
        torch.testing.assert_close(all_logits(llm.backend, IDS), expected, atol=1e-4, rtol=0)


def test_a_family_refuses_another_familys_checkpoint(tiny):
    with pytest.raises(ModelError, match="GPTJ cannot run a model of the type 'llama'"):
        llms.GPTJ.from_pretrained(tiny("llama"))


def test_older_gemma_3_configs_have_keys_for_each_type_of_layer(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma3"), tmp_path / "old")
    older = {"rope_theta": 1e5, "rope_local_base_freq": 300.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    checkpoints.edit_config(folder, rope_parameters=None, layer_types=None, sliding_window_pattern=2, **older)
    with LLM.from_pretrained(folder) as old, LLM.from_pretrained(tiny("gemma3")) as new:
        assert old.backend.name == "native"
        assert torch.equal(all_logits(old.backend, IDS), all_logits(new.backend, IDS))


def test_published_gemma_4_configs_name_the_global_heads_once(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma4"), tmp_path / "published")
    config = json.loads((folder / "config.json").read_text())
    del config["per_layer_config"]
    (folder / "config.json").write_text(json.dumps(config | {"global_head_dim": 40, "num_global_key_value_heads": 1}))
    assert checkpoints.reply(folder, backend="native") == checkpoints.reply(tiny("gemma4"))


def test_gpt_oss_runs_from_its_mxfp4_experts(tmp_path):
    folder = checkpoints.build("gpt-oss", tmp_path / "model", hidden_size=96, intermediate_size=64)
    reference, tensors = checkpoints.reference(folder), safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        reference.get_parameter(name)[:] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    checkpoints.edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    with LLM.from_pretrained(folder) as llm:
        assert (llm.backend.name, llm.backend.precision) == ("native", "MXFP4")
        logits = all_logits(llm.backend, IDS)
    assert checkpoints.relative_error("gpt-oss", logits, reference(torch.tensor([IDS])).logits[0]) < 0.03


@pytest.mark.parametrize("damage", [{"layer_types": ["sliding_attention"]}, {"sliding_window": -1}])
def test_windows_that_make_no_sense_are_refused(tiny, tmp_path, damage):
    checkpoints.edit_config(folder := shutil.copytree(tiny("gpt-oss"), tmp_path / "damaged"), **damage)
    with pytest.raises(ModelError, match="config"):
        LLM.from_pretrained(folder)
