"""Code Llama."""

from collections.abc import Mapping

import attrs

from configs.base import Markers, ModelConfig


@attrs.frozen(kw_only=True)
class CodeLlamaConfig(ModelConfig):
    name: str = "codellama"
    model_types: tuple[str, ...] = ("llama",)
    models: Mapping[str, str] = {"codellama": "codellama/CodeLlama-7b-hf"}
    markers: tuple[Markers, ...] = (Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),)
    stop_tokens: tuple[str, ...] = ("</s>", "▁<EOT>")
