"""The one request type. Every route and every Python call makes one."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from configs.generation import GenerationOptions

# In transformers' form: `(input_ids, scores)`, each with a batch of one.
LogitsProcessor = Callable[[Any, Any], Any]
StoppingCriterion = Callable[[Any, Any], Any]


@attrs.frozen
class File:
    path: str
    text: str


@attrs.frozen
class Block:
    """A suggestion ends at a later line that is indented less than this."""

    indent: int
    ends_at_same_indent: bool = False
    """Or as much, unless the line goes on with the statement above, as `else` does."""


@attrs.frozen(kw_only=True)
class Editor:
    """What an editor knows, apart from the text around the cursor."""

    path: str = ""
    repository: str = ""
    files: tuple[File, ...] = ()
    """Oldest first."""
    block: Block | None = None
    line_time_limit: float | None = None
    """Seconds of writing after which the next line break ends the suggestion."""
    uses_crlf: bool = False
    truncated: bool = False


@attrs.frozen
class Request:
    prompt: str | tuple[int, ...]
    options: GenerationOptions
    suffix: str | None = None
    continuation: str | None = None
    """Text to score after the prompt."""
    is_chat: bool = False
    editor: Editor | None = None
    anchor: int | None = None
    """Where in the prompt the middle starts."""
    logits_processors: tuple[LogitsProcessor, ...] = ()
    stopping_criteria: tuple[StoppingCriterion, ...] = ()
    messages: tuple[Mapping[str, str], ...] = ()
    """A conversation, each part with a `role` and its `content`. The model's chat template makes the prompt of it."""
