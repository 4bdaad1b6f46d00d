"""Tiles for weights of 4 to 6 bits, which are unpacked in registers and multiplied by int8 activations.

A weight is `scale * integer + offset`, where a *run* of 32 inputs (16 at 6 bits) shares the scale and the offset.
Within a run the sums are exact integers, and the offset needs only the sum of the run's activations.

A panel is a row of runs. In the nested scalings, each *section* of 256 inputs starts with factors of its own. A run has
its factors, and then *words* of 4 bytes for each output. Each word has the low nibbles of two quads of inputs. Above
4 bits, one more word has the high bits of all the run's quads.
"""

import enum
from typing import Any

import numpy as np

from llms.backends.native.kernels.compiler import kernel
from llms.backends.native.kernels.integers import join_nibbles, load_bits, quad_arithmetic
from llms.backends.native.kernels.machine import Pointer, Record, pointer, switch, unrolled
from llms.backends.native.kernels.prefetching import prefetch_ahead
from llms.backends.native.kernels.processor import BLOCK_TILE_ROWS, IS_ARM, LANES
from llms.backends.native.kernels.tiles import GROUP, clear_row
from llms.backends.native.kernels.vector import Vector, fma, int_registers, load, splat, store

SECTION = 256
_WORD_BYTES = 4 * LANES
# An unpacked run would fill all of Arm's registers, so there each tile unpacks what it needs as it goes.
# What was unpacked ahead is then unused, and LLVM drops it.
_UNPACKS_ONCE = not IS_ARM

# One row's `GROUP` activations: the int8 values, then in float32 their scale, and the scaled sum of each run.
INPUT_BYTES = GROUP + 3 * 4


class Scaling(enum.IntEnum):
    """Which factors a run has, and its section. Each is a vector, of float16 unless it says otherwise."""

    CENTRED = 0  # a scale; the middle integer is zero
    OFFSET = 1  # a scale and an offset
    ZERO_POINT = 2  # a scale, and in uint8 the integer that is zero, in quarters
    NESTED = 3  # a scale and a minimum in uint8, each times one of the section's
    NESTED_CENTRED = 4  # a scale in int8, times the section's


def run_length(bits: int) -> int:
    return 16 if bits == 6 else 32


# Its `Scaling`, and the addresses of its section's factors, its own factors and its words.
Run = tuple[int, int, int, int]


@kernel
def _scale_and_offset(bits: int, run: Run) -> tuple[Vector, Vector]:
    scaling, section, own, _ = run
    shared, middle = pointer(section, np.uint16), 1 << (bits - 1)
    if scaling == Scaling.NESTED:
        scale = load(shared) * load(pointer(own, np.uint8))
        return scale, (0 - load(shared + LANES)) * load(pointer(own + LANES, np.uint8))
    if scaling == Scaling.NESTED_CENTRED:
        scale = load(shared) * load(pointer(own, np.int8))
        return scale, scale * -middle
    scale = load(pointer(own, np.uint16))
    if scaling == Scaling.OFFSET:
        return scale, load(pointer(own + 2 * LANES, np.uint16))
    if scaling == Scaling.ZERO_POINT:
        return scale, scale * load(pointer(own + 2 * LANES, np.uint8)) * -0.25
    return scale, scale * -middle


def _tile(bits: int, unpack: Any) -> Any:
    """Adds one run's products to a few rows of `out`. The result is called as `tile(height, arguments)`."""
    empty_sums, dot_quads, scaled = quad_arithmetic(bits)
    quads = run_length(bits) // 4

    @kernel
    def add_product(row: int, sums: Pointer, x: int, weights: Vector) -> None:
        sums[row] = dot_quads(pointer(x + row * INPUT_BYTES, np.int8), weights, sums[row])

    @kernel
    def add_scaled(row: int, sums: Pointer, x: int, part: int, scale: Vector, offset: Vector, out: Pointer) -> None:
        factors = pointer(x + row * INPUT_BYTES + GROUP, np.float32)
        with_offset = fma(offset, factors[1 + part], load(out + row * LANES))
        store(out + row * LANES, fma(scaled(sums[row], scale), factors[0], with_offset))

    def of_height(height: int) -> Any:
        clear, add_products, add_all_scaled = (unrolled(body, height) for body in (clear_row, add_product, add_scaled))

        @kernel
        def add_quad(quad: int, sums: Pointer, x: int, run: Run, unpacked: Pointer) -> None:
            add_products(sums, x + 4 * quad, unpacked[quad] if _UNPACKS_ONCE else unpack(run, quad))

        add_quads = unrolled(add_quad, quads)

        @kernel
        def tile(x: int, part: int, run: Run, unpacked: Pointer, factors: tuple[Vector, Vector], out: Pointer) -> None:
            """`x` has the rows' group of inputs, and the run is its `part`."""
            sums = int_registers()
            clear(sums, empty_sums())
            add_quads(sums, x + 4 * quads * part, run, unpacked)
            scale, offset = factors if _UNPACKS_ONCE else _scale_and_offset(bits, run)
            add_all_scaled(sums, x, part, scale, offset, out)

        return tile

    return switch([of_height(height) for height in range(1, BLOCK_TILE_ROWS + 1)])


def panel_product(bits: int) -> Any:
    """A kernel that multiplies rows by a panel. It takes each run through all the rows before it reads the next."""
    length = run_length(bits)
    quads, runs_per_group, runs_per_section = length // 4, GROUP // length, SECTION // length
    integer_bytes = length * bits // 8 * LANES

    @kernel
    def unpack(run: Run, quad: int) -> Vector:
        _, _, _, words = run
        low = load_bits(pointer(words + quad // 2 * _WORD_BYTES, np.uint8), quad % 2 * 4, 4)
        if bits == 4:
            return low
        high_word = pointer(words + quads // 2 * _WORD_BYTES, np.uint8)
        return join_nibbles(low, load_bits(high_word, quad * (bits - 4), bits - 4))

    @kernel
    def keep_quad(quad: int, run: Run, unpacked: Pointer) -> None:
        unpacked[quad] = unpack(run, quad)

    unpack_run, tile = unrolled(keep_quad, quads), _tile(bits, unpack)

    @kernel
    def multiply(x: int, rows: int, stride: int, panel: int, end: int, layer: Record, out: Pointer) -> None:
        """`x` is [group][row][INPUT_BYTES], with `stride` bytes from group to group. Prefetching stops at `end`."""
        unpacked, scaling = int_registers(), layer.scaling
        section_factor_bytes, run_factor_bytes = layer.section_factor_bytes, layer.run_factor_bytes
        for row in range(rows):
            store(out + row * LANES, splat(0))
        section = position = panel
        for index in range(layer.depth // length):
            start = position
            if index % runs_per_section == 0:
                section, position = position, position + section_factor_bytes
            run = scaling, section, position, position + run_factor_bytes
            position += run_factor_bytes + integer_bytes
            prefetch_ahead(start, position, end)
            factors = _scale_and_offset(bits, run)
            unpack_run(run, unpacked)
            group, part = divmod(index, runs_per_group)
            for row in range(0, rows, BLOCK_TILE_ROWS):
                inputs, height = x + group * stride + row * INPUT_BYTES, min(BLOCK_TILE_ROWS, rows - row)
                tile(height, (inputs, part, run, unpacked, factors, out + row * LANES))

    return multiply
