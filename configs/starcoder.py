"""StarCoder, SantaCoder and their chat fine-tunes."""

from collections.abc import Mapping

import attrs

from configs import fim
from configs.base import Markers, ModelConfig, RepositoryFormat


@attrs.frozen(kw_only=True)
class StarCoderConfig(ModelConfig):
    name: str = "starcoder"
    model_types: tuple[str, ...] = ("gpt_bigcode",)
    models: Mapping[str, str] = {
        "starcoder": "bigcode/starcoder",
        "starcoderbase-1b": "bigcode/starcoderbase-1b",
        "santacoder": "bigcode/gpt_bigcode-santacoder",
    }
    markers: tuple[Markers, ...] = (fim.STARCODER.markers, fim.SANTACODER.markers)
    stop_tokens: tuple[str, ...] = fim.STARCODER.stop_tokens
    repository: RepositoryFormat = fim.STARCODER.repository
