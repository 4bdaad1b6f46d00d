"""StarCoder2."""

from collections.abc import Mapping

import attrs

from configs.base import Markers, ModelConfig


@attrs.frozen(kw_only=True)
class StarCoder2Config(ModelConfig):
    name: str = "starcoder2"
    model_types: tuple[str, ...] = ("starcoder2",)
    models: Mapping[str, str] = {"starcoder2": "bigcode/starcoder2-3b", "starcoder2-7b": "bigcode/starcoder2-7b"}
    markers: tuple[Markers, ...] = (Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),)
    stop_tokens: tuple[str, ...] = ("<|endoftext|>", "<fim_pad>", "<repo_name>", "<file_sep>")
