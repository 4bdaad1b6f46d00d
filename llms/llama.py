"""Models of the Llama type: RMSNorm, a gated MLP, rotary positions and grouped heads."""

import contextlib
from typing import ClassVar

import attrs

from configs.base import ModelConfig
from llms.backends.decoder import Attention, Decoder, DecoderShape, FeedForward, Layer, Linear
from llms.base import LLM
from llms.store.checkpoint import Checkpoint, Config, Description
from llms.store.experts import read_experts
from llms.store.rotary import read_rotary


class Llama(LLM):
    config = ModelConfig(
        name="llama", model_types=("llama",), models={"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    )
    tied_by_default: ClassVar[bool] = False
    default_rope_base: ClassVar[float] = 10000.0

    def read_decoder(self, checkpoint: Checkpoint) -> Decoder:
        shape = self.read_shape(checkpoint.config)
        embedding, head = checkpoint.stored_embedding_and_head("model.embed_tokens", self.tied_by_default)
        return Decoder(
            shape=shape,
            embedding=embedding,
            read_layer=lambda index: self.read_layer(checkpoint, shape, index),
            final_norm=checkpoint.norm("model.norm", bias=shape.norm == "layer"),
            head=Linear(head),
        )

    def _check_native_config(self, description: Description) -> None:
        with contextlib.suppress(TypeError, ValueError, ZeroDivisionError):  # loading reports a damaged config
            self.read_shape(description.config)

    def read_shape(self, config: Config) -> DecoderShape:
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        return DecoderShape(
            vocab_size=config["vocab_size"],
            width=config["hidden_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            key_heads=config.get("num_key_value_heads") or heads,
            head_size=head_size,
            mlp_width=config["intermediate_size"],
            context_length=config.get("max_position_embeddings", 2048),
            norm="rms",
            epsilon=config.get("rms_norm_eps", 1e-6),
            activation=config.get("hidden_act", "silu"),
            gated=True,
            rotary=read_rotary(config, head_size, self.default_rope_base),
        )

    def read_mixer(self, config: Config, shape: DecoderShape, index: int) -> Attention:
        """For a family whose layers differ in their window, RoPE or heads."""
        return shape.mixer

    def read_feed_forward(self, config: Config, shape: DecoderShape, index: int) -> FeedForward:
        return shape.feed_forward

    def read_layer(self, checkpoint: Checkpoint, shape: DecoderShape, index: int) -> Layer:
        block, feed_forward = f"model.layers.{index}", self.read_feed_forward(checkpoint.config, shape, index)

        def linear(name: str) -> Linear:
            return checkpoint.linear(f"{block}.{name}", bias=self.has_bias(checkpoint.config, name))

        layer = Layer(
            mixer=self.read_mixer(checkpoint.config, shape, index),
            feed_forward=feed_forward,
            attention_norm=checkpoint.norm(f"{block}.input_layernorm", bias=shape.norm == "layer"),
            query=linear("self_attn.q_proj"),
            key=linear("self_attn.k_proj"),
            value=linear("self_attn.v_proj"),
            output=linear("self_attn.o_proj"),
            mlp_norm=checkpoint.norm(f"{block}.post_attention_layernorm", bias=shape.norm == "layer"),
        )
        if feed_forward.mixture:
            router, experts = read_experts(checkpoint, block, feed_forward.mixture.experts)
            return attrs.evolve(layer, router=router, experts=experts)
        return attrs.evolve(
            layer,
            gate=linear("mlp.gate_proj") if feed_forward.gated else None,
            up=linear("mlp.up_proj" if feed_forward.gated else "mlp.c_fc"),
            down=linear("mlp.down_proj" if feed_forward.gated else "mlp.c_proj"),
        )

    def has_bias(self, config: Config, layer: str) -> bool:
        return bool(config.get("mlp_bias" if layer.startswith("mlp.") else "attention_bias"))
