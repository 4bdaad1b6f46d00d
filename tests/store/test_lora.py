"""PEFT's LoRA, merged on import."""

import shutil

import peft
import pytest
import torch

from configs.errors import ModelError
from llms import LLM
from tests.support import checkpoints
from tests.support import vocabularies as v
from tests.support.checkpoints import IDS
from tests.support.engines import all_logits


def train_adapter(base, folder, rows=None, **settings):
    torch.manual_seed(1)
    model = checkpoints.reference(base)
    model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **settings)).eval()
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


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["llama-biased", "qwen2"], ids=["own head", "tied head"])
@pytest.mark.parametrize("trained_whole", [["embed_tokens", "lm_head"], ["lm_head"], None])
def test_a_lora_with_new_tokens_matches_peft(tiny, tmp_path, name, trained_whole):
    tokenizer = v.Tokenizer.from_file(str(tiny(name) / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<new_{number}>" for number in range(8)])
    rows = tokenizer.get_vocab_size()
    model = train_adapter(tiny(name), tmp_path, rows, target_modules=["q_proj"], modules_to_save=trained_whole)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ids = [*IDS[:20], rows - 1, *IDS[:5]]
    with LLM.from_pretrained(tmp_path, precision="float32") as llm:
        assert llm.tokenizer.added_id("<new_7>") == rows - 1
        torch.testing.assert_close(
            all_logits(llm.backend, ids), model(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0
        )
