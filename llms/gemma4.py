"""Gemma 4: Gemma 3's layers with wider global heads. Its sizes add shared KV, per-layer embeddings or experts."""

from typing import Any, ClassVar

import attrs

from configs.base import ModelConfig
from llms.backends.decoder import Attention, Decoder, DecoderShape, FeedForward, Layer, Mixture, Norm, NotNativeError
from llms.llama import Llama
from llms.store.checkpoint import Checkpoint, Config
from llms.store.experts import read_branched_experts, read_mlp
from llms.store.layer_embeddings import read_layer_embeddings, read_layer_input
from llms.store.rotary import read_layer_rotary


class Gemma4(Llama):
    config = ModelConfig(
        name="gemma4",
        model_types=("gemma4_text", "gemma4_unified_text"),
        models={
            "gemma4": "google/gemma-4-E2B-it",
            "gemma4-26b": "google/gemma-4-26B-A4B-it",
            "gemma4-31b": "google/gemma-4-31B-it",
        },
        stop_tokens=("<turn|>", "<|tool_response>"),
    )
    tied_by_default: ClassVar[bool] = True

    def read_decoder(self, checkpoint: Checkpoint) -> Decoder:
        decoder = super().read_decoder(checkpoint)
        embeddings = read_layer_embeddings(checkpoint) if decoder.shape.layer_input_width else None
        return attrs.evolve(decoder, embedding_scale=decoder.shape.width**0.5, layer_embeddings=embeddings)

    def read_shape(self, config: Config) -> DecoderShape:
        if config.get("use_bidirectional_attention") == "all":
            raise NotNativeError("bidirectional attention")
        usual_input_width = 256 if config["model_type"] == "gemma4_text" else 0
        return attrs.evolve(
            super().read_shape(config),
            activation=config.get("hidden_activation", "gelu_pytorch_tanh"),
            logit_cap=config.get("final_logit_softcapping"),
            layer_input_width=config.get("hidden_size_per_layer_input", usual_input_width) or 0,
        )

    def read_mixer(self, config: Config, shape: DecoderShape, index: int) -> Attention:
        kinds = [*config["layer_types"][: shape.layers - 1], "full_attention"]  # transformers makes the last one so
        kind, source, own = kinds[index], None, {}
        if index >= (unshared := shape.layers - config.get("num_kv_shared_layers", 0)):
            source = max(earlier for earlier in range(unshared) if kinds[earlier] == kind)
        if "per_layer_config" in config:
            layers = {int(number): each for number, each in (config["per_layer_config"] or {}).items()}
            own = layers.get(index if source is None else source, {})
        elif kind == "full_attention":
            key_heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
            own = {"head_dim": config.get("global_head_dim", 512), "num_key_value_heads": key_heads}
        return Attention(
            heads=shape.heads,
            key_heads=own.get("num_key_value_heads") or shape.key_heads,
            head_size=(head_size := own.get("head_dim", shape.head_size)),
            rotary=read_layer_rotary(config, kind, head_size),
            window=config["sliding_window"] if kind == "sliding_attention" else None,
            shares_cache_of=source,
        )

    def read_feed_forward(self, config: Config, shape: DecoderShape, index: int) -> FeedForward:
        is_wide = config.get("use_double_wide_mlp") and index >= shape.layers - config.get("num_kv_shared_layers", 0)
        dense = attrs.evolve(shape.feed_forward, width=shape.mlp_width * (2 if is_wide else 1))
        if not config.get("enable_moe_block"):
            return dense
        mixture = Mixture(experts=config["num_experts"], chosen=config["top_k_experts"], normalises=True)
        return attrs.evolve(dense, width=config["moe_intermediate_size"], shared_width=dense.width, mixture=mixture)

    def read_layer(self, checkpoint: Checkpoint, shape: DecoderShape, index: int) -> Layer:
        def norm(name: str) -> Norm:
            return checkpoint.norm(f"{block}.{name}", bias=False)

        block, config = f"model.layers.{index}", checkpoint.config
        mixer, feed_forward = self.read_mixer(config, shape, index), self.read_feed_forward(config, shape, index)
        if feed_forward.mixture:
            parts = read_branched_experts(checkpoint, block, feed_forward.mixture.experts)
        else:
            parts = attrs.asdict(read_mlp(checkpoint, f"{block}.mlp"), recurse=False)
        return Layer(
            mixer=mixer,
            feed_forward=feed_forward,
            attention_norm=norm("input_layernorm"),
            mlp_norm=norm("pre_feedforward_layernorm"),
            post_norms=(norm("post_attention_layernorm"), norm("post_feedforward_layernorm")),
            residual_scale=float(checkpoint.tensor(f"{block}.layer_scalar")),
            score_scale=1.0,
            layer_input=read_layer_input(checkpoint, block) if shape.layer_input_width else None,
            **_attention(checkpoint, f"{block}.self_attn", mixer),
            **parts,
        )


def _attention(checkpoint: Checkpoint, name: str, mixer: Attention) -> dict[str, Any]:
    has_bias = bool(checkpoint.config.get("attention_bias"))
    query, output = (checkpoint.linear(f"{name}.{part}_proj", has_bias) for part in "qo")
    key, value, norms = None, None, [checkpoint.norm(f"{name}.q_norm", bias=False)]
    if mixer.shares_cache_of is None:
        parts = "kk" if checkpoint.config.get("attention_k_eq_v") and not mixer.window else "kv"
        key, value = (checkpoint.linear(f"{name}.{part}_proj", has_bias) for part in parts)
        norms += [checkpoint.norm(f"{name}.k_norm", bias=False), Norm(norms[0].weight.new_ones(mixer.head_size))]
    return {"query": query, "key": key, "value": value, "output": output, "head_norms": tuple(norms)}
