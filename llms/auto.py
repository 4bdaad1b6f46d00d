"""Any other causal or encoder-decoder checkpoint that transformers can run."""

from typing import ClassVar

import attrs

from configs.auto import AutoConfig
from configs.base import ModelConfig
from llms.base import LLM
from llms.store import families
from llms.store.checkpoint import Checkpoint, Description


class Auto(LLM):
    config: ModelConfig = AutoConfig()
    is_fallback: ClassVar[bool] = True

    @classmethod
    def recognises(cls, description: Description) -> bool:
        return True

    def configure(self, checkpoint: Checkpoint) -> ModelConfig:
        """Borrows the markers of a family that spells them as this tokenizer does."""
        others: list[ModelConfig] = [family.config for family in families.all_families()]
        for other in others:
            if any(checkpoint.has_token(markers.prefix) for markers in other.markers):
                return attrs.evolve(other, name="auto", stop_tokens=other.stop_tokens + self.config.stop_tokens)
        return self.config
