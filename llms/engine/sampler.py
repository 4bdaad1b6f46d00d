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
        self.options = options
        self.shortlist = options.top_k if 0 < options.top_k <= rows.FEW else 0
        """A small `top_k`, which is taken before anything is worked out for the whole vocabulary."""
        self.cutoffs: dict[str, float] = {
            name: value
            for name in cutoffs.CUTOFFS
            if (value := getattr(options, name)) not in (_DEFAULTS[name].default, -1)
            and not (name == "top_k" and self.shortlist)
        }
        """The others that are on, in order."""
        self._most_bits = 2 * options.mirostat_tau

    @property
    def needs_host(self) -> bool:
        """Mirostat's state depends on the last draw, and tail-free sampling on how many tokens are left."""
        return not self.options.greedy and bool(self.options.mirostat_mode or "tfs" in self.cutoffs)

    def choose(self, scores: Row, quantile: float) -> int:
        """`quantile` is uniform in [0, 1)."""
        if self.options.greedy:
            ids, best = scores.best(1)
            require_a_token(best[0])
            return int(ids[0])
        kept, p = self.distribution(scores)
        index = _draw(p, quantile)
        if self.options.mirostat_mode:
            self._most_bits -= self.options.mirostat_eta * (-math.log2(p[index]) - self.options.mirostat_tau)
        return index if kept is None else int(kept[index])

    def distribution(self, scores: Row) -> tuple[NDArray[np.intp] | None, cutoffs.Probabilities]:
        """The ids that are kept (None for all), and their probabilities."""
        options = self.options
        ids, values = scores.best(self.shortlist) if self.shortlist else (None, scores.values)
        require_a_token(highest := values.max())
        with np.errstate(over="ignore"):
            p = np.exp((values - highest) * np.float32(1 / options.temperature))
        p /= p.sum()
        cuts = [(cutoffs.CUTOFFS[name], value) for name, value in self.cutoffs.items()]
        for cut, value in [(cutoffs.mirostat, self._most_bits)] if options.mirostat_mode else cuts:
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
