"""Searches for the scale and the zero point with which a run of weights loses least to rounding."""

import numpy as np
from numpy.typing import NDArray

from llms.backends.native.kernels.compiler import entry_point, kernel
from llms.backends.native.kernels.functions import maximum, minimum, nearest
from llms.backends.native.kernels.machine import Pointer, pointer
from llms.backends.native.kernels.processor import LANES
from llms.backends.native.kernels.vector import Vector, fma, load, splat, store, where_less

# Each end of the range is moved inwards by so many steps of the grid. Clipping an extreme makes the other steps finer.
_CLIPPED_STEPS = (-0.25, 0.0, 0.25, 0.5, 0.9)


@kernel
def _refit(weights: Pointer, count: int, top: float, low: Vector, high: Vector) -> tuple[Vector, Vector, Vector]:
    """Rounds to the grid from `low` to `high`. Gives the least-squares scale and zero point, and what they explain."""
    per_step = top / (high - low)
    integers = squares = products = total = splat(0)
    for index in range(count):
        weight = load(weights + index * LANES)
        integer = minimum(maximum(nearest((weight - low) * per_step), 0), top)
        integers, squares = integers + integer, fma(integer, integer, squares)
        products, total = fma(integer, weight, products), total + weight
    covariance = products - integers * total / count
    scale = covariance / (squares - integers * integers / count)
    return scale, (integers - total / scale) / count, covariance * scale


@entry_point
def fit_runs(runs: NDArray[np.float32], top: int, scales: NDArray[np.float32], zeros: NDArray[np.float32]) -> None:
    """`runs` is [run][input][LANES], and the results are [run][LANES]. Integers and zero points go from 0 to `top`."""
    count = runs.shape[1]
    for run in range(len(runs)):
        weights = pointer(runs.ctypes.data, np.float32) + run * count * LANES
        low, high = splat(0), splat(1e-20)
        for index in range(count):
            weight = load(weights + index * LANES)
            low, high = minimum(low, weight), maximum(high, weight)
        step = (high - low) / top
        best_scale, best_zero, best = step, (0 - low) / step, splat(0)
        for from_low in _CLIPPED_STEPS:
            for from_high in _CLIPPED_STEPS:
                scale, zero, explained = _refit(weights, count, top, low + step * from_low, high - step * from_high)
                # A run of equal weights gives a NaN, which is not less than anything.
                explained = where_less(0, zero, where_less(zero, top, explained, 0), 0)
                best_scale = where_less(best, explained, scale, best_scale)
                best_zero = where_less(best, explained, zero, best_zero)
                best = maximum(best, explained)
        store(pointer(scales.ctypes.data, np.float32) + run * LANES, best_scale)
        store(pointer(zeros.ctypes.data, np.float32) + run * LANES, best_zero)
