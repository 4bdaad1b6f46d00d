"""DeepSeek-Coder. The bars in its markers are U+FF5C, and the low blocks U+2581."""

from collections.abc import Mapping

import attrs

from configs.base import Markers, ModelConfig


@attrs.frozen(kw_only=True)
class DeepSeekCoderConfig(ModelConfig):
    name: str = "deepseek"
    model_types: tuple[str, ...] = ("llama",)
    models: Mapping[str, str] = {"deepseek-coder": "deepseek-ai/deepseek-coder-1.3b-base"}
    markers: tuple[Markers, ...] = (Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),)
    # An instruct model ends on the first in completion, and on the second in chat.
    stop_tokens: tuple[str, ...] = ("<｜end▁of▁sentence｜>", "<|EOT|>")
