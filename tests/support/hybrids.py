"""What `to_gguf` needs for Qwen3.5 and Qwen3-Next."""

from collections.abc import Mapping
from typing import Any

import torch

_MTP_NAMES = {
    "layers.0": "",
    "fc": "eh_proj.",
    "pre_fc_norm_embedding": "enorm.",
    "pre_fc_norm_hidden": "hnorm.",
    "norm": "shared_head.norm.",
}


def write_shape(writer: Any, config: Any) -> None:
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_rope_dimension_count(int(config.head_dim * config.rope_parameters["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    if hasattr(config, "num_experts"):
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


def as_llama_cpp_holds(saved: Mapping[str, torch.Tensor], config: Any) -> dict[str, torch.Tensor]:
    """Under names that the gguf package's table knows."""
    groups, key_size = config.linear_num_key_heads, config.linear_key_head_dim
    share = config.linear_num_value_heads // groups

    def tiled(rows: torch.Tensor, start: int = 0) -> torch.Tensor:
        if config.model_type == "qwen3_next":
            return rows
        return torch.cat([rows[:start], rows[start:].unflatten(0, (groups, share, -1)).transpose(0, 1).flatten(0, 2)])

    found = {}
    for saved_name, tensor in saved.items():
        name = saved_name.replace("language_model.", "")
        for part, in_last_layer in _MTP_NAMES.items():
            name = name.replace(f"mtp.{part}.", f"model.layers.{config.num_hidden_layers}.{in_last_layer}")
        kind = name.partition("linear_attn.")[2].removesuffix(".weight")
        if kind == "in_proj_qkvz":
            sizes = [key_size] * 2 + [share * config.linear_value_head_dim] * 2
            *mixed, gate = (each.flatten(0, 1) for each in tensor.unflatten(0, (groups, -1)).split(sizes, 1))
            found |= {name.replace("qkvz", "qkv"): torch.cat(mixed), name.replace("qkvz", "z"): gate}
        elif kind in ("in_proj_qkv", "conv1d"):
            found[name] = tiled(tensor.flatten(1), 2 * groups * key_size)
        elif kind == "out_proj":
            found[name] = tiled(tensor.T).T
        elif kind == "A_log":
            found[name] = -tiled(tensor).float().exp()
        elif kind in ("in_proj_z", "in_proj_a", "in_proj_b", "dt_bias"):
            found[name.replace("dt_bias", "dt_proj.bias")] = tiled(tensor)
        elif name.endswith("norm.weight") and not kind:
            found[name] = tensor.float() + 1
        else:
            found[name] = tensor.squeeze(0) if "shared_expert_gate" in name else tensor
    return found


def fused(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Joins a delta net's projections, as the newest converters do."""
    for block in [name.removesuffix("ssm_a") for name in tensors if name.endswith("ssm_a")]:
        for whole, parts in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        }.items():
            tensors[f"{block}{whole}.weight"] = torch.cat([tensors.pop(f"{block}{part}.weight") for part in parts])
    return tensors
