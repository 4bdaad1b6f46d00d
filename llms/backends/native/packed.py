"""A decoder as the kernels read it. It holds only NumPy arrays, so it can be kept on disk and run without torch."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from llms.backends.decoder import Attention, DecoderShape, DeltaNet, FeedForward
from llms.backends.native.formats import Bytes, WeightFormat
from llms.backends.quantised import Quantised

Order = NDArray[np.intp]
"""A place in something else for each place here, or -1 for padding."""


@attrs.frozen
class Matrix:
    format: WeightFormat
    panels: Bytes
    """[block][part][byte], where a gate's panel comes before the one that it multiplies."""
    bias: NDArray[np.float32]
    depth: int
    inputs: Order | None = None
    """[expert][input]: each input's column in the source, if they are not in order."""
    experts: int = 1

    @property
    def blocks(self) -> int:
        """Of one expert."""
        return len(self.panels) // self.experts


@attrs.frozen
class PackedNorm:
    gain: NDArray[np.float32]
    bias: NDArray[np.float32]


@attrs.frozen(kw_only=True)
class PackedDelta:
    convolution: NDArray[np.float32]
    """[block of channels][tap][LANES]"""
    decay_rates: NDArray[np.float32]
    decay_biases: NDArray[np.float32]
    norm: PackedNorm


@attrs.frozen(kw_only=True)
class PackedSharedExpert:
    gate: Matrix | None
    expansions: Sequence[Matrix]
    contraction: Matrix


@attrs.frozen(kw_only=True)
class PackedLayerInput:
    gate: Matrix
    down: Matrix
    """It reads its layer's columns of all layers' embeddings."""
    norm: PackedNorm


@attrs.frozen(kw_only=True)
class PackedLayer:
    mixer: Attention | DeltaNet
    feed_forward: FeedForward
    attention_norm: PackedNorm
    projections: Sequence[Matrix]
    """Side by side, their outputs are the queries, the keys, the values, and a delta net's decays and strengths."""
    head_norms: PackedNorm | None
    rotary_frequencies: NDArray[np.float32]
    score_scale: float
    output: Matrix
    mlp_norm: PackedNorm | None
    router: Matrix | None
    expansions: Sequence[Matrix]
    """One, or a gate and the layer that it multiplies where they have different formats."""
    contraction: Matrix
    output_gate: Matrix | None = None
    delta: PackedDelta | None = None
    shared_expert: PackedSharedExpert | None = None
    sinks: NDArray[np.float32] | None = None
    expert_scales: NDArray[np.float32] | None = None
    post_norms: Sequence[PackedNorm] = ()
    branch_norms: Sequence[PackedNorm] = ()
    """In the order of the fields of `BranchNorms`."""
    layer_input: PackedLayerInput | None = None
    residual_scale: float = 1.0

    @property
    def has_cache(self) -> bool:
        return isinstance(self.mixer, Attention) and self.mixer.shares_cache_of is None


@attrs.frozen
class Embedding:
    """In the checkpoint's own type: exact, and no memory for rows that are never used."""

    table: NDArray[Any] | Quantised
    """NumPy has no bfloat16, so its bits stand as int16."""

    def rows(self, indexes: NDArray[np.intp]) -> NDArray[np.float32]:
        rows = self.table[indexes]
        if isinstance(rows, Quantised):
            return rows.floats()
        return (rows.astype(np.int32) << 16).view(np.float32) if rows.dtype == np.int16 else rows.astype(np.float32)


@attrs.frozen(kw_only=True)
class PackedLayerEmbeddings:
    table: Embedding
    projection: Matrix
    """Each layer's outputs are padded."""
    norm: PackedNorm


@attrs.frozen(kw_only=True)
class PackedMTPHead:
    embedding_norm: PackedNorm
    hidden_norm: PackedNorm
    projection: Matrix
    layer: PackedLayer
    final_norm: PackedNorm


@attrs.frozen(kw_only=True)
class PackedDecoder:
    shape: DecoderShape
    weight_bytes: int
    embedding: Embedding
    embedding_scale: float
    position_embedding: Embedding | None
    layer_embeddings: PackedLayerEmbeddings | None
    layers: Sequence[PackedLayer]
    final_norm: PackedNorm
    head: Matrix
    mtp: PackedMTPHead | None = None

    @property
    def matrices(self) -> list[Matrix]:
        """All but the small ones, such as the routers."""
        kinds = ((*each.projections, each.output, *each.expansions, each.contraction) for each in self.layers)
        shared = ((*mlp.expansions, mlp.contraction) for each in self.layers if (mlp := each.shared_expert))
        gates = (each.output_gate for each in self.layers if each.output_gate)
        return [*itertools.chain(*kinds, *shared), *gates, self.head]

    @property
    def is_mapped(self) -> bool:
        """Whether the weights are mapped from a file. The system then counts their memory as free."""
        return not self.head.panels.flags.writeable
