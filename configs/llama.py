"""Models of the Llama type, such as SmolLM2."""

from collections.abc import Mapping

import attrs

from configs.base import ModelConfig


@attrs.frozen(kw_only=True)
class LlamaConfig(ModelConfig):
    name: str = "llama"
    model_types: tuple[str, ...] = ("llama",)
    models: Mapping[str, str] = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
