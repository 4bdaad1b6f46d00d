"""Chooses a token from a row of scores."""

import hashlib
import math

import attrs
import numpy as np
from numpy.typing import NDArray

from configs.errors import GenerationError
from configs.generation import GenerationOptions
from llms.engine import cutoffs, rows
from llms.engine.rows import Row

_DEFAULTS = attrs.fields_dict(GenerationOptions)
_BLOCK = 512


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on its arguments alone, so no batch, cache or draft can shift the stream."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


class Sampler:
    """One for each choice, since Mirostat has a state."""

    def __init__(self, options: GenerationOptions) -> None:
        self._options = options
        self._most_bits = 2 * options.mirostat_tau
        self._cuts = [
            (cut, value)
            for cut in cutoffs.CUTOFFS
            if (value := getattr(options, cut.__name__)) not in (_DEFAULTS[cut.__name__].default, -1)
            and not (cut is cutoffs.top_k and value <= rows.FEW)  # `distribution` starts with those
        ]

    def choose(self, scores: Row, quantile: float) -> int:
        """`quantile` is uniform in [0, 1)."""
        if self._options.greedy:
            ids, best = scores.best(1)
            require_a_token(best[0])
            return int(ids[0])
        kept, p = self.distribution(scores)
        index = _draw(p, quantile)
        if self._options.mirostat_mode:
            self._most_bits -= self._options.mirostat_eta * (-math.log2(p[index]) - self._options.mirostat_tau)
        return index if kept is None else int(kept[index])

    def distribution(self, scores: Row) -> tuple[NDArray[np.intp] | None, cutoffs.Probabilities]:
        """The ids that are kept (None for all), and their probabilities."""
        options = self._options
        ids, values = scores.best(options.top_k) if 0 < options.top_k <= rows.FEW else (None, scores.values)
        require_a_token(highest := values.max())
        with np.errstate(over="ignore"):
            p = np.exp((values - highest) * np.float32(1 / options.temperature))
        p /= p.sum()
        for cut, value in [(cutoffs.mirostat, self._most_bits)] if options.mirostat_mode else self._cuts:
            kept = np.flatnonzero(cut(p, value))
            ids, p = kept if ids is None else ids[kept], p[kept]
            p /= p.sum()
        return ids, p


def require_a_token(best_score: float) -> None:
    if best_score == -math.inf:
        raise GenerationError("The request's options ban every token.")


def _draw(p: cutoffs.Probabilities, quantile: float) -> int:
    """Inverts the cumulative distribution, first by blocks: a running sum over a whole vocabulary is slow."""
    block, quantile = (
        _locate(np.add.reduceat(p, np.arange(0, len(p), _BLOCK)), quantile) if len(p) > _BLOCK else (0, quantile)
    )
    return block * _BLOCK + _locate(p[block * _BLOCK : (block + 1) * _BLOCK], quantile)[0]


def _locate(weights: cutoffs.Probabilities, quantile: float) -> tuple[int, float]:
    """The index that `quantile` falls on, and how far into it. A weight of zero is never chosen."""
    totals = np.cumsum(weights, dtype=np.float64)
    point = min(quantile, 1 - 1e-12) * totals[-1]
    index = int(np.searchsorted(totals, point, side="right"))
    return index, (point - (totals[index - 1] if index else 0)) / float(weights[index])
