"""Qwen3 and Qwen3-Coder."""

from collections.abc import Mapping

import attrs

from configs.base import ModelConfig


@attrs.frozen(kw_only=True)
class Qwen3Config(ModelConfig):
    name: str = "qwen3"
    model_types: tuple[str, ...] = ("qwen3", "qwen3_moe")
    models: Mapping[str, str] = {"qwen3-coder": "Qwen/Qwen3-Coder-30B-A3B-Instruct"}
