"""CodeGen."""

from collections.abc import Mapping

import attrs

from configs.base import ModelConfig


@attrs.frozen(kw_only=True)
class CodeGenConfig(ModelConfig):
    name: str = "codegen"
    model_types: tuple[str, ...] = ("codegen",)
    models: Mapping[str, str] = {"codegen": "Salesforce/codegen-350M-mono", "codegen-2b": "Salesforce/codegen-2B-mono"}
    stop_tokens: tuple[str, ...] = ("<|endoftext|>",)
