"""A decoder as the kernels read it."""

from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from llms.backends.native.formats import Bytes, WeightFormat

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
class PackedLayer:
    attention_norm: PackedNorm
    projections: Sequence[Matrix]
    """Side by side, their outputs are the queries, the keys and the values."""
    head_norms: PackedNorm | None
    score_scale: float
    output: Matrix
    mlp_norm: PackedNorm | None
    router: Matrix | None
    expansions: Sequence[Matrix]
    """One, or a gate and the layer that it multiplies where they have different formats."""
    contraction: Matrix
