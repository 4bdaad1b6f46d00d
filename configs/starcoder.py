"""StarCoder, SantaCoder and their chat fine-tunes."""

from collections.abc import Mapping

import attrs

from configs.base import Markers, ModelConfig


@attrs.frozen(kw_only=True)
class StarCoderConfig(ModelConfig):
    name: str = "starcoder"
    model_types: tuple[str, ...] = ("gpt_bigcode",)
    models: Mapping[str, str] = {
        "starcoder": "bigcode/starcoder",
        "starcoderbase-1b": "bigcode/starcoderbase-1b",
        "santacoder": "bigcode/gpt_bigcode-santacoder",
    }
    markers: tuple[Markers, ...] = (
        Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    )
    stop_tokens: tuple[str, ...] = ("<|endoftext|>", "<fim_pad>", "<fim-pad>", "<|end|>")
