"""Code Llama."""

from collections.abc import Mapping

import attrs

from configs import fim
from configs.base import Markers, ModelConfig


@attrs.frozen(kw_only=True)
class CodeLlamaConfig(ModelConfig):
    name: str = "codellama"
    model_types: tuple[str, ...] = ("llama",)
    models: Mapping[str, str] = {"codellama": "codellama/CodeLlama-7b-hf"}
    markers: tuple[Markers, ...] = (fim.CODE_LLAMA.markers,)
    stop_tokens: tuple[str, ...] = fim.CODE_LLAMA.stop_tokens
