"""Passes over a whole row of logits, which would otherwise be a large share of a small model's step."""

import math

import numpy as np
from numpy.typing import NDArray

from llms.backends.native.kernels.compiler import entry_point, kernel
from llms.backends.native.kernels.functions import exp, maximum
from llms.backends.native.kernels.machine import pointer
from llms.backends.native.kernels.processor import LANES
from llms.backends.native.kernels.vector import fma, lane_max, lane_sum, load, splat


@entry_point
def all_finite(row: NDArray[np.float32]) -> bool:
    start, whole = pointer(row.ctypes.data, np.float32), len(row) // LANES * LANES
    zeros = splat(0)
    for first in range(0, whole, LANES):
        zeros = fma(load(start + first), 0, zeros)
    total = lane_sum(zeros)
    for index in range(whole, len(row)):
        total += row[index] * 0
    return total == 0


@entry_point
def log_sum_exp(row: NDArray[np.float32]) -> float:
    start, whole = pointer(row.ctypes.data, np.float32), len(row) // LANES * LANES
    top = splat(-np.inf)
    for first in range(0, whole, LANES):
        top = maximum(top, load(start + first))
    highest = lane_max(top)
    for index in range(whole, len(row)):
        highest = max(highest, row[index])
    total = 0.0
    for first in range(0, whole, LANES):
        total += lane_sum(exp(load(start + first) - highest))
    for index in range(whole, len(row)):
        total += math.exp(row[index] - highest)
    return highest + math.log(total)


@kernel
def _insert(row: NDArray[np.float32], best: NDArray[np.intp], place: int, token: int) -> None:
    while place > 0 and row[best[place - 1]] < row[token]:
        best[place] = best[place - 1]
        place -= 1
    best[place] = token


@entry_point
def find_best(row: NDArray[np.float32], best: NDArray[np.intp]) -> None:
    """Fills `best` with the ids of the highest scores, highest first. Of equal scores the lower id wins."""
    start, last = pointer(row.ctypes.data, np.float32), len(best) - 1
    for token in range(len(best)):
        _insert(row, best, token, token)
    for first in range(len(best), len(row), LANES):
        if first + LANES <= len(row) and lane_max(load(start + first)) <= row[best[last]]:
            continue
        for token in range(first, min(first + LANES, len(row))):
            if row[token] > row[best[last]]:
                _insert(row, best, last, token)
