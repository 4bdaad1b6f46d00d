"""Build stand-in checkpoints: trained weights in the architecture of a code model.

    python -m tests.support.standins starcoder DIR    GPT-2's weights as GPTBigCode, with StarCoder's markers
    python -m tests.support.standins qwen-coder DIR   SmolLM2-135M-Instruct's as Qwen2, with Qwen's markers

Each gives its source's logits, so it writes real text. Neither was trained to fill in the
middle: they show that a path works and how fast it is, never how good an infill is.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(source: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def read_tokenizer(source: str) -> str:
    return Path(hf_hub_download(source, "tokenizer.json")).read_text(encoding="utf-8")


def starcoder_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_str(read_tokenizer(GPT2))
    tokenizer.add_special_tokens(["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>"])
    return tokenizer


def starcoder() -> tuple[Any, Any, Tokenizer]:
    source, tokenizer = load(GPT2), starcoder_tokenizer()
    heads = source.config.n_head
    weights = {}
    for name, tensor in source.state_dict().items():
        if ".h." in name and tensor.ndim == 2:
            tensor = tensor.T
        if ".c_attn." in name:  # all-Q, all-K, all-V becomes Q, K, V per head
            tensor = tensor.unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)
        if name in ("transformer.wte.weight", "lm_head.weight"):  # markers get the mean row
            tensor = torch.cat([tensor, tensor.mean(0).expand(4, -1)])
        weights[name] = tensor
    config = transformers.GPTBigCodeConfig(
        vocab_size=tokenizer.get_vocab_size(), multi_query=False, activation_function="gelu_new"
    )
    model = transformers.GPTBigCodeForCausalLM(config)
    model.load_state_dict(weights)
    return source, model, tokenizer


def qwen_coder_tokenizer() -> Tokenizer:
    tokenizer_json = read_tokenizer(SMOL)
    for unused, marker in (
        ("<issue_start>", "<|fim_prefix|>"),
        ("<issue_comment>", "<|fim_middle|>"),
        ("<issue_closed>", "<|fim_suffix|>"),
        ("<repo_name>", "<|repo_name|>"),
        ("<file_sep>", "<|file_sep|>"),
    ):
        tokenizer_json = tokenizer_json.replace(json.dumps(unused), json.dumps(marker))
    return Tokenizer.from_str(tokenizer_json)


def qwen_coder() -> tuple[Any, Any, Tokenizer]:
    source = load(SMOL)
    shared = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
        "num_key_value_heads max_position_embeddings rms_norm_eps rope_parameters tie_word_embeddings"
    )
    settings = {key: getattr(source.config, key) for key in shared.split()}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(bos_token_id=0, eos_token_id=0, **settings))
    zero_biases = {name: torch.zeros_like(t) for name, t in model.state_dict().items() if name.endswith(".bias")}
    model.load_state_dict(source.state_dict() | zero_biases)
    return source, model, qwen_coder_tokenizer()


def build(kind: str, folder: str | Path) -> None:
    source, model, tokenizer = BUILDERS[kind]()
    ids = torch.tensor([tokenizer.encode("def add(a, b):\n    return").ids])
    with torch.inference_mode():
        expected = source.eval()(ids).logits
        torch.testing.assert_close(model.eval()(ids).logits[..., : expected.shape[-1]], expected, atol=1e-3, rtol=0)
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|endoftext|>", eos_token="<|endoftext|>"
    ).save_pretrained(folder)


BUILDERS = {"starcoder": starcoder, "qwen-coder": qwen_coder}

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in BUILDERS:
        sys.exit(__doc__)
    build(*sys.argv[1:])
