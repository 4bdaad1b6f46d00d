"""What a model that writes no text makes of its hidden states: an embedding, or a document's score."""

from typing import Literal

import attrs

Purpose = Literal["generate", "embed", "rerank"]

# The key under which tabstop adds a `Pooling` to a stored config.json.
POOLING = "tabstop_pooling"
_DEEDS = {"generate": "write text", "embed": "make embeddings", "rerank": "rerank documents"}


def cannot(name: str, purpose: Purpose) -> str:
    """The start of a refusal."""
    return f"{name} cannot {_DEEDS[purpose]}"


@attrs.frozen(kw_only=True)
class Pooling:
    """It is read from sentence-transformers' files at import, and stored in the model's config."""

    purpose: Literal["embed", "rerank"]
    is_causal: bool = False
    """Only the last token's output counts, and the model runs like any decoder. Otherwise it runs as an encoder."""
    modes: tuple[str, ...] = ()
    """How the tokens' hidden states become one vector. The results of several modes stand side by side."""
    steps: tuple[str, ...] = ()
    """What follows, in order: `normalise`, or a dense layer by the name of its activation."""
    dimensions: int | None = None
    """The model keeps only this many of each embedding's first numbers, and does not normalise them again."""
    max_tokens: int | None = None
    prefix: str = ""
    """The model's default prompt, which goes before every text, or before the query."""
    lower_case: bool = False
    asks_question: bool = False
    """The query and the document go into Qwen3-Reranker's question."""
