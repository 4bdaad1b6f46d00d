"""The one request type. Every route and every Python call makes one."""

import enum
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import attrs

from configs.chat import ChatOptions
from configs.generation import GenerationOptions

# A request for more sequences than this is a batch, whoever sends it.
MAX_KEYSTROKE_WIDTH = 8
MAX_PATH_LENGTH = 4096
MAX_PASSAGES, MAX_PASSAGE_LENGTH = 64, 4096

# In transformers' form: `(input_ids, scores)`, each with a batch of one.
LogitsProcessor = Callable[[Any, Any], Any]
StoppingCriterion = Callable[[Any, Any], Any]


@attrs.frozen
class File:
    path: str
    text: str


@attrs.frozen
class Passage(File):
    """A part of a repository's file. For a class or a module it is an outline, with lines left out."""

    line: int
    """Its first line in the file, counted from 1."""


@attrs.frozen
class Block:
    """A suggestion ends at a later line that is indented less than this."""

    indent: int
    ends_at_same_indent: bool = False
    """A line with exactly this indent ends it too, unless the line continues the statement above, as `else` does."""


@attrs.frozen(kw_only=True)
class Editor:
    """What an editor knows, apart from the text around the cursor."""

    path: str = ""
    repository: str = ""
    files: tuple[File, ...] = ()
    """Other files that the client sent, oldest first."""
    passages: tuple[Passage, ...] = ()
    """Retrieved passages, the best first. As many as fit are shown to the model."""
    keeps_passages: bool = False
    """The client has had these passages before, and dropping one that it has typed since would void the KV cache."""
    block: Block | None = None
    line_time_limit: float | None = None
    """Seconds of writing after which the next line break ends the suggestion."""
    uses_crlf: bool = False
    laid_out: str = ""
    """The client's own prompt, where the model may understand it better than a new one."""


class Priority(enum.IntEnum):
    """How urgent a request is. The lowest value runs first."""

    KEYSTROKE = enum.auto()
    """Someone is typing and waits for it. It goes first, for a short while."""
    NORMAL = enum.auto()
    IDLE = enum.auto()
    """Nobody waits for it. It runs only while there is nothing else to do."""


@attrs.frozen
class Owner:
    """Whose share of the model a request uses. Clients share the model evenly, and so do one client's requests."""

    client: Hashable = None
    """On the server, the API key."""
    request: Hashable = None
    """The same for all the prompts that a client sent together. By default each prompt counts as a request."""


@attrs.frozen
class Request:
    """One prompt and its options. `Preparer` settles whatever its maker has left open."""

    prompt: str | tuple[int, ...]
    options: GenerationOptions
    suffix: str | None = None
    continuation: str | None = None
    """Text to score after the prompt."""
    is_chat: bool = False
    """The prompt is a conversation, already rendered by the chat template."""
    editor: Editor | None = None
    anchor: int | None = None
    """Where in the prompt the middle starts."""
    logits_processors: tuple[LogitsProcessor, ...] = ()
    stopping_criteria: tuple[StoppingCriterion, ...] = ()
    messages: tuple[Mapping[str, Any], ...] = ()
    """A conversation, each part with a `role` and its `content`. Unless `is_chat`, it has yet to become the prompt."""
    priority: Priority | None = None
    """By default an editor's request for a few suggestions is a keystroke, and any other is normal."""
    owner: Owner = Owner()
    path: str = ""
    """The current file's path, relative to the repository."""
    editor_temperature: float | None = None
    """Replaces the options' temperature, if the request turns out to be an editor's."""
    is_served: bool = False
    """A server's request does not wait for the repository to be indexed, and prefers passages that are cached."""
    prediction: str | None = None
    """What the reply will probably be."""
    chosen_options: frozenset[str] = frozenset({"temperature", "skip_special_tokens"})
    """The options that the client or a variable has set, which a next-edit prompt's own defaults leave alone."""
    chat: ChatOptions = ChatOptions()
    """Tools and template options, for `messages`."""
    inputs_embeds: Any = attrs.field(default=None, eq=False)
    """A tensor or an array of [token][feature], in place of the prompt, which is then empty."""
