"""Reads a layer's gated delta net, in either of the layouts that checkpoints have."""

from typing import Any

from llms.backends.decoder import DeltaNet, DeltaWeights, Linear
from llms.store.checkpoint import Checkpoint


def read_delta_net(checkpoint: Checkpoint, block: str) -> dict[str, Any]:
    """Its fields of a `Layer`."""

    def linear(name: str) -> Linear:
        return checkpoint.linear(f"{block}.linear_attn.{name}", bias=False)

    config = checkpoint.config
    mixer = DeltaNet(
        heads=config["linear_num_value_heads"],
        head_size=config["linear_value_head_dim"],
        key_heads=config["linear_num_key_heads"],
        key_size=config["linear_key_head_dim"],
    )
    groups, share = mixer.key_heads, mixer.heads // mixer.key_heads
    sizes = [mixer.key_size, mixer.key_size, share * mixer.head_size]
    if config["model_type"] == "qwen3_next":
        query, key, value, gate = linear("in_proj_qkvz").split([*sizes, sizes[-1]], groups)
        strength, decay = linear("in_proj_ba").split([share, share], groups)
    else:
        query, key, value = linear("in_proj_qkv").split([size * groups for size in sizes])
        gate, strength, decay = (linear(f"in_proj_{part}") for part in "zba")
    delta = DeltaWeights(
        convolution=checkpoint.tensor(f"{block}.linear_attn.conv1d.weight").flatten(1),
        decay=decay,
        decay_rates=checkpoint.tensor(f"{block}.linear_attn.A_log").float().exp(),
        decay_biases=checkpoint.tensor(f"{block}.linear_attn.dt_bias"),
        strength=strength,
        norm=checkpoint.norm(f"{block}.linear_attn.norm", bias=False),
    )
    matrices = {"query": query, "key": key, "value": value, "output": linear("out_proj"), "output_gate": gate}
    return {"mixer": mixer, "delta": delta, **matrices}
