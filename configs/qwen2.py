"""Qwen2.5-Coder, and other Qwen2 models."""

from collections.abc import Mapping

import attrs

from configs import fim
from configs.base import Markers, ModelConfig, RepositoryFormat


@attrs.frozen(kw_only=True)
class Qwen2Config(ModelConfig):
    name: str = "qwen2"
    model_types: tuple[str, ...] = ("qwen2",)
    models: Mapping[str, str] = {
        "qwen-coder": "Qwen/Qwen2.5-Coder-0.5B",
        "qwen-coder-1.5b": "Qwen/Qwen2.5-Coder-1.5B",
        "qwen-coder-7b": "Qwen/Qwen2.5-Coder-7B",
    }
    markers: tuple[Markers, ...] = (fim.QWEN.markers,)
    stop_tokens: tuple[str, ...] = fim.QWEN.stop_tokens
    repository: RepositoryFormat = fim.QWEN.repository
