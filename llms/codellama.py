"""Code Llama: a Llama that is known by its markers."""

from configs.base import ModelConfig
from configs.codellama import CodeLlamaConfig
from llms.llama import Llama
from llms.store.checkpoint import Description


class CodeLlama(Llama):
    config: ModelConfig = CodeLlamaConfig()

    @classmethod
    def recognises(cls, description: Description) -> bool:
        return super().recognises(description) and description.has_token(cls.config.markers[0].prefix)
