"""The one request type. Every route and every Python call makes one."""

from collections.abc import Callable
from typing import Any

import attrs

from configs.generation import GenerationOptions

# In transformers' form: `(input_ids, scores)`, each with a batch of one.
LogitsProcessor = Callable[[Any, Any], Any]
StoppingCriterion = Callable[[Any, Any], Any]


@attrs.frozen
class Request:
    prompt: str | tuple[int, ...]
    options: GenerationOptions
    suffix: str | None = None
    continuation: str | None = None
    """Text to score after the prompt."""
    logits_processors: tuple[LogitsProcessor, ...] = ()
    stopping_criteria: tuple[StoppingCriterion, ...] = ()
