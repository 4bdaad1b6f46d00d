"""GPT-2 and CodeParrot."""

from collections.abc import Mapping

import attrs

from configs.base import ModelConfig


@attrs.frozen(kw_only=True)
class GPT2Config(ModelConfig):
    name: str = "gpt2"
    model_types: tuple[str, ...] = ("gpt2",)
    models: Mapping[str, str] = {"gpt2": "openai-community/gpt2", "codeparrot": "codeparrot/codeparrot-small"}
    # CodeParrot's config names an end token that it does not have.
    stop_tokens: tuple[str, ...] = ("<|endoftext|>",)
