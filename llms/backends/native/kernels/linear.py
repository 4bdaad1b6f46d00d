"""Linear layers, with the bias, activation, gate and residual applied while the sums are still in the cache."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from llms.backends.native.kernels.block_tiles import INPUT_BYTES, Code, panel_product
from llms.backends.native.kernels.compiler import kernel, stage_kernel
from llms.backends.native.kernels.functions import activate
from llms.backends.native.kernels.machine import Pointer, Record, item_size, pointer, record
from llms.backends.native.kernels.processor import INT8_TILE_ROWS, LANES, TILE_ROWS
from llms.backends.native.kernels.scalings import LAYOUTS, Scaling
from llms.backends.native.kernels.tiles import BLOCKS_AHEAD, GROUP, block_stride, float_tile, int8_tile
from llms.backends.native.kernels.vector import fma, load, store


class Combine(enum.IntEnum):
    """What a layer's result does to its target."""

    REPLACE = 0
    ADD = 1
    MULTIPLY = 2


LINEAR = np.dtype(
    [
        ("source", np.intp),
        ("row_scales", np.intp),  # int8 only: what `round_to_int16` divided each row of the source by
        ("weights", np.intp),
        ("bias", np.intp),
        ("target", np.intp),
        ("depth", np.intp),
        ("panel_bytes", np.intp),
        ("first_block", np.intp),  # of the target
        ("blocks", np.intp),
        ("strips", np.intp),  # the units that share those blocks
        ("parts", np.intp),  # panels for each block: 2 where a gate's panel comes before the one it multiplies
        ("activation", np.intp),
        ("combine", np.intp),
        ("plain_target", np.intp),  # [row][column] instead of blocks
        ("groups", np.intp),  # only for experts: an expert, its first row and its row count, for each unit's rows
    ]
)

# A unit's rows stay in the second-level cache while its panels pass by.
ROWS_PER_UNIT = 96
_SUMS_BYTES = 2 * ROWS_PER_UNIT * LANES * 4


def scratch_bytes(depth: int) -> int:
    return _SUMS_BYTES + 8 * (depth // LANES + BLOCKS_AHEAD)


@kernel
def _share(layer: Record, rows: int, unit: int) -> tuple[int, int, int, int]:
    """A unit's first row, its row count, and its range of the matrix's blocks, in which experts follow each other."""
    group, strip = divmod(unit, layer.strips)
    start, stop = layer.blocks * strip // layer.strips, layer.blocks * (strip + 1) // layer.strips
    if not layer.groups:
        return group * ROWS_PER_UNIT, min(ROWS_PER_UNIT, rows - group * ROWS_PER_UNIT), start, stop
    entry = pointer(layer.groups, np.intp) + 3 * group
    earlier_blocks, first, count = entry[0] * layer.blocks, entry[1], entry[2]
    return first, count, earlier_blocks + start, earlier_blocks + (stop if count else start)


@kernel
def _finish(layer: Record, rows: int, first: int, count: int, block: int, sums: Pointer) -> None:
    bias = pointer(layer.bias, np.float32) + block * layer.parts * LANES
    row_stride, stride = (layer.blocks * LANES, LANES) if layer.plain_target else (LANES, block_stride(rows))
    column = pointer(layer.target, np.float32) + (layer.first_block + block % layer.blocks) * stride
    for row in range(count):
        scale = pointer(layer.row_scales, np.float32)[first + row] if layer.row_scales else np.float32(1)
        value = activate(fma(load(sums + row * LANES), scale, load(bias)), layer.activation)
        if layer.parts == 2:
            value *= fma(load(sums + (ROWS_PER_UNIT + row) * LANES), scale, load(bias + LANES))
        target = column + (first + row) * row_stride
        if layer.combine != Combine.REPLACE:
            value = load(target) + value if layer.combine == Combine.ADD else load(target) * value
        store(target, value)


@kernel
def _float_linear(layer: Record, rows: int, unit: int, scratch: int, element: Any) -> None:
    first, count, start, stop = _share(layer, rows, unit)
    sums, addresses = pointer(scratch, np.float32), pointer(scratch + _SUMS_BYTES, np.intp)
    source, input_blocks = pointer(layer.source, np.float32) + first * LANES, layer.depth // LANES
    block_bytes = LANES * LANES * item_size(pointer(layer.weights, element))
    for block in range(start, stop):
        for part in range(layer.parts):
            panel = layer.weights + (block * layer.parts + part) * layer.panel_bytes
            for index in range(input_blocks + BLOCKS_AHEAD):
                addresses[index] = panel + index * block_bytes
            for row in range(0, count, TILE_ROWS):
                x, out = source + row * LANES, sums + (part * ROWS_PER_UNIT + row) * LANES
                float_tile(min(TILE_ROWS, count - row), (x, block_stride(rows), addresses, element, layer.depth, out))
        _finish(layer, rows, first, count, block, sums)


@stage_kernel
def linear_float32(arguments: int, rows: int, unit: int, scratch: int) -> None:
    _float_linear(record(arguments, LINEAR), rows, unit, scratch, np.float32)


@stage_kernel
def linear_float16(arguments: int, rows: int, unit: int, scratch: int) -> None:
    _float_linear(record(arguments, LINEAR), rows, unit, scratch, np.uint16)


@stage_kernel
def linear_int8(arguments: int, rows: int, unit: int, scratch: int) -> None:
    layer = record(arguments, LINEAR)
    first, count, start, stop = _share(layer, rows, unit)
    sums, groups, pairs = pointer(scratch, np.float32), layer.depth // GROUP, GROUP // 2
    source, stride = pointer(layer.source, np.int32) + first * pairs, block_stride(rows) // LANES * pairs
    for block in range(start, stop):
        for part in range(layer.parts):
            panel = layer.weights + (block * layer.parts + part) * layer.panel_bytes
            for row in range(0, count, INT8_TILE_ROWS):
                out = sums + (part * ROWS_PER_UNIT + row) * LANES
                int8_tile(min(INT8_TILE_ROWS, count - row), (source + row * pairs, stride, panel, groups, out))
        _finish(layer, rows, first, count, block, sums)


@functools.cache
def block_linear(code: Code, scaling: Scaling) -> Callable[[], int]:
    multiply = panel_product(code, LAYOUTS[scaling])

    def run(arguments: int, rows: int, unit: int, scratch: int) -> None:
        layer = record(arguments, LINEAR)
        first, count, start, stop = _share(layer, rows, unit)
        sums, stride = pointer(scratch, np.float32), block_stride(rows) // LANES * INPUT_BYTES
        x, end = layer.source + first * INPUT_BYTES, layer.weights + stop * layer.parts * layer.panel_bytes
        for block in range(start, stop):
            for part in range(layer.parts):
                panel = layer.weights + (block * layer.parts + part) * layer.panel_bytes
                multiply(x, count, stride, panel, end, layer.depth, sums + part * ROWS_PER_UNIT * LANES)
            _finish(layer, rows, first, count, block, sums)

    # Compiled code is kept by its function's name.
    run.__name__ = run.__qualname__ = f"linear_{code.bits}_bits_to_{code.largest}_{scaling.name.lower()}"
    return stage_kernel(run)
