"""Random weights in the shapes of real code models."""

import sys
from pathlib import Path
from typing import Any

from tests.support.models import built_once, run_module, standin

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_SHAPES: dict[str, dict[str, Any]] = {
    "qwen-0.5b": {
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "qwen-1.5b": {
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    # Qwen3-Coder-30B-A3B's 8 of 128 experts, with half its width and 14 of its 48 layers.
    "qwen-moe-3b": {
        "model_type": "qwen3_moe",
        "hidden_size": 1024,
        "moe_intermediate_size": 512,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 14,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    # Three layers in four are delta nets.
    "qwen3.5-2b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_value_heads": 16,
        "vocab_size": 248320,
        "tie_word_embeddings": True,
    },
    "qwen-7b": {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
    },
}


def random_model(shape: str) -> Path:
    return built_once(shape, lambda folder: run_module("benchmarks.models", shape, folder))


def qwen_config(shape: str) -> Any:
    import transformers

    return transformers.AutoConfig.for_model(
        **{"model_type": "qwen2"} | QWEN_SHAPES[shape], bos_token_id=0, eos_token_id=0
    )


def _build_random(shape: str, folder: str) -> None:
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(standin("qwen-coder"))
    config: Any
    if shape == "gptj-1b":
        config = transformers.GPTJConfig(n_embd=2048, n_layer=16, n_head=16, bos_token_id=0, eos_token_id=0)
    elif shape == "smollm2-135m":
        config = transformers.AutoConfig.from_pretrained(SMOLLM2)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2)
    else:
        config = qwen_config(shape)
        # Real tokens for every row, so that both servers sample over the whole of Qwen's vocabulary.
        tokenizer = _with_more_tokens(tokenizer, config.vocab_size)
    torch.manual_seed(0)
    number_type = torch.float32 if shape == "gptj-1b" else torch.bfloat16  # as each is published
    transformers.AutoModelForCausalLM.from_config(config, dtype=number_type).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _with_more_tokens(tokenizer: Any, size: int) -> Any:
    import json

    import tokenizers

    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["model"]["vocab"] |= {f"Ġspare{token}": token for token in range(len(tokenizer), size)}
    grown = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return type(tokenizer)(tokenizer_object=grown, bos_token=tokenizer.bos_token, eos_token=tokenizer.eos_token)


if __name__ == "__main__":
    _build_random(*sys.argv[1:])
