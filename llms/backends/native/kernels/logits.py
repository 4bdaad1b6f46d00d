"""Passes over whole rows of logits, which would otherwise be a large share of a small model's step.

Each entry point takes contiguous [row][token], and fills its last argument with a row of results for each.
"""

import math

import numpy as np
from numpy.typing import NDArray

from llms.backends.native.kernels.compiler import entry_point, kernel
from llms.backends.native.kernels.functions import exp, maximum
from llms.backends.native.kernels.machine import Pointer, pointer
from llms.backends.native.kernels.processor import LANES
from llms.backends.native.kernels.vector import fma, lane_max, lane_sum, load, splat, store

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]


@kernel
def _start(row: Floats) -> Pointer:
    return pointer(row.ctypes.data, np.float32)


@kernel
def _whole_vectors(row: Floats) -> int:
    """How many of the row's values fill vectors. The rest are taken one at a time."""
    return len(row) // LANES * LANES


@kernel
def _highest(row: Floats) -> float:
    top = splat(-np.inf)
    for first in range(0, _whole_vectors(row), LANES):
        top = maximum(top, load(_start(row) + first))
    highest = lane_max(top)
    for token in range(_whole_vectors(row), len(row)):
        highest = max(highest, row[token])
    return highest


@entry_point
def are_finite(scores: Floats, results: NDArray[np.bool_]) -> None:
    for index, row in enumerate(scores):
        zeros = splat(0)
        for first in range(0, _whole_vectors(row), LANES):
            zeros = fma(load(_start(row) + first), 0, zeros)
        total = lane_sum(zeros)
        for token in range(_whole_vectors(row), len(row)):
            total += row[token] * 0
        results[index, 0] = total == 0


@entry_point
def log_sum_exp(scores: Floats, results: Doubles) -> None:
    for index, row in enumerate(scores):
        highest, total = _highest(row), 0.0
        for first in range(0, _whole_vectors(row), LANES):
            total += lane_sum(exp(load(_start(row) + first) - highest))
        for token in range(_whole_vectors(row), len(row)):
            total += math.exp(row[token] - highest)
        results[index, 0] = highest + math.log(total)


@entry_point
def softmax(scores: Floats, inverse_temperatures: Doubles, results: Floats) -> None:
    for index, row in enumerate(scores):
        p, highest, scale, total = results[index], _highest(row), inverse_temperatures[index, 0], 0.0
        for first in range(0, _whole_vectors(row), LANES):
            weights = exp((load(_start(row) + first) - highest) * scale)
            store(_start(p) + first, weights)
            total += lane_sum(weights)
        for token in range(_whole_vectors(row), len(row)):
            # The same arithmetic as above, so that equal scores tie, and a cutoff keeps all of them or none.
            p[token] = lane_max(exp((splat(row[token]) - highest) * scale))
            total += p[token]
        for token in range(len(row)):
            p[token] *= np.float32(1 / total)


@kernel
def _block_sum(p: Floats, first: int) -> float:
    if first + LANES <= len(p):
        return float(lane_sum(load(_start(p) + first)))
    total = 0.0
    for token in range(first, len(p)):
        total += p[token]
    return total


@entry_point
def draw(probabilities: Floats, quantiles: Doubles, results: NDArray[np.intp]) -> None:
    """Inverts the cumulative distribution, first by blocks: a running sum over a whole vocabulary is slow."""
    for index, p in enumerate(probabilities):
        total = 0.0
        for first in range(0, len(p), LANES):
            total += _block_sum(p, first)
        point, reached, block = quantiles[index, 0] * total, 0.0, 0
        while block + LANES < len(p) and reached + _block_sum(p, block) <= point:
            reached, block = reached + _block_sum(p, block), block + LANES
        results[index, 0] = block
        for token in range(block, min(block + LANES, len(p))):
            if p[token] > 0 and reached <= point:
                results[index, 0], reached = token, reached + p[token]


@kernel
def _insert(row: Floats, best: NDArray[np.intp], place: int, token: int) -> None:
    while place > 0 and row[best[place - 1]] < row[token]:
        best[place] = best[place - 1]
        place -= 1
    best[place] = token


@entry_point
def find_best(scores: Floats, results: NDArray[np.intp]) -> None:
    """An insertion sort of ids by score, which is quick for a few. Of equal scores the lower id wins."""
    for index, row in enumerate(scores):
        best, last = results[index], results.shape[1] - 1
        for token in range(len(best)):
            _insert(row, best, token, token)
        for first in range(len(best), len(row), LANES):
            if first + LANES <= len(row) and lane_max(load(_start(row) + first)) <= row[best[last]]:
                continue
            for token in range(first, min(first + LANES, len(row))):
                if row[token] > row[best[last]]:
                    _insert(row, best, last, token)
