"""Files that people already have: GGUF, and PEFT's LoRA."""

import json
import shutil

import gguf
import peft
import pytest
import torch

from configs.errors import ModelError
from llms import LLM
from llms.store import gguf_tokenizer
from llms.store.checkpoint import Checkpoint
from llms.text.tokenizer import Tokenizer
from tests.conftest import SMOLLM2
from tests.support import checkpoints, extras, to_gguf
from tests.support import vocabularies as v
from tests.support.checkpoints import IDS
from tests.support.engines import all_logits
from tests.support.http import serving

TEXT = v.SAMPLE + "x = 12345 + 0.5  # grün 😀 中文\r\n\tdon't\n\n\n"


def write_gguf(folder, path, architecture):
    """Names tensors by the gguf package's own table."""
    checkpoint, writer = Checkpoint(folder), gguf.GGUFWriter(path, architecture)
    config = checkpoints.reference(folder).config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", None) or config.n_inner)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(key_heads := getattr(config, "num_key_value_heads", 1))
    writer.add_key_length(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-6)
    if rope := getattr(config, "rope_parameters", None):
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name in checkpoint.names:
        tensor = checkpoint.tensor(name)
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            tensor = to_gguf.interleave_rotary_halves(tensor, config.num_attention_heads if "q_" in name else key_heads)
        if architecture == "gpt2" and ".h." in name:
            tensor = tensor.t()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("llama", "llama"),
        ("llama-biased", "llama"),
        ("qwen2", "qwen2"),
        ("gpt2", "gpt2"),
        ("starcoder", "starcoder"),
        ("starcoder2", "starcoder2"),
    ],
)
def test_each_architecture_gives_its_originals_logits(tiny, tmp_path, name, architecture):
    blob = write_gguf(tiny(name), tmp_path / f"sha256-{name}", architecture)
    expected = checkpoints.reference(tiny(name))(torch.tensor([IDS[:30]])).logits[0]
    with LLM.from_pretrained(blob, tokenizer=str(tiny(name)), precision="float32") as llm:
        assert (all_logits(llm.backend, IDS[:30]) - expected).norm() / expected.norm() < 0.003


def test_a_gguf_file_that_cannot_be_read_gets_one_sentence(tiny, tmp_path):
    whole = write_gguf(tiny("gpt2"), tmp_path / "whole.gguf", "gpt2")
    (tmp_path / "short.gguf").write_bytes(whole.read_bytes()[:5000])
    (tmp_path / "text.gguf").write_text("not one")
    write_gguf(tiny("qwen2"), tmp_path / "other.gguf", "gemma")
    for name, message in {
        "whole": "has no tokenizer",
        "short": "cut short",
        "text": "not a GGUF file",
        "other": "not 'gemma'",
    }.items():
        with pytest.raises(ModelError, match=message):
            LLM.from_pretrained(tmp_path / f"{name}.gguf")


def rebuilt(original, folder, **metadata):
    spec = json.loads(original.to_str())
    tokens = sorted(vocabulary := original.get_vocab(), key=vocabulary.get)
    kinds = {token["content"]: 3 if token["special"] else 4 for token in spec["added_tokens"]}
    metadata |= {
        "tokens": [*tokens, "[PAD1]"],
        "token_type": [*(kinds.get(token, 1) for token in tokens), 5],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"]["merges"]],
        "scores": [-index for index in range(len(tokens) + 1)],
    }
    gguf_tokenizer.write_tokenizer({f"tokenizer.ggml.{key}": value for key, value in metadata.items()}, folder)
    return Tokenizer(Checkpoint(folder).tokenizer_spec, Checkpoint(folder).tokenizer_config)


@pytest.mark.parametrize(
    ("name", "split"), [("starcoder2", "starcoder"), ("qwen2.5-coder", "qwen2"), ("deepseek-coder", "deepseek-coder")]
)
def test_a_rebuilt_tokenizer_gives_the_real_ones_ids(tmp_path, name, split):
    original = v.Tokenizer.from_file(str(v.outside_data(f"tokenizers/{name}/tokenizer.json")))
    tokenizer = rebuilt(original, tmp_path, model="gpt2", pre=split)
    assert (tokenizer.encode(TEXT), tokenizer.size) == (original.encode(TEXT).ids, original.get_vocab_size())


def test_a_rebuilt_sentencepiece_tokenizer_gives_the_same_ids(tmp_path):
    tokenizer = rebuilt(v.sentencepiece(), tmp_path, model="llama", bos_token_id=1)
    assert tokenizer.start_ids + tokenizer.encode(TEXT) == v.sentencepiece().encode(TEXT).ids


@pytest.mark.full
@pytest.mark.parametrize(("kind", "tolerance"), [("Q8_0", 0.05), ("Q4_K_M", 0.3)])
def test_smollm2_serves_from_gguf(tmp_path, kind, tolerance):
    path = tmp_path / f"smol-{kind}.gguf"
    if kind == "Q8_0":
        to_gguf.convert(SMOLLM2, str(path), kind)
    else:
        program = extras.program("llama-quantize")
        to_gguf.convert(SMOLLM2, str(tmp_path / "wide.gguf"))
        extras.run(program, tmp_path / "wide.gguf", path, kind)
    request = {"prompt": TEXT, "echo": True, "logprobs": 0, "max_tokens": 0}
    with LLM.from_pretrained(SMOLLM2) as original, serving(original) as client:
        expected = client.complete(**request)["logprobs"]
    with LLM.from_pretrained(path) as llm, serving(llm) as client:
        assert (llm.backend.name, llm.backend.precision) == ("native", "int8")
        found = client.complete(**request)["logprobs"]
        assert "return" in client.complete(prompt="def add(a, b):\n")["text"]
    assert found["tokens"] == expected["tokens"]
    assert (
        torch.tensor(found["token_logprobs"][1:]) - torch.tensor(expected["token_logprobs"][1:])
    ).abs().mean() < tolerance


def train_adapter(base, folder, **settings):
    torch.manual_seed(1)
    model = peft.get_peft_model(checkpoints.reference(base), peft.LoraConfig(r=3, lora_alpha=5, **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    return model.requires_grad_(False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        (
            "llama",
            {
                "target_modules": "all-linear",
                "use_rslora": True,
                "rank_pattern": {"k_proj": 2},
                "alpha_pattern": {"v_proj": 9},
            },
        ),
        ("llama-biased", {"target_modules": ["q_proj", "down_proj"], "use_dora": True, "bias": "all"}),
        ("qwen2", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("qwen2", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        ("neox", {"target_modules": ["query_key_value"]}),
    ],
)
def test_a_merged_lora_matches_peft(tiny, tmp_path, name, settings):
    expected = train_adapter(tiny(name), tmp_path, **settings)(torch.tensor([IDS])).logits[0]
    assert (expected - checkpoints.reference(tiny(name))(torch.tensor([IDS])).logits[0]).abs().max() > 0.01
    with LLM.from_pretrained(tmp_path, precision="float32") as llm:
        torch.testing.assert_close(all_logits(llm.backend, IDS), expected, atol=1e-4, rtol=0)


def test_a_loras_base_can_be_replaced_and_must_fit(tiny, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "moved")
    train_adapter(base, tmp_path / "lora", target_modules=["q_proj"])
    shutil.rmtree(base)
    with pytest.raises(ModelError, match="--base-model"):
        LLM.from_pretrained(tmp_path / "lora")
    for wrong in ("qwen2", "gpt2"):
        with pytest.raises(ModelError, match="does not fit"):
            LLM.from_pretrained(tmp_path / "lora", base_model=str(tiny(wrong)))
    with LLM.from_pretrained(tmp_path / "lora", base_model=str(tiny("llama"))) as llm:
        assert llm.name == "lora"
