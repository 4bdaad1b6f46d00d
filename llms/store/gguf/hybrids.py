"""How llama.cpp holds Qwen3.5 and Qwen3-Next. Its files hold both alike, so both become Qwen3.5's text model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from llms.store.blocks import BlockMatrix
from llms.store.gguf.conversion import Conversion, Metadata, in_layers
from llms.store.gguf.header import damaged

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = in_layers(
    "model.layers",
    post_attention_norm="post_attention_layernorm",
    attn_qkv="linear_attn.in_proj_qkv",
    attn_gate="linear_attn.in_proj_z",
    ssm_alpha="linear_attn.in_proj_a",
    ssm_beta="linear_attn.in_proj_b",
    ssm_a="linear_attn.A_log",
    ssm_dt="linear_attn.dt_bias",
    ssm_conv1d="linear_attn.conv1d",
    ssm_norm="linear_attn.norm",
    ssm_out="linear_attn.out_proj",
    ffn_gate_inp_shexp="mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
)
_MTP_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
# Each of these is taken apart into others.
_FUSED = dict.fromkeys(("ssm_in", "ssm_ba", "ssm_beta_alpha", "attn_qkv_gate", "ffn_gate_up_exps"), "")


def hybrid_conversion(base: Conversion, metadata: Metadata, tensors: Collection[str]) -> Conversion:
    """`base` has what the model shares with Qwen3."""
    heads, key_heads = metadata["ssm.time_step_rank"], metadata["ssm.group_count"]
    if min(heads, key_heads) < 1 or heads % key_heads:
        raise damaged()
    layers, rope = base.config["num_hidden_layers"], base.config["rope_parameters"]
    config: dict[str, Any] = base.config | {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if f"blk.{n}.ssm_a" in tensors else "full_attention" for n in range(layers)],
        "rope_parameters": rope | {"partial_rotary_factor": metadata["rope.dimension_count"] / base.config["head_dim"]},
        "attention_bias": any(name.endswith(".attn_q.bias") for name in tensors),
        "linear_conv_kernel_dim": metadata["ssm.conv_kernel"],
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": metadata["ssm.state_size"],
        "linear_num_value_heads": heads,
        "linear_value_head_dim": metadata["ssm.inner_size"] // heads,
    }
    if metadata.get("expert_count"):
        shared = metadata["expert_shared_feed_forward_length"]
        config |= {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared}
    # transformers has the value heads of each key head together. Qwen3.5's files go round the key heads instead.
    order = (
        np.arange(heads)
        if metadata["general.architecture"] == "qwen3next"
        else np.arange(heads).reshape(key_heads, -1).T
    )
    names = {**base.names, **_NAMES, **_MTP_NAMES, **_FUSED}
    return _HybridConversion(config, names, has_mtp=True, head_order=tuple(order.ravel().tolist()))


@attrs.frozen(kw_only=True)
class _HybridConversion(Conversion):
    head_order: tuple[int, ...]
    """Which of transformers' value heads each of the file's is."""

    def stored(
        self, kind: str, layer: str, role: str, tensor: Tensor, encoding: str | None
    ) -> Iterator[tuple[str, Tensor | BlockMatrix]]:
        try:
            parts = {
                part: self._restored(part, each, encoding) for part, each in self._parts(kind, layer, tensor).items()
            }
        except (RuntimeError, IndexError):  # a shape that does not fit the numbers of heads
            raise damaged() from None
        for part, values in parts.items():
            if part in ("ssm_a", "ssm_dt"):
                yield self.names[part].format(layer), values
            elif part == "ssm_out" and encoding and self.head_order != tuple(sorted(self.head_order)):
                # Moving its columns would cut blocks in two.
                matrix = BlockMatrix(encoding, values.numpy(), run_order=self.head_order)
                yield f"{self.names[part].format(layer)}.{role}", matrix
            else:
                yield from super().stored(part, layer, role, values, encoding)

    def _parts(self, kind: str, layer: str, tensor: Tensor) -> Mapping[str, Tensor]:
        """Converters of different ages join different tensors."""
        import torch

        config = self.config
        key_heads, key_size = config["linear_num_key_heads"], config["linear_key_head_dim"]
        values = len(self.head_order) * config["linear_value_head_dim"]

        def split(sizes: list[int], groups: int = 1) -> list[Tensor]:
            parts = tensor.unflatten(0, (groups, -1)).split([size // groups for size in sizes], dim=1)
            return [part.flatten(0, 1) for part in parts]

        match kind:
            case "ffn_gate_up_exps":
                return dict(zip(("ffn_gate_exps", "ffn_up_exps"), tensor.chunk(2, dim=1), strict=True))
            case "ssm_ba" | "ssm_beta_alpha":
                beta, alpha = split([len(self.head_order)] * 2, groups=key_heads if kind == "ssm_ba" else 1)
                return {"ssm_beta": beta, "ssm_alpha": alpha}
            case "ssm_in" | "attn_qkv_gate":
                keys = key_heads * key_size
                *mixed, gate = split([keys, keys, values, values], groups=key_heads if kind == "ssm_in" else 1)
                return {"attn_qkv": torch.cat(mixed), "attn_gate": gate}
            case "attn_qkv" if [*config["layer_types"], "full_attention"][int(layer or 0)] == "full_attention":
                queries, keys = (
                    config["head_dim"] * config[f"num_{each}_heads"] for each in ("attention", "key_value")
                )
                return dict(zip(("attn_q", "attn_k", "attn_v"), split([2 * queries, keys, keys]), strict=True))
        return {kind: tensor}

    def _restored(self, kind: str, tensor: Tensor, encoding: str | None) -> Tensor:
        import torch

        match kind:
            case "attn_qkv" | "ssm_conv1d":
                keys = 2 * self.config["linear_num_key_heads"] * self.config["linear_key_head_dim"]
                tensor = torch.cat([tensor[:keys], self._regrouped(tensor[keys:])])
                return tensor[:, None] if kind == "ssm_conv1d" else tensor
            case "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_dt":
                return self._regrouped(tensor)
            case "ssm_a":
                return self._regrouped(tensor).neg().log()
            case "ssm_out" if not encoding:
                return self._regrouped(tensor.T).T
            case "ffn_gate_inp_shexp":
                return tensor.reshape(1, -1)
        # The model adds one to these, which llama.cpp has done already.
        return tensor - 1 if kind.endswith("norm") and kind != "ssm_norm" else tensor

    def _regrouped(self, rows: Tensor) -> Tensor:
        heads: Tensor = rows.unflatten(0, (len(self.head_order), -1))
        return heads[np.argsort(self.head_order)].flatten(0, 1)
