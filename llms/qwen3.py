"""Qwen3 and Qwen3-Coder: Llama with QK-norm, and in some sizes a mixture of experts."""

import attrs

from configs.base import ModelConfig
from configs.qwen3 import Qwen3Config
from llms.backends.decoder import DecoderShape, Layer, Mixture, NotNativeError
from llms.llama import Llama
from llms.store.checkpoint import Checkpoint, Config


class Qwen3(Llama):
    config: ModelConfig = Qwen3Config()

    def read_shape(self, config: Config) -> DecoderShape:
        if config.get("use_sliding_window"):
            raise NotNativeError("a sliding window on only some layers")
        if config["model_type"] == "qwen3":
            return super().read_shape(Config({"head_dim": 128} | config))
        if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
            raise NotNativeError("experts in only some layers")
        mixture = Mixture(
            experts=config.get("num_local_experts") or config["num_experts"],
            chosen=config["num_experts_per_tok"],
            normalises=bool(config.get("norm_topk_prob")),
        )
        return attrs.evolve(super().read_shape(config), mlp_width=config["moe_intermediate_size"], mixture=mixture)

    def read_layer(self, checkpoint: Checkpoint, shape: DecoderShape, block: str) -> Layer:
        query, key = (checkpoint.norm(f"{block}.self_attn.{name}", bias=False) for name in ("q_norm", "k_norm"))
        return attrs.evolve(super().read_layer(checkpoint, shape, block), head_norms=(query, key))
