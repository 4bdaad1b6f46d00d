"""How llama.cpp holds the models that mix sliding layers with global ones: Gemma 3 and 4, gpt-oss and Mellum 2.

Each function takes the conversion of a plainer model, and adds what differs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import attrs

from llms.store.blocks import BlockMatrix
from llms.store.gguf.conversion import Conversion, Metadata, fused_attention, in_layers
from llms.store.gguf.header import damaged

if TYPE_CHECKING:
    from torch import Tensor

_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN_KEYS = {
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "truncate": "truncate",
    "attn_factor": "attention_factor",
}
_GEMMA3_NAMES = in_layers(
    "model.layers",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_GEMMA4_NAMES = in_layers(
    "model.layers",
    layer_output_scale="layer_scalar",
    inp_gate="per_layer_input_gate",
    proj="per_layer_projection",
    post_norm="post_per_layer_input_norm",
    pre_ffw_norm_2="pre_feedforward_layernorm_2",
    post_ffw_norm_1="post_feedforward_layernorm_1",
    post_ffw_norm_2="post_feedforward_layernorm_2",
    ffn_gate_inp="router.proj",
    ffn_down_exps="experts.down_proj",
    **{f"ffn_{part}_exps": "experts.gate_up_proj" for part in ("gate", "up", "gate_up")},
    **{"ffn_gate_inp.scale": "router.scale", "ffn_down_exps.scale": "router.per_expert_scale"},
) | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GPT_OSS_NAMES = in_layers(
    "model.layers",
    post_attention_norm="post_attention_layernorm",
    attn_sinks="self_attn.sinks",
    ffn_gate_inp="mlp.router",
    ffn_gate_exps="mlp.experts.gate_up_proj",
    ffn_up_exps="mlp.experts.gate_up_proj",
    ffn_down_exps="mlp.experts.down_proj",
)
# In transformers these are no module's weight.
_BARE = ("layer_output_scale", "attn_sinks", "ffn_gate_inp.scale", "ffn_down_exps.scale")


def gemma3(base: Conversion, metadata: Metadata, _: Collection[str]) -> Conversion:
    config = base.config | _windows(base, metadata, pattern=6, local_base=1e4)
    # The file does not record this. Only the 27B has another than its head size.
    is_27b = config["num_hidden_layers"] == 62
    config |= {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
    }
    return attrs.evolve(base, config=config, names={**base.names, **_GEMMA3_NAMES})


def gemma4(base: Conversion, metadata: Metadata, tensors: Collection[str]) -> Conversion:
    config = base.config | _windows(base, metadata, pattern=6, local_base=1e4)
    layers = config["num_hidden_layers"]
    key_heads, widths = (_by_layer(config[key], layers) for key in ("num_key_value_heads", "intermediate_size"))
    full = [index for index, kind in enumerate(config["layer_types"]) if kind == _FULL]
    if not full:
        raise damaged()
    # The table divides the frequency of each pair that does not turn by a huge number.
    table = metadata["rope.table"]
    config["rope_parameters"][_FULL] = {
        "rope_type": "proportional",
        "rope_theta": metadata["rope.freq_base"],
        "partial_rotary_factor": table.count(1) / len(table),
    }
    config |= {
        "model_type": "gemma4_text",
        "head_dim": metadata["attention.key_length_swa"],
        "num_key_value_heads": key_heads[0],
        "per_layer_config": {n: {"head_dim": config["head_dim"], "num_key_value_heads": key_heads[n]} for n in full},
        "attention_k_eq_v": not any(f"blk.{full[0]}.attn_{part}.weight" in tensors for part in ("v", "qkv")),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": metadata["embedding_length_per_layer_input"],
        "vocab_size_per_layer_input": metadata["vocab_size"],
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
    }
    if experts := metadata.get("expert_count"):
        config |= {
            "enable_moe_block": True,
            "num_experts": experts,
            "top_k_experts": metadata["expert_used_count"],
            "moe_intermediate_size": metadata["expert_feed_forward_length"],
        }
    return _Gemma4Conversion(config, {**base.names, **_GEMMA3_NAMES, **_GEMMA4_NAMES, "attn_qkv": ""})


def gpt_oss(base: Conversion, metadata: Metadata, _: Collection[str]) -> Conversion:
    config = base.config | _windows(base, metadata, pattern=2)
    rope = config["rope_parameters"][_FULL]
    config |= {
        "model_type": "gpt_oss",
        # Early files do not say that its YaRN is not truncated.
        "rope_parameters": ({"truncate": False} if rope["rope_type"] == "yarn" else {}) | rope,
        "intermediate_size": metadata["expert_feed_forward_length"],
        "num_local_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
    }
    return _StackingConversion(config, {**base.names, **_GPT_OSS_NAMES}, fused=base.fused, alternates=True)


def mellum(base: Conversion, metadata: Metadata, _: Collection[str]) -> Conversion:
    own = {"model_type": "mellum", "norm_topk_prob": metadata.get("expert_weights_norm", True)}
    return attrs.evolve(base, config=base.config | _windows(base, metadata, pattern=4) | own)


def _windows(base: Conversion, metadata: Metadata, pattern: int, local_base: float | None = None) -> dict[str, Any]:
    """Unless the file says otherwise, the last of each `pattern` layers is global."""
    layers, window = base.config["num_hidden_layers"], metadata.get("attention.sliding_window")
    slides = metadata.get("attention.sliding_window_pattern", pattern)
    if not isinstance(slides, list):
        slides = [not slides or (index + 1) % slides for index in range(layers)]
    yarn = {ours: metadata.get(f"rope.scaling.yarn_{theirs}") for theirs, ours in _YARN_KEYS.items()}
    rope = base.config["rope_parameters"] | {key: value for key, value in yarn.items() if value is not None}
    local_base = metadata.get("rope.freq_base_swa", local_base or rope["rope_theta"])
    return {
        "sliding_window": window or base.config["max_position_embeddings"],
        "layer_types": [_SLIDING if window and each else _FULL for each in _by_layer(slides, layers)],
        "rope_parameters": {_FULL: rope, _SLIDING: {"rope_type": "default", "rope_theta": local_base}},
    }


def _by_layer(value: Any, layers: int) -> list[Any]:
    if not isinstance(value, list):
        return [value] * layers
    if len(value) < layers:
        raise damaged()
    return value[:layers]


@attrs.frozen
class _StackingConversion(Conversion):
    """For models that transformers loads only with all experts in one tensor, and their gates in that of `up`."""

    alternates: bool = False
    """As in gpt-oss: a gate's outputs alternate with those that they multiply, and floats lie as [input][output]."""
    _waiting: dict[tuple[str, str], dict[str, tuple[Tensor, str | None]]] = attrs.field(factory=dict, init=False)

    def stored(
        self, kind: str, layer: str, role: str, tensor: Tensor, encoding: str | None
    ) -> Iterator[tuple[str, Tensor | BlockMatrix]]:
        if kind in _BARE:
            yield self.names[kind].format(layer), tensor
            return
        if not kind.endswith("_exps"):
            yield from super().stored(kind, layer, role, tensor, encoding)
            return
        if kind in ("ffn_gate_exps", "ffn_up_exps"):
            (pair := self._waiting.setdefault((layer, role), {}))[kind] = tensor, encoding
            if len(pair) == 1:
                return
            del self._waiting[layer, role]
            tensor, encoding = self._joined(pair["ffn_gate_exps"], pair["ffn_up_exps"])
        name = self.names[kind].format(layer)
        if role == "bias":
            yield f"{name}_bias", tensor
        elif encoding:
            yield name, BlockMatrix(encoding, tensor.flatten(0, 1).numpy())
        else:
            yield name, tensor.mT if self.alternates else tensor

    def _joined(self, *pair: tuple[Tensor, str | None]) -> tuple[Tensor, str | None]:
        import torch

        (gate, encoding), (up, other_encoding) = pair
        if encoding != other_encoding:
            gate, up, encoding = _dequantised(gate, encoding), _dequantised(up, other_encoding), None
        if gate.shape != up.shape or gate.ndim < 2:
            raise damaged()
        return torch.stack([gate, up], dim=2).flatten(1, 2) if self.alternates else torch.cat([gate, up], 1), encoding


class _Gemma4Conversion(_StackingConversion):
    def convert(self, kind: str, layer: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Its global layers have other heads, so joined queries, keys and values are split by layer."""
        own = self.config | self.config["per_layer_config"].get(int(layer or 0), {})
        return Conversion(own, self.names, fused=fused_attention(own)).convert(kind, layer, tensor)


def _dequantised(experts: Tensor, encoding: str | None) -> Tensor:
    if not encoding:
        return experts.half()
    return BlockMatrix(encoding, experts.flatten(0, 1).numpy()).dequantise().half().view(*experts.shape[:2], -1)
