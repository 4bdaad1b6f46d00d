"""CodeGemma and the first Gemma."""

from collections.abc import Mapping

import attrs

from configs.base import ModelConfig


@attrs.frozen(kw_only=True)
class GemmaConfig(ModelConfig):
    name: str = "gemma"
    model_types: tuple[str, ...] = ("gemma",)
    models: Mapping[str, str] = {"codegemma": "google/codegemma-2b"}
