"""What the engine asks of a backend."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from configs.errors import GenerationError, ModelError
from configs.settings import Settings

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

    Rows = NDArray[np.float32] | torch.Tensor

DEFAULT_CACHE_BYTES = 2048 << 20


class BackendLostError(GenerationError):
    """The backend can run no more steps, for any request."""


@attrs.frozen
class Span:
    """Some new tokens of one sequence. Prefill and decode differ only in how many there are."""

    sequence: int
    tokens: Sequence[int]
    position: int
    """Of the first of `tokens`."""
    pages: Sequence[int] = ()
    """All the sequence's pages, with room for `tokens`."""
    wanted: int = 1
    """How many of the last tokens need logits."""
    wants_hidden: bool = False
    encoder_ids: Sequence[int] | None = None
    embeddings: NDArray[np.float32] | None = attrs.field(default=None, eq=False)
    """In place of the embeddings of the first of `tokens`. Only a backend with an `embedding_width` gets any."""
    encoder_embeddings: NDArray[np.float32] | None = attrs.field(default=None, eq=False)
    """The same, for all of `encoder_ids`."""


def given_embeddings(spans: Sequence[Span]) -> list[tuple[int, NDArray[np.float32]]]:
    """Each run of them, with its first place among all the step's tokens."""
    firsts = itertools.accumulate((len(span.tokens) for span in spans), initial=0)
    return [(first, span.embeddings) for span, first in zip(spans, firsts, strict=False) if span.embeddings is not None]


@attrs.frozen
class Output:
    """One float32 row for each wanted token, in the order of the spans. The next step may overwrite them.

    A backend gives NumPy arrays, or tensors on any device. `logits` and `hidden` are always tensors.
    """

    logit_rows: Rows = attrs.field(alias="logits")
    hidden_rows: Rows | None = attrs.field(default=None, alias="hidden")

    @property
    def logits(self) -> torch.Tensor:
        import torch

        return torch.as_tensor(self.logit_rows)

    @property
    def hidden(self) -> torch.Tensor | None:
        import torch

        return None if self.hidden_rows is None else torch.as_tensor(self.hidden_rows)


class Backend(abc.ABC):
    """A paged backend keeps its KV cache in the pages that the engine names. Any other keeps its own state."""

    name: str
    precision: str
    device = "cpu"
    threads = 1
    torch_threads = 1
    """For the engine's thread. torch's idle threads spin, so they must not stand beside the native ones."""
    context_length: int
    step_tokens: int
    """The most tokens in one step."""
    cheap_tokens = 0
    """A step of up to this many tokens takes little longer than a step of one."""
    graph_tokens = 0
    """A step of up to this many tokens is replayed as a CUDA graph."""
    max_sequences = 64
    """The most that run at once."""
    embedding_width: int | None = None
    """None if it takes no embeddings in place of tokens."""
    page_size = 0
    page_count = 0
    """Zero if the backend is not paged."""

    @abc.abstractmethod
    def step(self, spans: Sequence[Span]) -> Output:
        """Runs the model. If it raises, the same spans may be run again."""

    def copy_page(self, source: int, target: int) -> None:
        raise NotImplementedError

    def fork(self, parent: int, child: int) -> None:  # noqa: B027
        """Gives the new sequence `child` whatever state `parent` has outside its pages."""

    def release(self, sequence: int) -> None:  # noqa: B027
        """Forgets a sequence, which may never have run."""

    def share_threads(self, pools: dict[int, Any]) -> None:  # noqa: B027
        """Uses the pool that `pools` has for its number of threads, or leaves its own there for other models."""

    def when_lost(self, callback: Callable[[BackendLostError], None]) -> None:  # noqa: B027
        """Calls back, on any thread, if it fails for good between steps."""

    def close(self) -> None:  # noqa: B027
        """Stops any threads."""

    def size_cache(
        self,
        settings: Settings,
        model_context: int,
        page_bytes: int,
        spare_memory: int,
        default_bytes: int | None = None,
    ) -> None:
        """Sets `page_count` from the budget, and lowers `context_length` to what those pages hold."""
        if settings.cache_mb is None:
            budget = default_bytes or min(DEFAULT_CACHE_BYTES, spare_memory // 2)
        elif (budget := int(settings.cache_mb * 2**20)) > spare_memory:
            raise ModelError(f"cache_mb is {settings.cache_mb:g}, but only {spare_memory >> 20} MB of memory is spare.")
        self.page_count = budget // page_bytes
        if self.page_count < 1:
            raise ModelError(f"The cache needs at least {page_bytes / 2**20:.3g} MB for this model; raise cache_mb.")
        self.context_length = min(
            model_context, settings.context_length or model_context, self.page_count * self.page_size
        )
