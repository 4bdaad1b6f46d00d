"""Mistral and Codestral."""

from collections.abc import Mapping

import attrs

from configs.base import ModelConfig


@attrs.frozen(kw_only=True)
class MistralConfig(ModelConfig):
    name: str = "mistral"
    model_types: tuple[str, ...] = ("mistral",)
    models: Mapping[str, str] = {"codestral": "mistralai/Codestral-22B-v0.1"}
