"""GPT-J."""

from collections.abc import Mapping

import attrs

from configs.base import ModelConfig


@attrs.frozen(kw_only=True)
class GPTJConfig(ModelConfig):
    name: str = "gptj"
    model_types: tuple[str, ...] = ("gptj",)
    models: Mapping[str, str] = {"gptj": "EleutherAI/gpt-j-6b"}
    stop_tokens: tuple[str, ...] = ("<|endoftext|>",)
    filler_prefix: str | None = "<|extratoken_"
