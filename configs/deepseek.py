"""DeepSeek-Coder."""

from collections.abc import Mapping

import attrs

from configs import fim
from configs.base import Markers, ModelConfig


@attrs.frozen(kw_only=True)
class DeepSeekCoderConfig(ModelConfig):
    name: str = "deepseek"
    model_types: tuple[str, ...] = ("llama",)
    models: Mapping[str, str] = {"deepseek-coder": "deepseek-ai/deepseek-coder-1.3b-base"}
    markers: tuple[Markers, ...] = (fim.DEEPSEEK.markers,)
    stop_tokens: tuple[str, ...] = fim.DEEPSEEK.stop_tokens
