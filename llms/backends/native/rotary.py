"""RoPE's cosines and sines."""

import numpy as np
from numpy.typing import NDArray

from llms.backends.native.kernels.processor import LANES
from llms.backends.native.memory import Arena, padded


class RotaryTable:
    """[position][block][cosines, signed sines][LANES]. Lanes past the rotary size are not rotated."""

    # Positions are filled in this many at a time, when first reached. Most of a long context never is.
    _STRETCH = 256

    def __init__(self, arena: Arena, frequencies: NDArray[np.float32], amplitude: float, positions: int) -> None:
        blocks = padded(2 * len(frequencies), LANES) // LANES
        self.values = arena.zeros((padded(positions, self._STRETCH), blocks, 2, LANES))
        both = np.stack([frequencies, np.full_like(frequencies, amplitude)])
        unrotated = np.tile(np.array([[0], [1]], np.float32), blocks * LANES // 2 - len(frequencies))
        self._frequencies, self._amplitudes = np.hstack([both, unrotated]).reshape(2, blocks, LANES // 2)
        self._filled = 0

    def reach(self, position: int) -> None:
        while self._filled <= position:
            stretch = self.values[self._filled : self._filled + self._STRETCH]
            angles = np.multiply.outer(
                np.arange(self._filled, self._filled + self._STRETCH, dtype=np.float32), self._frequencies
            )
            cosines, sines = np.cos(angles) * self._amplitudes, np.sin(angles) * self._amplitudes
            stretch[:, :, 0, 0::2] = stretch[:, :, 0, 1::2] = cosines
            stretch[:, :, 1, 0::2], stretch[:, :, 1, 1::2] = -sines, sines
            self._filled += self._STRETCH
