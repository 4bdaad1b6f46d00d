"""A loaded model that embeds or reranks: it makes the engine's tasks, and finishes the vectors that come back."""

import queue
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import more_itertools
import numpy as np
from numpy.typing import NDArray

from configs import strict
from configs.errors import InvalidValueError
from configs.generation import GenerationOptions
from configs.pooling import Pooling
from configs.request import Owner
from llms.embedding.inputs import Input, Inputs
from llms.engine.stream import Runner, Stream
from llms.engine.task import Event, Pooled, PoolingTask
from llms.store.checkpoint import Checkpoint
from llms.text.tokenizer import Tokenizer

Vectors = NDArray[np.float32]

_OPTIONS = GenerationOptions(temperature=0, max_tokens=0)
# The engine ranks all waiting sequences before each step, so a long list is handed over in parts.
_INPUTS_AT_ONCE = 1024


@attrs.frozen
class Batch:
    """Inputs on their way to the engine. They go shortest first, so that those in one step need little padding."""

    streams: list[Stream]
    places: list[int]
    """Of each stream's input, in the caller's order."""

    def rows(self, events: Iterable[Event]) -> Vectors:
        """Takes each stream's event, and gives the vectors in the caller's order."""
        return np.stack([each.vector for each in events if isinstance(each, Pooled)])[np.argsort(self.places)]


class Embedder:
    def __init__(
        self, checkpoint: Checkpoint, pooling: Pooling, tokenizer: Tokenizer, limit: int, engine: Runner
    ) -> None:
        self.inputs, self._engine, self._steps = Inputs(tokenizer, pooling, limit), engine, pooling.steps
        self._own_dimensions = pooling.dimensions
        self._dense = {
            name: checkpoint.tensor(name).float().numpy() for name in checkpoint.names if name.startswith("pooling.")
        }
        # This also warms the backend up.
        first = self._run([Input([0], False)])
        self.width = self.embeddings(first).shape[1] if pooling.purpose == "embed" else 1

    def embed(self, texts: str | Sequence[str], dimensions: int | None, truncate: bool) -> Vectors:
        self.check_dimensions(dimensions := strict.read("dimensions", dimensions, int | None))
        if not (listed := _read_texts("texts", [texts] if isinstance(texts, str) else texts)):
            return np.zeros((0, dimensions or self.width), np.float32)
        vectors = self.embeddings(self._run(self.inputs.of_texts(listed, truncate)), dimensions)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Sequence[str], truncate: bool) -> list[float]:
        query, listed = strict.read("query", query, str), _read_texts("documents", documents)
        return self.scores(self._run(self.inputs.of_pairs(query, listed, truncate))) if listed else []

    def batch(self, inputs: Sequence[Input], owner: Owner, salt: str) -> Batch:
        places = sorted(range(len(inputs)), key=lambda place: len(inputs[place].ids))
        shared: dict[str, Any] = {"options": _OPTIONS, "max_tokens": 0, "seed": 0, "owner": owner, "salt": salt}
        tasks = (
            PoolingTask(prompt=each.ids, truncated=each.is_truncated, answer_ids=self.inputs.answer_ids, **shared)
            for each in map(inputs.__getitem__, places)
        )
        return Batch([Stream(self._engine, task) for task in tasks], places)

    def _run(self, inputs: Iterable[Input]) -> Vectors:
        """Waits for the model's own vector of each input. There must be at least one."""
        parts = more_itertools.chunked(inputs, _INPUTS_AT_ONCE)
        return np.concatenate([_wait_for(self.batch(part, Owner(request=object()), "")) for part in parts])

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 1 <= dimensions <= self.width:
            raise InvalidValueError(f"dimensions must be from 1 to {self.width} for this model.", "dimensions")

    def embeddings(self, rows: Vectors, dimensions: int | None = None, normalise: bool = False) -> Vectors:
        """Applies the model's own last steps. A vector that it normalised has length 1 after a cut too."""
        for number, step in enumerate(self._steps):
            if step == "normalise":
                rows = _normalised(rows)
            else:
                # Not `@`, which would wake BLAS's threads beside the backend's.
                rows = np.einsum("ri,oi->ro", rows, self._dense[f"pooling.{number}.weight"])
                rows += self._dense.get(f"pooling.{number}.bias", 0)
                rows = np.tanh(rows) if step == "tanh" else rows
        rows = rows[:, : self._own_dimensions]
        if normalise or (dimensions and self._steps[-1:] == ("normalise",)):
            return _normalised(rows[:, :dimensions])
        return np.ascontiguousarray(rows[:, :dimensions])

    def scores(self, rows: Vectors) -> list[float]:
        """Each document's relevance, from 0 to 1. It is the sigmoid of a logit, or the share of yes against no."""
        logits = rows[:, 1] - rows[:, 0] if self.inputs.answer_ids else rows[:, 0]
        scores: list[float] = np.exp(-np.logaddexp(0, -logits.astype(np.float64))).tolist()
        return scores


def _read_texts(name: str, texts: Sequence[str]) -> tuple[str, ...]:
    return strict.read(name, texts, tuple[str, ...])


def _wait_for(batch: Batch) -> Vectors:
    inboxes = [queue.SimpleQueue[Event | Exception]() for _ in batch.streams]
    try:
        for stream, inbox in zip(batch.streams, inboxes, strict=True):
            stream.start(inbox.put)
        events = []
        for inbox in inboxes:
            if isinstance(item := inbox.get(), Exception):
                raise item
            events.append(item)
        return batch.rows(events)
    finally:
        for stream in batch.streams:
            stream.cancel()


def _normalised(rows: Vectors) -> Vectors:
    unit: Vectors = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return unit
