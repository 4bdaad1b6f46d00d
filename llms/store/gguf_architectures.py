"""How each of llama.cpp's architectures maps onto transformers' config and tensor names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from configs.errors import ModelError

if TYPE_CHECKING:
    from torch import Tensor

Metadata = Mapping[str, Any]


@attrs.frozen
class Conversion:
    config: dict[str, Any]
    names: Mapping[str, str]
    """From GGUF's name to transformers', with `{}` for the layer."""
    rearrange: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor


def _in_layers(prefix: str, **names: str) -> dict[str, str]:
    return {ours: f"{prefix}.{{}}.{theirs}" for ours, theirs in names.items()}


_LLAMA_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"} | _in_layers(
    "model.layers",
    attn_norm="input_layernorm",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_q_norm="self_attn.q_norm",
    attn_k_norm="self_attn.k_norm",
    attn_output="self_attn.o_proj",
    ffn_norm="post_attention_layernorm",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)
_GPT_NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
} | _in_layers(
    "transformer.h",
    attn_norm="ln_1",
    attn_qkv="attn.c_attn",
    attn_output="attn.c_proj",
    ffn_norm="ln_2",
    ffn_up="mlp.c_fc",
    ffn_down="mlp.c_proj",
)


def conversion_for(metadata: Metadata, tensors: Mapping[str, Any]) -> Conversion:
    architecture = metadata["general.architecture"]
    if architecture not in _LAYOUTS or metadata.get("expert_count"):
        kind = "mixtures of experts" if architecture in _LAYOUTS else repr(architecture)
        raise ModelError(f"tabstop reads GGUF files of {', '.join(_LAYOUTS)}, not {kind}; use the model's hub id.")
    return _LAYOUTS[architecture](metadata, tensors)


def _rotary_config(metadata: Metadata, tensors: Mapping[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", 10000.0)}
    factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear"))
    if factor and (kind := metadata.get("rope.scaling.type", "linear")) != "none":
        rope |= {"rope_type": kind, "factor": factor}
        if original := metadata.get("rope.scaling.original_context_length"):
            rope["original_max_position_embeddings"] = original
    if "rope_freqs.weight" in tensors:
        # Llama 3 stores its scaling as a table. Its releases differ only in the factor, which is the table's largest.
        bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
        rope |= {"rope_type": "llama3", "factor": float(tensors["rope_freqs.weight"].data.max()), **bands}
    heads = metadata["attention.head_count"]
    return {
        "model_type": metadata["general.architecture"],
        "hidden_size": metadata["embedding_length"],
        "intermediate_size": metadata["feed_forward_length"],
        "num_hidden_layers": metadata["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.get("attention.head_count_kv", heads),
        "head_dim": metadata.get("attention.key_length", metadata["embedding_length"] // heads),
        "max_position_embeddings": metadata["context_length"],
        "rope_parameters": rope,
    }


def _qwen(metadata: Metadata, tensors: Mapping[str, Any]) -> Conversion:
    epsilon = {"rms_norm_eps": metadata["attention.layer_norm_rms_epsilon"]}
    return Conversion(_rotary_config(metadata, tensors) | epsilon, _LLAMA_NAMES)


def _llama(metadata: Metadata, tensors: Mapping[str, Any]) -> Conversion:
    biases = {"attention_bias": "blk.0.attn_q.bias" in tensors, "mlp_bias": "blk.0.ffn_up.bias" in tensors}
    config = _qwen(metadata, tensors).config | biases

    def rearrange(kind: str, tensor: Tensor) -> Tensor:
        """llama.cpp puts each rotary pair side by side, and transformers a half apart."""
        if kind not in ("attn_q", "attn_k"):
            return tensor
        pairs = tensor.reshape(-1, config["head_dim"] // 2, 2, *tensor.shape[1:])
        return pairs.transpose(1, 2).reshape(tensor.shape)

    return Conversion(config, _LLAMA_NAMES, rearrange)


def _starcoder2(metadata: Metadata, tensors: Mapping[str, Any]) -> Conversion:
    # The file does not record the window. Every published size has this one.
    own = {"norm_epsilon": metadata["attention.layer_norm_epsilon"], "sliding_window": 4096}
    names = _LLAMA_NAMES | _in_layers("model.layers", ffn_up="mlp.c_fc", ffn_down="mlp.c_proj")
    return Conversion(_rotary_config(metadata, tensors) | own, names)


def _gpt_config(metadata: Metadata, model_type: str) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "n_embd": metadata["embedding_length"],
        "n_inner": metadata["feed_forward_length"],
        "n_layer": metadata["block_count"],
        "n_head": metadata["attention.head_count"],
        "n_positions": metadata["context_length"],
        "layer_norm_epsilon": metadata["attention.layer_norm_epsilon"],
    }


def _gpt2(metadata: Metadata, _: Mapping[str, Any]) -> Conversion:
    def rearrange(kind: str, tensor: Tensor) -> Tensor:
        return tensor.T if tensor.ndim == 2 and kind.startswith(("attn_", "ffn_")) else tensor

    return Conversion(_gpt_config(metadata, "gpt2"), _GPT_NAMES, rearrange)


def _starcoder(metadata: Metadata, _: Mapping[str, Any]) -> Conversion:
    return Conversion(_gpt_config(metadata, "gpt_bigcode") | {"multi_query": True}, _GPT_NAMES)


_LAYOUTS = {
    "llama": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "starcoder": _starcoder,
    "starcoder2": _starcoder2,
    "gpt2": _gpt2,
}
