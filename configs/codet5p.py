"""CodeT5+, small and large."""

from collections.abc import Mapping
from typing import Any

import attrs

from configs.base import ModelConfig


@attrs.frozen(kw_only=True)
class CodeT5pConfig(ModelConfig):
    name: str = "codet5p"
    model_types: tuple[str, ...] = ("t5", "codet5p")
    models: Mapping[str, str] = {
        "codet5p": "Salesforce/codet5p-770m-py",
        "codet5p-220m": "Salesforce/codet5p-220m",
        "codet5p-2b": "Salesforce/codet5p-2b",
        "instructcodet5p": "Salesforce/instructcodet5p-16b",
    }
    defaults: Mapping[str, Any] = {"temperature": 0.2, "top_p": 0.95, "top_k": 50, "no_repeat_ngram_size": 10}
    conventions: tuple[str, ...] = ("stop_at_blank_line", "convert_indentation", "prime_decoder")
