"""Qwen2 and Qwen2.5-Coder: Llama, with biases on the query, key and value."""

from configs.base import ModelConfig
from configs.qwen2 import Qwen2Config
from llms.backends.decoder import DecoderShape, NotNativeError
from llms.llama import Llama
from llms.store.checkpoint import Config


class Qwen2(Llama):
    config: ModelConfig = Qwen2Config()

    def read_shape(self, config: Config) -> DecoderShape:
        if config.get("use_sliding_window"):
            raise NotNativeError("a sliding window on only some layers")
        return super().read_shape(config)

    def has_bias(self, config: Config, layer: str) -> bool:
        return layer.endswith(("q_proj", "k_proj", "v_proj"))
