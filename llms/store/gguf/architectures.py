"""How each of llama.cpp's architectures maps onto transformers' config and tensor names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from configs.errors import ModelError
from llms.store.gguf import windowed
from llms.store.gguf.conversion import Conversion, Metadata, fused_attention, in_layers
from llms.store.gguf.hybrids import hybrid_conversion

if TYPE_CHECKING:
    from torch import Tensor

_LLAMA_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"} | in_layers(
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
_QWEN_MIXTURE_NAMES = _LLAMA_NAMES | in_layers(
    "model.layers",
    ffn_gate_inp="mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
)
_MIXTRAL_NAMES = _LLAMA_NAMES | in_layers(
    "model.layers",
    ffn_gate_inp="block_sparse_moe.gate",
    **{f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.w{n}" for n, part in enumerate(("gate", "down", "up"), 1)},
)
_GPT_NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
} | in_layers(
    "transformer.h",
    attn_norm="ln_1",
    attn_qkv="attn.c_attn",
    attn_output="attn.c_proj",
    ffn_norm="ln_2",
    ffn_up="mlp.c_fc",
    ffn_down="mlp.c_proj",
)


def conversion_for(metadata: Metadata, tensors: Collection[str]) -> Conversion:
    architecture = metadata["general.architecture"]
    if architecture not in _LAYOUTS or (metadata.get("expert_count") and architecture not in _WITH_EXPERTS):
        kind = f"{architecture}'s mixtures of experts" if architecture in _LAYOUTS else repr(architecture)
        raise ModelError(f"tabstop reads GGUF files of {', '.join(_LAYOUTS)}, not {kind}; use the model's hub id.")
    if "prism.hadamard.version" in metadata:
        raise ModelError("This GGUF file's weights are rotated by a Hadamard transform, which tabstop cannot undo.")
    return _LAYOUTS[architecture](metadata, tensors)


def _rotary_config(metadata: Metadata) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", 10000.0)}
    factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear"))
    if factor and (kind := metadata.get("rope.scaling.type", "linear")) != "none":
        rope |= {"rope_type": kind, "factor": factor}
        if original := metadata.get("rope.scaling.original_context_length"):
            rope["original_max_position_embeddings"] = original
    if table := metadata.get("rope.table"):
        # Llama 3 stores its scaling as a table. Its releases differ only in the factor, which is the table's largest.
        bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
        rope |= {"rope_type": "llama3", "factor": max(table), **bands}
    heads = metadata["attention.head_count"]
    return {
        "model_type": metadata["general.architecture"],
        "hidden_size": metadata["embedding_length"],
        "intermediate_size": metadata.get("feed_forward_length") or metadata["expert_feed_forward_length"],
        "num_hidden_layers": metadata["block_count"] - metadata.get("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.get("attention.head_count_kv", heads),
        "head_dim": metadata.get("attention.key_length", metadata["embedding_length"] // heads),
        "max_position_embeddings": metadata["context_length"],
        "rope_parameters": rope,
    }


def _llama_like(metadata: Metadata, own: dict[str, Any], names: Mapping[str, str] = _LLAMA_NAMES) -> Conversion:
    config = _rotary_config(metadata) | own
    return Conversion(config, names, fused=fused_attention(config))


def _rms_epsilon(metadata: Metadata) -> dict[str, Any]:
    return {"rms_norm_eps": metadata["attention.layer_norm_rms_epsilon"]}


def _qwen(metadata: Metadata, _: Collection[str]) -> Conversion:
    return _llama_like(metadata, _rms_epsilon(metadata))


def _qwen3_moe(metadata: Metadata, _: Collection[str]) -> Conversion:
    own = {
        "model_type": "qwen3_moe",
        "num_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
        "moe_intermediate_size": metadata["expert_feed_forward_length"],
        "norm_topk_prob": True,
    }
    return _llama_like(metadata, _rms_epsilon(metadata) | own, _QWEN_MIXTURE_NAMES)


def _qwen35(metadata: Metadata, tensors: Collection[str]) -> Conversion:
    return hybrid_conversion(
        (_qwen3_moe if metadata.get("expert_count") else _qwen)(metadata, tensors), metadata, tensors
    )


def _gemma(metadata: Metadata, _: Collection[str]) -> Conversion:
    def rearrange(kind: str, tensor: Tensor) -> Tensor:
        """Gemma adds one to a norm's weights, which llama.cpp has done already."""
        return tensor - 1 if kind.endswith("_norm") else tensor

    conversion = _llama_like(metadata, _rms_epsilon(metadata) | {"hidden_act": "gelu_pytorch_tanh"})
    return attrs.evolve(conversion, rearrange=rearrange)


def _llama(metadata: Metadata, tensors: Collection[str]) -> Conversion:
    has_bias = "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors
    biases = {"attention_bias": has_bias, "mlp_bias": "blk.0.ffn_up.bias" in tensors}
    if experts := metadata.get("expert_count"):
        own = {
            "model_type": "mixtral",
            "num_local_experts": experts,
            "num_experts_per_tok": metadata["expert_used_count"],
        }
        conversion = _llama_like(metadata, _rms_epsilon(metadata) | own, _MIXTRAL_NAMES)
    else:
        conversion = _llama_like(metadata, _rms_epsilon(metadata) | biases)

    def rearrange(kind: str, tensor: Tensor) -> Tensor:
        """llama.cpp puts each rotary pair side by side, and transformers a half apart."""
        if kind not in ("attn_q", "attn_k"):
            return tensor
        pairs = tensor.reshape(-1, conversion.config["head_dim"] // 2, 2, *tensor.shape[1:])
        return pairs.transpose(1, 2).reshape(tensor.shape)

    return attrs.evolve(conversion, rearrange=rearrange)


def _starcoder2(metadata: Metadata, _: Collection[str]) -> Conversion:
    # The file does not record the window. Every published size has this one.
    own = {"norm_epsilon": metadata["attention.layer_norm_epsilon"], "sliding_window": 4096}
    names = _LLAMA_NAMES | in_layers("model.layers", ffn_up="mlp.c_fc", ffn_down="mlp.c_proj")
    return _llama_like(metadata, own, names)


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


def _gpt2(metadata: Metadata, _: Collection[str]) -> Conversion:
    transposed = ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
    return Conversion(_gpt_config(metadata, "gpt2"), _GPT_NAMES, transposed=transposed)


def _starcoder(metadata: Metadata, _: Collection[str]) -> Conversion:
    return Conversion(_gpt_config(metadata, "gpt_bigcode") | {"multi_query": True}, _GPT_NAMES)


_WITH_EXPERTS = ("llama", "qwen3moe", "qwen35moe", "qwen3next", "gemma4", "gpt-oss", "mellum")
_LAYOUTS: dict[str, Callable[[Metadata, Collection[str]], Conversion]] = {
    "llama": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "qwen3next": _qwen35,
    "gemma": _gemma,
    "gemma3": lambda *file: windowed.gemma3(_gemma(*file), *file),
    "gemma4": lambda *file: windowed.gemma4(_qwen(*file), *file),
    "gpt-oss": lambda *file: windowed.gpt_oss(_qwen(*file), *file),
    "mellum": lambda *file: windowed.mellum(_qwen3_moe(*file), *file),
    "starcoder": _starcoder,
    "starcoder2": _starcoder2,
    "gpt2": _gpt2,
}
