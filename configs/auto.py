"""Every other model."""

import attrs

from configs.base import Markers, ModelConfig


@attrs.frozen(kw_only=True)
class AutoConfig(ModelConfig):
    name: str = "auto"
    markers: tuple[Markers, ...] = (Markers("<|fim_begin|>", "<|fim_hole|>", "<|fim_end|>"),)
    """Spellings that no family has. Those of the families are tried too."""
    stop_tokens: tuple[str, ...] = ("<|file_separator|>",)
