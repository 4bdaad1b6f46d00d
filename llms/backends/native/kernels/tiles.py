"""Tiles for float and int8 weights: a few rows of activations times one panel of a matrix, summed in registers.

Activations lie in blocks of `LANES` columns, as [block][row][LANES], so a tile's rows are at fixed offsets.
Each output adds its products in the order of the inputs, whatever the tile's height: that is why a row
computed alone equals the same row in a batch, bit for bit.
"""

from typing import Any

import numpy as np

from llms.backends.native.kernels.compiler import kernel
from llms.backends.native.kernels.integers import dot_pairs, int_zeros, load_pairs, to_floats
from llms.backends.native.kernels.machine import Pointer, forget_memory, item_size, pointer, prefetch, switch, unrolled
from llms.backends.native.kernels.processor import CACHE_LINE, INT8_TILE_ROWS, LANES, TILE_ROWS
from llms.backends.native.kernels.vector import Vector, float_registers, fma, int_registers, load, splat, store

# The inputs that share one int8 scale. Every width is padded to a multiple of it.
GROUP = 32
# A group of one panel: a float16 scale for each output, then the weights as [pair of inputs][output][2].
GROUP_BYTES = 2 * LANES + GROUP * LANES

# The processor's own prefetcher stops at each page of memory, so tiles ask for weights this far ahead.
PREFETCH_BYTES = 4096
BLOCKS_AHEAD = PREFETCH_BYTES // (2 * LANES * LANES)


@kernel
def block_stride(rows: int) -> int:
    """The floats from one block of activations to the next. An odd row count spreads them over the cache's sets."""
    return (rows | 1) * LANES


@kernel
def clear_row(row: int, sums: Pointer, zeros: Vector) -> None:
    sums[row] = zeros


@kernel
def _add_product(row: int, sums: Pointer, inputs: Pointer, weights: Vector) -> None:
    sums[row] = fma(inputs[row * LANES], weights, sums[row])


@kernel
def _write(row: int, sums: Pointer, out: Pointer) -> None:
    store(out + row * LANES, sums[row])


def _float_tile(height: int) -> Any:
    clear, add_products, write = (unrolled(body, height) for body in (clear_row, _add_product, _write))

    @kernel
    def tile(x: Pointer, stride: int, blocks: Pointer, element: Any, depth: int, out: Pointer) -> None:
        """`blocks` has the address of each [LANES inputs][LANES outputs] of the panel, and `BLOCKS_AHEAD` more."""
        sums = float_registers()
        clear(sums, splat(0))
        for block in range((depth + LANES - 1) // LANES):
            inputs, weights = x + block * stride, pointer(blocks[block], element)
            row_bytes, ahead = LANES * item_size(weights), blocks[block + BLOCKS_AHEAD]
            for k in range(min(LANES, depth - block * LANES)):
                prefetch(ahead + k * row_bytes)
                if row_bytes > CACHE_LINE:
                    prefetch(ahead + k * row_bytes + CACHE_LINE)
                add_products(sums, inputs + k, load(weights + k * LANES))
        write(sums, out)

    return tile


@kernel
def _add_pair_product(row: int, sums: Pointer, inputs: Pointer, weights: Vector) -> None:
    sums[row] = dot_pairs(inputs + row * (GROUP // 2), weights, sums[row])


@kernel
def _add_scaled(row: int, sums: Pointer, scales: Vector, out: Pointer) -> None:
    store(out + row * LANES, fma(to_floats(sums[row]), scales, load(out + row * LANES)))


def _int8_tile(height: int) -> Any:
    clear, add_products, add_scaled = (unrolled(body, height) for body in (clear_row, _add_pair_product, _add_scaled))

    @kernel
    def tile(x: Pointer, stride: int, panel: int, groups: int, out: Pointer) -> None:
        """`x` holds pairs of int16, as [group][row][GROUP / 2]. Within a group the sums are exact integers."""
        sums = int_registers()
        for row in range(height):
            store(out + row * LANES, splat(0))
        for group in range(groups):
            inputs, start = x + group * stride, panel + group * GROUP_BYTES
            prefetch(start + PREFETCH_BYTES)
            clear(sums, int_zeros())
            for pair in range(GROUP // 2):
                address = start + 2 * LANES * (pair + 1)
                prefetch(address + PREFETCH_BYTES)
                add_products(sums, inputs + pair, load_pairs(pointer(address, np.int8)))
            add_scaled(sums, load(pointer(start, np.uint16)), out)
            forget_memory()  # no registers are left for `out`, so LLVM would store it twice

    return tile


# Called as `float_tile(height, arguments)`. Each height is compiled apart, with registers for each row's sums.
float_tile = switch([_float_tile(height) for height in range(1, TILE_ROWS + 1)])
int8_tile = switch([_int8_tile(height) for height in range(1, INT8_TILE_ROWS + 1)])
