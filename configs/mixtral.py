"""Mixtral."""

from collections.abc import Mapping

import attrs

from configs.base import ModelConfig


@attrs.frozen(kw_only=True)
class MixtralConfig(ModelConfig):
    name: str = "mixtral"
    model_types: tuple[str, ...] = ("mixtral",)
    models: Mapping[str, str] = {"mixtral": "mistralai/Mixtral-8x7B-v0.1"}
