"""The boundary between the engine and whatever runs the model: launch a step, and collect its samples."""

import abc
import array
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from configs.errors import GenerationError, ModelError
from configs.settings import Settings
from llms.backends import resources
from llms.backends.sampling import sampler
from llms.backends.sampling.arrays import Array, Arrays
from llms.backends.sampling.sampler import Draws, Edit, Sample, Sampling

DEFAULT_CACHE_BYTES = 2048 << 20
# A draft model's KV cache comes on top of its target's, and is this much of that.
DRAFT_CACHE_SHARE = 0.25
_FEW_STATES, _MOST_STATES = 16, 256


class BackendLostError(GenerationError):
    """The backend can run no more steps, for any request."""


@attrs.define(eq=False)
class Span:
    """One sequence's new tokens in a step. Prefill, decode and checking a draft differ only in how many there are."""

    sequence: int
    tokens: Sequence[int]
    position: int
    """Of the first of `tokens`."""
    pages: Sequence[int] = ()
    """The sequence's page table."""
    wanted: int = 1
    """How many of the last tokens need logits. Each gives a `Sample`."""
    sampling: Sampling | None = None
    """The engine sends this and `pages` only when either has changed. Otherwise `launch` fills them in."""
    scored: Sequence[int] = ()
    """Within a prompt the next tokens are known, so the first samples only score these."""
    edits: Sequence[Sequence[Edit]] = ()
    """For each of the other samples, if any has some."""
    wants_logits: bool = False
    """The engine chooses those other tokens itself, from whole rows of logits."""
    wants_hidden: bool = False
    encoder_ids: Sequence[int] | None = None
    embeddings: NDArray[np.float32] | None = None
    """In place of the embeddings of the first of `tokens`. Only a backend with an `embedding_width` gets any."""
    encoder_embeddings: NDArray[np.float32] | None = None
    """The same, for all of `encoder_ids`."""
    source_state: int = 0
    """For a hybrid: the number of the recurrent state at `position`. At position 0 it is not read."""
    target_states: Sequence[tuple[int, int]] = ()
    """Rising positions, each with the state to write there. Tokens past the last are a draft, and change no state."""
    target_pages: Sequence[int] = ()
    """For a backend that `reads_target`: the target's page table. Without it, the one token is its own last guess."""


def given_embeddings(spans: Sequence[Span]) -> list[tuple[int, NDArray[np.float32]]]:
    """The embeddings that spans bring, each with its first place among all the step's tokens."""
    firsts = itertools.accumulate((len(span.tokens) for span in spans), initial=0)
    return [(first, span.embeddings) for span, first in zip(spans, firsts, strict=False) if span.embeddings is not None]


@attrs.frozen
class Output:
    """The model's float32 rows for the wanted tokens, in the order of the spans. The next step may overwrite them."""

    logits: Array
    hidden: Array = None


class Backend(abc.ABC):
    """Runs a model, and samples. A subclass writes `forward` and `arrays_for`.

    A paged backend keeps its KV cache in the pages that the engine names, and a hybrid's recurrent states likewise.
    One that is not paged keeps all by sequence, and follows `fork` and `release`.
    """

    name: str
    precision: str
    device = "cpu"
    is_asynchronous = False
    """`launch` returns while the device still works, so the engine can prepare the next step meanwhile."""
    is_stateless = False
    """It has no KV cache at all, so a failed step can be repeated even though it is not paged."""
    give_way: Callable[[], None] = staticmethod(lambda: None)
    """A backend whose steps can be long calls this within one. It returns when no other model's work is due."""
    threads = 1
    context_length: int
    vocabulary_size: int | None = None
    """The tokenizer's. Many models have more logits than that, which are never sampled."""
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
    state_count = 0
    """How many recurrent states it has room for. Zero unless it is paged and the model is a hybrid."""
    window = 0
    window_page_count = 0
    """If not zero, the layers that see only the last `window` tokens keep their KV cache in so many pages apart."""
    mtp: "Backend | None" = None
    """It runs the model's own head for multi-token prediction, if that was asked for."""
    reads_target = False
    """Whether it is such a head, whose input includes the hidden states that its target keeps in its pages."""

    def __init__(self) -> None:
        self._sequences: dict[int, tuple[Sequence[int], Sampling]] = {}
        """Each one's page table and sampling options."""

    @abc.abstractmethod
    def forward(self, spans: Sequence[Span]) -> Output:
        """Runs the model on spans that have their page tables."""

    @abc.abstractmethod
    def arrays_for(self, logits: Array) -> Arrays:
        """The operations for the kind of array that `forward` gave."""

    def launch(self, spans: Sequence[Span]) -> None:
        """Starts the model and the sampling. If it raises, the same spans may be launched again."""
        for span in spans:
            if span.sampling:
                self._sequences[span.sequence] = array.array("q", span.pages), span.sampling
            span.pages, span.sampling = self._sequences[span.sequence]
        output, draws = self.forward(spans), _draws(spans)
        logits, arrays = output.logits[:, : self.vocabulary_size], self.arrays_for(output.logits)
        with np.errstate(all="ignore"):  # a row that is not finite is reported in its sample
            columns = sampler.sample(arrays, logits, draws) if draws.samplings else []
        self._launched = spans, draws, Output(logits, output.hidden), columns, arrays.to_host

    def collect(self) -> list[list[Sample]]:
        """Waits for the step that was launched last, and gives each span's samples."""
        spans, draws, output, columns, to_host = self._launched
        del self._launched
        samples = sampler.read_samples(to_host(columns), draws) if columns else []
        by_span, stop = [], 0
        for span in spans:
            first, stop = stop, stop + span.wanted
            by_span.append(samples[first:stop])
            if span.wants_logits and (unscored := first + len(span.scored)) < stop:
                for sample, row in zip(samples[unscored:stop], to_host([output.logits[unscored:stop]]), strict=True):
                    sample.logits = row
            if span.wants_hidden and span.wanted:
                for sample, row in zip(by_span[-1], to_host([output.hidden[first:stop]]), strict=True):
                    sample.hidden = row
        return by_span

    def copy_page(self, source: int, target: int) -> None:
        raise NotImplementedError

    def give_window_page(self, page: int, window_page: int) -> None:
        """From now on, the sliding layers' part of `page` is in `window_page`."""
        raise NotImplementedError

    @property
    def window_pages_in_step(self) -> int:
        """The most that one sequence needs at once: for its window and a step, off a page's edge, and for a copy."""
        return -(-(self.window + self.step_tokens) // self.page_size) + 2

    def keep_drafted(self, state: int, count: int) -> None:
        """Moves the last state that a span of the last step wrote on by the first `count` tokens of its draft."""
        raise NotImplementedError

    def fork(self, parent: int, child: int) -> None:  # noqa: B027
        """Gives the new sequence `child` whatever state `parent` has outside its pages."""

    def release(self, sequence: int) -> None:
        """Forgets a sequence, which may never have run."""
        self._sequences.pop(sequence, None)

    def share_threads(self, pools: dict[int, Any]) -> None:  # noqa: B027
        """Uses the pool that `pools` has for its number of threads, or leaves its own there for other models."""

    def lend_threads(self, other: "Backend") -> None:  # noqa: B027
        """Lets a backend that is closed before this one, and never runs at the same time, use its threads."""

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
        state_bytes: int = 0,
        sliding_bytes: int = 0,
    ) -> None:
        """Sets `page_count` and `state_count` from the budget, and lowers `context_length` to what the pages hold.

        `sliding_bytes` is the part of `page_bytes` that is for layers with `window`.
        """
        if settings.cache_mb is None:
            budget = default_bytes or min(max(DEFAULT_CACHE_BYTES, 2 * _FEW_STATES * state_bytes), spare_memory // 2)
        elif (budget := int(settings.cache_mb * 2**20)) > spare_memory:
            raise ModelError(f"cache_mb is {settings.cache_mb:g}, but only {spare_memory >> 20} MB of memory is spare.")
        if state_bytes:
            # A quarter of the budget, or up to half where that would be only a few.
            fitting = budget // state_bytes
            self.state_count = min(max(2, fitting // 4, min(_FEW_STATES, fitting // 2)), _MOST_STATES)
            # In a step, each sequence may read one state and write another.
            self.max_sequences = min(self.max_sequences, self.state_count // 2)
        self.page_count = (budget - self.state_count * state_bytes) // page_bytes
        if self.page_count < 1:
            least = (page_bytes + 2 * state_bytes) / 2**20
            raise ModelError(f"The cache needs at least {least:.3g} MB for this model; raise cache_mb.")
        if 0 < sliding_bytes < page_bytes and not state_bytes:
            # Half of the budget at most, and no more than all sequences can use at once.
            for_one = self.window_pages_in_step
            if (
                count := min(max(for_one, budget // 2 // sliding_bytes), for_one * self.max_sequences)
            ) < self.page_count:
                self.window_page_count = count
                self.page_count = (budget - count * sliding_bytes) // (page_bytes - sliding_bytes)
        self.context_length = min(
            model_context, settings.context_length or model_context, self.page_count * self.page_size
        )


def draft_settings(draft: Settings, target: Settings) -> Settings:
    """The settings with which a draft model runs inside its target's engine."""
    cache_mb = target.cache_mb or min(DEFAULT_CACHE_BYTES, resources.available_memory() // 2) / 2**20
    return attrs.evolve(
        draft,
        draft_model=None,
        device="cpu" if target.backend == "native" else target.device,
        threads=target.threads,
        context_length=target.context_length,
        cache_mb=DRAFT_CACHE_SHARE * cache_mb,
    )


def _draws(spans: Sequence[Span]) -> Draws:
    draws = Draws([], [])
    for span in spans:
        assert span.sampling
        first_row, end = len(draws.positions), span.position + len(span.tokens) + 1
        draws.samplings += [span.sampling] * span.wanted
        draws.positions += range(end - span.wanted, end)
        if span.scored or span.edits or span.wants_logits:
            # Where the engine chooses, only the check for finite logits is of use, so any token will do.
            given = [*span.scored, *[0] * (span.wanted - len(span.scored) if span.wants_logits else 0)]
            draws.given.update(enumerate(given, first_row))
            draws.edits.update(enumerate(span.edits, first_row + len(span.scored)))
    return draws
