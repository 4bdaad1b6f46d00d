"""Writes a checkpoint as GGUF, so that llama.cpp runs the same weights.

    python -m tests.support.to_gguf HuggingFaceTB/SmolLM2-135M-Instruct smol-q8.gguf Q8_0

Tensors are named by the gguf package's own table. Only GPT-2's and SmolLM2's tokenizers are written rightly.
"""

import collections
import json
import re
import sys
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
import numpy as np
import safetensors.torch
import torch
import transformers

from tests.support import hybrids, windowed

_ARCHITECTURES = {"qwen3_moe": "qwen3moe", "mixtral": "llama", "gpt_bigcode": "starcoder"}
_HYBRIDS = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "qwen3_next": "qwen3next"}
_ARCHITECTURES |= _HYBRIDS | windowed.ARCHITECTURES


def write_tokenizer(writer: Any, tokenizer: Any, config: Any, pre_tokenizer: str) -> None:
    vocab_size = config.vocab_size
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    special = {token["id"] for token in spec["added_tokens"] if token["special"]}
    by_id = {index: text for text, index in tokenizer.get_vocab().items()}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([by_id.get(i, f"[PAD{i}]") for i in range(vocab_size)])
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in range(vocab_size)])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def interleave_rotary_halves(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """transformers rotates the two halves of a head; llama.cpp rotates neighbouring pairs."""
    return torch.unflatten(weight, 0, (heads, 2, -1)).transpose(1, 2).reshape(weight.shape)


def write_shape(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers + getattr(config, "mtp_num_hidden_layers", 0))
    if hasattr(config, "mtp_num_hidden_layers"):
        writer.add_nextn_predict_layers(config.mtp_num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    mlp_width = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", 0) or 4 * config.hidden_size
    writer.add_feed_forward_length(mlp_width)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(getattr(config, "num_key_value_heads", config.num_attention_heads))
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(getattr(config, "rms_norm_eps", 1e-6))
    if rope := getattr(config, "rope_parameters", None):
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] != "default":
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if hasattr(config, "num_experts"):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if hasattr(config, "num_experts") and hasattr(config, "moe_intermediate_size"):
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.model_type in _HYBRIDS:
        hybrids.write_shape(writer, config)


def renamed_tensors(folder: Path, config: Any, architecture: str, fused: bool) -> dict[str, torch.Tensor]:
    if config.model_type in windowed.ARCHITECTURES:
        return windowed.as_llama_cpp_holds(transformers.AutoModelForCausalLM.from_pretrained(folder))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers + 1)
    if hasattr(config, "mtp_num_hidden_layers"):  # the package has these names only for other architectures
        names.mapping = (
            gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, config.num_hidden_layers + 1).mapping | names.mapping
        )
    saved = collections.ChainMap(*map(safetensors.torch.load_file, folder.glob("*.safetensors")))
    saved = hybrids.as_llama_cpp_holds(saved, config) if config.model_type in _HYBRIDS else saved
    found = collections.defaultdict(list)
    for name in sorted(saved, key=lambda name: [int(number) for number in re.findall(r"\d+", name)]):
        tensor = saved[name]
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            tensor = interleave_rotary_halves(tensor, heads)
        if architecture == "gpt2" and "h." in name and tensor.ndim == 2:
            tensor = tensor.T
        if architecture == "gemma" and name.endswith("norm.weight"):
            tensor = tensor + 1
        if not name.endswith(".attn.bias"):  # GPT-2's saved mask
            target = names.get_name(re.sub(r"experts\.\d+", "experts", name), try_suffixes=(".weight", ".bias"))
            found[target].append(tensor)
    tensors = {name: torch.stack(each) if "_exps" in name else each[0] for name, each in found.items()}
    for name in [name for name in tensors if fused and ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = torch.cat(parts)
    return hybrids.fused(tensors) if fused else tensors


def write_gguf(
    folder: Path,
    path: Path,
    kind: str = "F32",
    architecture: str | None = None,
    *,
    with_tokenizer: bool = False,
    fused: bool = False,
    split_max_tensors: int = 0,
) -> Path:
    """`kind` is one that the gguf package can write. The K types need llama-quantize."""
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = architecture or _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split_max_tensors)
    (windowed.write_shape if config.model_type in windowed.ARCHITECTURES else write_shape)(writer, config)
    if with_tokenizer:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        write_tokenizer(writer, tokenizer, config, "gpt-2" if architecture == "gpt2" else "smollm")
    tensors = renamed_tensors(folder, config, architecture, fused)
    for name in list(tensors):
        tensor = tensors.pop(name)
        stays_wide = (
            tensor.ndim == 1
            or name.endswith(".bias")
            or "position_embd" in name
            or "conv1d" in name
            or "ffn_gate_inp" in name
        )
        own_kind = gguf.GGMLQuantizationType["F32" if stays_wide else kind]
        values = np.ascontiguousarray((tensor.half() if own_kind.name == "F16" else tensor.float()).numpy())
        writer.add_tensor(name, gguf.quantize(values, own_kind), raw_dtype=own_kind)
    finish(writer)
    return path


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(source: str, target: str, kind: str = "F16") -> None:
    wanted = ["*.json", "model.safetensors"]
    folder = source if Path(source).is_dir() else huggingface_hub.snapshot_download(source, allow_patterns=wanted)
    write_gguf(Path(folder), Path(target), kind, with_tokenizer=True)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    convert(*sys.argv[1:])
