"""StarCoder and SantaCoder: GPT-2's design, usually with one key head for all queries."""

from typing import ClassVar

from configs.base import ModelConfig
from configs.starcoder import StarCoderConfig
from llms.backends.decoder import DecoderShape, Linear
from llms.gpt2 import GPT2
from llms.store.checkpoint import Config


class StarCoder(GPT2):
    config: ModelConfig = StarCoderConfig()
    transposed: ClassVar[bool] = False

    def key_heads(self, config: Config) -> int:
        return 1 if config.get("multi_query", True) else int(config["n_head"])

    def split_attention(self, fused: Linear, shape: DecoderShape) -> list[Linear]:
        """Each key head's queries come first, then its key, then its value."""
        return fused.split([shape.width // shape.key_heads, shape.head_size, shape.head_size], groups=shape.key_heads)
