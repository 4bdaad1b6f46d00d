"""Ways to cut off unlikely tokens. Each takes probabilities in any order, and says which to keep."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Probabilities = NDArray[np.float32]
Mask = NDArray[np.bool_]


def top_k(p: Probabilities, count: int) -> Mask:
    return p >= (np.partition(p, -count)[-count] if count < len(p) else 0)


def top_p(p: Probabilities, mass: float) -> Mask:
    # Tokens below this floor cannot add up to the tail that is cut, so most of a vocabulary needs no sorting.
    likely = np.sort(p[p >= min((1 - mass) / len(p), p.max())])[::-1]
    return p >= _where_mass_is_reached(likely, likely, mass)


def min_p(p: Probabilities, share: float) -> Mask:
    return _at_least(p, share * p.max())


def typical_p(p: Probabilities, mass: float) -> Mask:
    distance = np.abs(_surprise(p) - _entropy(p))
    order = np.argsort(distance)
    keep: Mask = distance <= _where_mass_is_reached(distance[order], p[order], mass)
    return keep


def epsilon_cutoff(p: Probabilities, epsilon: float) -> Mask:
    return _at_least(p, epsilon)


def eta_cutoff(p: Probabilities, eta: float) -> Mask:
    return _at_least(p, min(eta, eta**0.5 * np.exp(-_entropy(p))))


def tfs(p: Probabilities, mass: float) -> Mask:
    """Keeps the first token, and each next one while the curve's bend up to it stays within `mass` of the whole."""
    ordered = np.sort(p)[::-1].astype(np.float64)
    bend = np.cumsum(np.abs(np.diff(ordered, 2)))
    if len(bend) == 0 or bend[-1] == 0:
        return _at_least(p, 0)
    return _at_least(p, ordered[np.searchsorted(bend, mass * bend[-1], side="right")])


def top_a(p: Probabilities, factor: float) -> Mask:
    return _at_least(p, factor * p.max() ** 2)


def mirostat(p: Probabilities, most_bits: float) -> Mask:
    return _at_least(p, 2.0 ** -max(most_bits, 0))


def _at_least(p: Probabilities, floor: float) -> Mask:
    return p >= min(floor, float(p.max()))


def _where_mass_is_reached(values: Probabilities, p: Probabilities, mass: float) -> np.float32:
    return np.float32(values[min(int(np.searchsorted(np.cumsum(p, dtype=np.float64), mass)), len(p) - 1)])


def _surprise(p: Probabilities) -> Probabilities:
    return -np.log(np.maximum(p, np.float32(1e-38)))


def _entropy(p: Probabilities) -> float:
    return float((p * _surprise(p)).sum())


# By the names of their options, in the order in which they apply.
CUTOFFS: dict[str, Callable[..., Mask]] = {
    cut.__name__: cut for cut in (top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, tfs, top_a)
}
