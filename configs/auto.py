"""Every other model."""

import attrs

from configs.base import ModelConfig


@attrs.frozen(kw_only=True)
class AutoConfig(ModelConfig):
    name: str = "auto"
