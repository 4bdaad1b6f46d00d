"""Qwen3.5, its successors and Qwen3-Next: hybrids in which most layers have a gated delta net in place of attention."""

from typing import Any

import attrs

from configs import fim
from configs.base import ModelConfig
from configs.errors import ModelError
from llms.backends.decoder import Decoder, DecoderShape, FeedForward, Layer, Mixture, MTPHead, Norm, NotNativeError
from llms.llama import Llama
from llms.store.checkpoint import Checkpoint, Config
from llms.store.delta_nets import read_delta_net
from llms.store.experts import read_experts, read_mlp
from llms.store.rotary import read_rotary


class Qwen35(Llama):
    config = ModelConfig(
        name="qwen3.5",
        model_types=("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
        models={
            "qwen3.5": "Qwen/Qwen3.5-2B",
            "qwen3.5-9b": "Qwen/Qwen3.5-9B",
            "qwen3.5-35b": "Qwen/Qwen3.5-35B-A3B",
            "qwen3.8": "Qwen/Qwen3.8-27B",
            "qwen3-coder-next": "Qwen/Qwen3-Coder-Next",
        },
        markers=(fim.QWEN.markers,),
        repository=fim.QWEN.repository,
        stop_tokens=fim.QWEN.stop_tokens,
    )

    def read_decoder(self, checkpoint: Checkpoint) -> Decoder:
        decoder = super().read_decoder(checkpoint)
        mtp = self._read_mtp(checkpoint, decoder.shape) if self.settings.wants_mtp else None
        return attrs.evolve(decoder, final_norm=_norm(checkpoint, "model.norm"), mtp=mtp)

    def _read_mtp(self, checkpoint: Checkpoint, shape: DecoderShape) -> MTPHead:
        if checkpoint.find_stored("mtp.fc.weight") is None:
            raise ModelError(
                "The stored model has no MTP head, which a draft_model of mtp needs. Many GGUF files and fine-tunes "
                "leave it out. If its source has one, run `tabstop remove` on the model and import it again."
            )
        feed_forward = self.read_feed_forward(checkpoint.config, shape, shape.layers)
        return MTPHead(
            embedding_norm=_norm(checkpoint, "mtp.pre_fc_norm_embedding"),
            hidden_norm=_norm(checkpoint, "mtp.pre_fc_norm_hidden"),
            projection=checkpoint.linear("mtp.fc", bias=False),
            layer=_layer(checkpoint, "mtp.layers.0", shape, feed_forward, is_delta_net=False),
            final_norm=_norm(checkpoint, "mtp.norm"),
        )

    def read_shape(self, config: Config) -> DecoderShape:
        if config.get("linear_conv_kernel_dim", 4) != 4 or config.get("hidden_act", "silu") != "silu":
            raise NotNativeError("a delta net with another convolution than 4 taps and SiLU")
        if all(_is_delta_net(config, index) for index in range(config["num_hidden_layers"])):
            raise NotNativeError("a hybrid with no attention")
        rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
        rotated = rope.pop("partial_rotary_factor", None) or config.get("partial_rotary_factor", 0.25)
        whole = {"rope_scaling": rope, "rope_parameters": None, "partial_rotary_factor": None}
        config = Config({"head_dim": 256, "intermediate_size": 1} | config | whole)
        rotary = read_rotary(config, int(config["head_dim"] * rotated), self.default_rope_base)
        return attrs.evolve(super().read_shape(config), rotary=rotary)

    def read_feed_forward(self, config: Config, shape: DecoderShape, index: int) -> FeedForward:
        is_dense = index in (config.get("mlp_only_layers") or ()) or (index + 1) % config.get("decoder_sparse_step", 1)
        if is_dense or not config.get("num_experts"):
            return shape.feed_forward
        normalises = config["model_type"] != "qwen3_next" or config.get("norm_topk_prob", True)
        return attrs.evolve(
            shape.feed_forward,
            width=config["moe_intermediate_size"],
            shared_width=config["shared_expert_intermediate_size"],
            mixture=Mixture(experts=config["num_experts"], chosen=config["num_experts_per_tok"], normalises=normalises),
        )

    def read_layer(self, checkpoint: Checkpoint, shape: DecoderShape, index: int) -> Layer:
        feed_forward = self.read_feed_forward(checkpoint.config, shape, index)
        return _layer(checkpoint, f"model.layers.{index}", shape, feed_forward, _is_delta_net(checkpoint.config, index))


def _layer(
    checkpoint: Checkpoint, block: str, shape: DecoderShape, feed_forward: FeedForward, is_delta_net: bool
) -> Layer:
    return Layer(
        feed_forward=feed_forward,
        attention_norm=_norm(checkpoint, f"{block}.input_layernorm"),
        mlp_norm=_norm(checkpoint, f"{block}.post_attention_layernorm"),
        **(read_delta_net(checkpoint, block) if is_delta_net else _attention(checkpoint, block, shape)),
        **_feed_forward(checkpoint, block, feed_forward),
    )


def _is_delta_net(config: Config, index: int) -> bool:
    if not (kinds := config.get("layer_types")):
        return bool((index + 1) % config.get("full_attention_interval", 4))
    if len(kinds) != config["num_hidden_layers"]:
        raise ValueError("layer_types does not have one entry for each layer")
    return bool(kinds[index] == "linear_attention")


def _norm(checkpoint: Checkpoint, name: str) -> Norm:
    """Its gains are stored less one."""
    return Norm(checkpoint.tensor(f"{name}.weight").float() + 1)


def _attention(checkpoint: Checkpoint, block: str, shape: DecoderShape) -> dict[str, Any]:
    has_bias = bool(checkpoint.config.get("attention_bias"))
    fused, key, value, output = (checkpoint.linear(f"{block}.self_attn.{part}_proj", has_bias) for part in "qkvo")
    query, gate = fused.split([shape.head_size] * 2, groups=shape.heads)
    norms = tuple(_norm(checkpoint, f"{block}.self_attn.{part}_norm") for part in "qk")
    return {"query": query, "key": key, "value": value, "output": output, "output_gate": gate, "head_norms": norms}


def _feed_forward(checkpoint: Checkpoint, block: str, feed_forward: FeedForward) -> dict[str, Any]:
    if not feed_forward.mixture:
        return attrs.asdict(read_mlp(checkpoint, f"{block}.mlp"), recurse=False)
    router, experts = read_experts(checkpoint, block, feed_forward.mixture.experts)
    shared = read_mlp(checkpoint, f"{block}.mlp.shared_expert")
    gate = checkpoint.linear(f"{block}.mlp.shared_expert_gate", bias=False)
    return {"router": router, "experts": experts, "shared_expert": shared, "shared_expert_gate": gate}
