"""Tiles for weights of 4 to 6 bits, which are unpacked in registers and multiplied by int8 activations.

A weight is `scale * integer + offset`, where a *run* of 32 inputs (16 at 6 bits) shares the scale and the offset.
Within a run the sums are exact integers, and the offset needs only the sum of the run's activations.

A panel is a row of *sections* of 256 inputs, of which the last may be short. A section has its own factors, if any, and
then its runs. A run has its factors, and then *words* of 4 bytes for each output. Each word has the low nibbles of two
quads of inputs. Above 4 bits, one more word has the high bits of all the run's quads.
"""

import enum
from typing import Any

import numpy as np

from llms.backends.native.kernels.compiler import kernel
from llms.backends.native.kernels.integers import join_nibbles, load_bits, quad_arithmetic
from llms.backends.native.kernels.machine import Pointer, Record, forget_memory, pointer, switch, unrolled
from llms.backends.native.kernels.prefetching import Lookahead, prefetch_step
from llms.backends.native.kernels.processor import INTEGER_TILE_ROWS, LANES
from llms.backends.native.kernels.tiles import GROUP, clear_row
from llms.backends.native.kernels.vector import Vector, fma, int_registers, load, splat, store

SECTION = 256
_WORD_BYTES = 4 * LANES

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


@kernel
def _scale_and_offset(scaling: int, bits: int, section: int, run: int) -> tuple[Vector, Vector]:
    shared, middle = pointer(section, np.uint16), 1 << (bits - 1)
    if scaling == Scaling.NESTED:
        scale = load(shared) * load(pointer(run, np.uint8))
        return scale, (0 - load(shared + LANES)) * load(pointer(run + LANES, np.uint8))
    if scaling == Scaling.NESTED_CENTRED:
        scale = load(shared) * load(pointer(run, np.int8))
        return scale, scale * -middle
    scale = load(pointer(run, np.uint16))
    if scaling == Scaling.OFFSET:
        return scale, load(pointer(run + 2 * LANES, np.uint16))
    if scaling == Scaling.ZERO_POINT:
        return scale, scale * load(pointer(run + 2 * LANES, np.uint8)) * -0.25
    return scale, scale * -middle


def block_tile(bits: int) -> Any:
    """The result is called as `tile(height, arguments)`."""
    empty_sums, dot_quads, scaled = quad_arithmetic(bits)
    quads, runs_per_group = run_length(bits) // 4, GROUP // run_length(bits)
    integer_bytes = run_length(bits) * bits // 8 * LANES

    @kernel
    def unpack(words: int, quad: int) -> Vector:
        low = load_bits(pointer(words + quad // 2 * _WORD_BYTES, np.uint8), quad % 2 * 4, 4)
        if bits == 4:
            return low
        high_word = pointer(words + quads // 2 * _WORD_BYTES, np.uint8)
        return join_nibbles(low, load_bits(high_word, quad * (bits - 4), bits - 4))

    @kernel
    def add_product(row: int, sums: Pointer, quad: int, weights: Vector) -> None:
        sums[row] = dot_quads(pointer(quad + row * INPUT_BYTES, np.int8), weights, sums[row])

    @kernel
    def add_scaled(
        row: int, sums: Pointer, inputs: int, part: int, scale: Vector, offset: Vector, out: Pointer
    ) -> None:
        factors = pointer(inputs + row * INPUT_BYTES + GROUP, np.float32)
        with_offset = fma(offset, factors[1 + part], load(out + row * LANES))
        store(out + row * LANES, fma(scaled(sums[row], scale), factors[0], with_offset))

    def of_height(height: int) -> Any:
        clear, add_products, add_all_scaled = (unrolled(body, height) for body in (clear_row, add_product, add_scaled))

        @kernel
        def add_quad(quad: int, sums: Pointer, inputs: int, words: int) -> None:
            add_products(sums, inputs + 4 * quad, unpack(words, quad))

        add_run = unrolled(add_quad, quads)

        @kernel
        def tile(x: int, stride: int, panel: int, layer: Record, ahead: Lookahead, out: Pointer) -> None:
            """`x` is the address of [group][row][INPUT_BYTES], with `stride` bytes from group to group."""
            sums, scaling, runs = int_registers(), layer.scaling, layer.depth // GROUP * runs_per_group
            section_factors, run_bytes = layer.section_factor_bytes, layer.run_factor_bytes + integer_bytes
            for row in range(height):
                store(out + row * LANES, splat(0))
            for index in range(runs):
                section_index, place = divmod(index, SECTION // GROUP * runs_per_group)
                section = panel + section_index * (section_factors + SECTION // GROUP * runs_per_group * run_bytes)
                run = section + section_factors + place * run_bytes
                words = run + run_bytes - integer_bytes
                group, part = divmod(index, runs_per_group)
                inputs = x + group * stride
                prefetch_step(ahead, index)
                clear(sums, empty_sums())
                add_run(sums, inputs + 4 * quads * part, words)
                scale, offset = _scale_and_offset(scaling, bits, section, run)
                add_all_scaled(sums, inputs, part, scale, offset, out)
                forget_memory()  # no registers are left for `out`

        return tile

    return switch([of_height(height) for height in range(1, INTEGER_TILE_ROWS + 1)])
