"""Runs a model's own head for multi-token prediction (MTP), as a draft model of one layer.

Its input at each position is made of that token's embedding and the final hidden state of the position before. The
first position has none before it, and gets zeros, as in llama.cpp.
"""

from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from configs.settings import Settings
from llms.backends.base import Output, Span
from llms.backends.native.backend import NativeBackend
from llms.backends.native.kernels import linear
from llms.backends.native.memory import Activations, padded
from llms.backends.native.packed import PackedDecoder, PackedNorm
from llms.backends.native.precisions import Precision
from llms.backends.native.stages import StageWriter


class MTPBackend(NativeBackend):
    reads_target = True

    def __init__(self, target: NativeBackend, decoder: PackedDecoder, precision: Precision, settings: Settings) -> None:
        """`decoder` is the target's, whose embedding and head serve here too."""
        assert decoder.mtp
        assert target.hidden_states is not None
        self._mtp, self._target_hidden = decoder.mtp, target.hidden_states
        own = {"layers": [self._mtp.layer], "final_norm": self._mtp.final_norm, "weight_bytes": 0, "mtp": None}
        super().__init__(attrs.evolve(decoder, **own), precision, settings)  # type: ignore[arg-type]
        width = self.shape.width
        self._joined, self._mixed = (Activations(self._arena, self.step_tokens, each) for each in (2 * width, width))
        writer = StageWriter(self._arena, self.threads, self.step_tokens, 2 * width)
        writer.linear(self._mtp.projection, self._joined, self._mixed)
        self._mixing_stages = writer.finish()
        self._pool.reserve(linear.scratch_bytes(padded(2 * width)))
        self._last_hidden: dict[int, NDArray[np.float32]] = {}
        """For each sequence with a guess in the last step. It stands in for the target's, which is not yet known."""

    def forward(self, spans: Sequence[Span]) -> Output:
        output, guessing = super().forward(spans), [span.sequence for span in spans for _ in range(span.wanted)]
        hidden = self._normed.read(len(guessing))[:, : self.shape.width] if guessing else ()
        self._last_hidden = dict(zip(guessing, hidden, strict=True))
        return output

    def _embed(self, tokens: list[int], spans: Sequence[Span]) -> NDArray[np.float32]:
        embeddings, hidden = super()._embed(tokens, spans), np.concatenate(list(map(self._hidden_before, spans)))
        parts = (
            self._normed_rows(embeddings, self._mtp.embedding_norm),
            self._normed_rows(hidden, self._mtp.hidden_norm),
        )
        self._joined.write(np.hstack(parts))
        self._pool.run(self._mixing_stages, len(tokens))
        return self._mixed.read(len(tokens))[:, : self.shape.width]

    def _hidden_before(self, span: Span) -> NDArray[np.float32]:
        if not span.target_pages:
            return self._last_hidden[span.sequence][None]
        before = np.arange(span.position - 1, span.position - 1 + len(span.tokens))
        places, slots = np.divmod(before, self.page_size)
        rows: NDArray[np.float32] = self._target_hidden[np.asarray(span.target_pages)[places], slots].astype(np.float32)
        rows[before < 0] = 0
        return rows

    def _normed_rows(self, rows: NDArray[np.float32], norm: PackedNorm) -> NDArray[np.float32]:
        scales = np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + np.float32(self.shape.epsilon))
        normed: NDArray[np.float32] = rows / scales * norm.gain[: self.shape.width]
        return normed
