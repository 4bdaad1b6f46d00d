"""StarCoder2."""

from collections.abc import Mapping

import attrs

from configs import fim
from configs.base import Markers, ModelConfig, RepositoryFormat


@attrs.frozen(kw_only=True)
class StarCoder2Config(ModelConfig):
    name: str = "starcoder2"
    model_types: tuple[str, ...] = ("starcoder2",)
    models: Mapping[str, str] = {"starcoder2": "bigcode/starcoder2-3b", "starcoder2-7b": "bigcode/starcoder2-7b"}
    markers: tuple[Markers, ...] = (fim.STARCODER2.markers,)
    stop_tokens: tuple[str, ...] = fim.STARCODER2.stop_tokens
    repository: RepositoryFormat = fim.STARCODER2.repository
