"""Tiles for weights of 2 to 6 bits, which are unpacked in registers and multiplied by int8 activations.

A weight is `scale * integer + offset`, where a *run* of 16 or 32 inputs shares the scale and the offset. In some
codes the bits are the integer, and in others its index in a table. Within a run the sums are exact integers, and the
offset needs only the sum of the run's activations.

A panel is a row of runs. In the nested scalings, each *section* of 256 inputs starts with factors of its own. A run has
its factors, and then *words* of 4 bytes for each output. Each word has the low 4 bits of two quads of inputs, or below
4 bits the low 2 of four quads. The high bits of all the run's quads follow in one more word, or at 3 bits in half of
one, as `load_folded_bit` reads it.
"""

import enum
from typing import Any

import attrs
import numpy as np

from llms.backends.native.kernels.compiler import kernel
from llms.backends.native.kernels.integers import (
    NEEDS_UNSIGNED_WEIGHTS,
    join_bits,
    load_bits,
    load_folded_bit,
    load_nibble,
    load_powers_of_two,
    quad_arithmetic,
    table_lookup,
)
from llms.backends.native.kernels.machine import Pointer, Record, pointer, switch, unrolled
from llms.backends.native.kernels.prefetching import prefetcher
from llms.backends.native.kernels.processor import IS_ARM, LANES, SHARING_TILE_ROWS, UNPACKING_TILE_ROWS
from llms.backends.native.kernels.tiles import GROUP, clear_row
from llms.backends.native.kernels.vector import Vector, fma, int_registers, load, splat, store

SECTION = 256
_WORD_BYTES = 4 * LANES
_MOST_FACTOR_BYTES = 6 * LANES

# One row's `GROUP` activations: the int8 values, then in float32 their scale, and the scaled sum of each run.
INPUT_BYTES = GROUP + 3 * 4


class Scaling(enum.IntEnum):
    """Which factors a run has, and its section. Each is a vector, of float16 unless it says otherwise."""

    CENTRED = 0  # a scale; the middle integer is zero
    OFFSET = 1  # a scale and an offset
    ZERO_POINT = 2  # a scale, and in uint8 the integer that is zero, in quarters
    NESTED = 3  # a scale and a minimum in uint8, each times one of the section's
    NESTED_CENTRED = 4  # a scale in int8, times the section's
    NESTED_NIBBLES = 5  # as `NESTED`, with the minimum in the high nibble of the scale's byte
    EXPONENT = 6  # in uint8, the exponent of a float32 that is twice the scale


@attrs.frozen
class Code:
    """How a weight's bits stand for an integer. Each code has a kernel of its own."""

    bits: int
    table: tuple[int, ...] = ()

    @property
    def run_length(self) -> int:
        return 32 if self.bits in (4, 5) else 16

    @property
    def low_bits(self) -> int:
        return 4 if self.bits >= 4 else 2

    @property
    def zero(self) -> int:
        """The unpacked integer that stands for zero, in a scaling that has no offset of its own."""
        if self.table:
            return -min(self.table) if NEEDS_UNSIGNED_WEIGHTS else 0
        return 1 << (self.bits - 1)

    @property
    def unpacked(self) -> tuple[int, ...]:
        """The integer that a tile multiplies by, for each value of the bits."""
        return tuple(entry + self.zero for entry in self.table) or tuple(range(1 << self.bits))

    @property
    def largest(self) -> int:
        return max(map(abs, self.unpacked))


IQ4 = Code(4, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
# Twice the values of a float with a sign, two bits of exponent and one of mantissa.
MXFP4 = Code(4, (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))


# Its `Scaling`, and the addresses of its section's factors, its own factors and its words.
Run = tuple[int, int, int, int]
# Its quads of integers, and its scale and offset.
UnpackedRun = tuple[Pointer, tuple[Vector, Vector]]


def _factor_reader(code: Code) -> Any:
    """A kernel that gives a run's scale and offset. It tests only for the scalings that the code comes with."""
    zero = code.zero

    @kernel
    def nested_centred(run: Run) -> tuple[Vector, Vector]:
        _, section, own, _ = run
        scale = load(pointer(section, np.uint16)) * load(pointer(own, np.int8))
        return scale, scale * -zero

    @kernel
    def nested_nibbles(run: Run) -> tuple[Vector, Vector]:
        _, section, own, _ = run
        shared, both = pointer(section, np.uint16), pointer(own, np.uint8)
        return load(shared) * load_nibble(both, 0), (0 - load(shared + LANES)) * load_nibble(both, 4)

    @kernel
    def exponent(run: Run) -> tuple[Vector, Vector]:
        _, _, own, _ = run
        scale = load_powers_of_two(pointer(own, np.uint8)) * 0.5
        return scale, scale * -zero

    @kernel
    def centred(run: Run) -> tuple[Vector, Vector]:
        scaling, _, own, _ = run
        if scaling == Scaling.NESTED_CENTRED:
            return nested_centred(run)
        scale = load(pointer(own, np.uint16))
        return scale, scale * -zero

    @kernel
    def any_other(run: Run) -> tuple[Vector, Vector]:
        scaling, section, own, _ = run
        if scaling == Scaling.NESTED:
            shared = pointer(section, np.uint16)
            scale = load(shared) * load(pointer(own, np.uint8))
            return scale, (0 - load(shared + LANES)) * load(pointer(own + LANES, np.uint8))
        if scaling == Scaling.NESTED_CENTRED:
            return nested_centred(run)
        scale = load(pointer(own, np.uint16))
        if scaling == Scaling.OFFSET:
            return scale, load(pointer(own + 2 * LANES, np.uint16))
        if scaling == Scaling.ZERO_POINT:
            return scale, scale * load(pointer(own + 2 * LANES, np.uint8)) * -0.25
        return scale, scale * -zero

    return {Code(2): nested_nibbles, Code(3): nested_centred, IQ4: centred, MXFP4: exponent}.get(code, any_other)


def _unpacker(code: Code) -> Any:
    """A kernel that gives one quad of a run's integers."""
    low_bits, high_bits, has_table = code.low_bits, code.bits - code.low_bits, bool(code.table)
    quads_per_word, low_bytes = 8 // low_bits, code.run_length * low_bits // 8 * LANES
    is_folded, look_up = code.bits == 3, table_lookup(code.unpacked)

    @kernel
    def unpack(run: Run, quad: int) -> Vector:
        _, _, _, words = run
        word, place = divmod(quad, quads_per_word)
        low = load_bits(pointer(words + word * _WORD_BYTES, np.uint8), place * low_bits, low_bits)
        if has_table:
            return look_up(low)
        if not high_bits:
            return low
        high_word = pointer(words + low_bytes, np.uint8)
        high = load_folded_bit(high_word, quad) if is_folded else load_bits(high_word, quad * high_bits, high_bits)
        return join_bits(low, high, low_bits)

    return unpack


def _tile(code: Code, height: int, weights_of: Any, factors_of: Any) -> Any:
    """A kernel that adds one run's products to a few rows of `out`. The last two kernels read the run for it."""
    empty_sums, dot_quads, scaled = quad_arithmetic(code.largest, code.run_length)
    quads, has_offset = code.run_length // 4, code.zero != 0

    @kernel
    def add_product(row: int, sums: Pointer, x: int, weights: Vector) -> None:
        sums[row] = dot_quads(pointer(x + row * INPUT_BYTES, np.int8), weights, sums[row])

    @kernel
    def add_scaled(row: int, sums: Pointer, x: int, part: int, scale: Vector, offset: Vector, out: Pointer) -> None:
        factors = pointer(x + row * INPUT_BYTES + GROUP, np.float32)
        total = load(out + row * LANES)
        if has_offset:
            total = fma(offset, factors[1 + part], total)
        store(out + row * LANES, fma(scaled(sums[row], scale), factors[0], total))

    clear, add_products, add_all_scaled = (unrolled(body, height) for body in (clear_row, add_product, add_scaled))

    @kernel
    def add_quad(quad: int, sums: Pointer, x: int, run: Any) -> None:
        add_products(sums, x + 4 * quad, weights_of(run, quad))

    add_quads = unrolled(add_quad, quads)

    @kernel
    def tile(x: int, part: int, run: Any, out: Pointer) -> None:
        """`x` has the rows' group of inputs, and the run is its `part`."""
        sums = int_registers()
        clear(sums, empty_sums())
        add_quads(sums, x + 4 * quads * part, run)
        scale, offset = factors_of(run)
        add_all_scaled(sums, x, part, scale, offset, out)

    return tile


@kernel
def _unpacked_weights(run: UnpackedRun, quad: int) -> Vector:
    return run[0][quad]


@kernel
def _unpacked_factors(run: UnpackedRun) -> tuple[Vector, Vector]:
    return run[1]


def panel_product(code: Code) -> Any:
    """A kernel that multiplies rows by a panel. It takes each run through all the rows before it reads the next.

    So memory is read at an even pace, while the arithmetic goes on. Many rows share a run that is unpacked once.
    For a few it is quicker to unpack it in each tile, straight into registers.
    """
    length, unpack, scale_and_offset = code.run_length, _unpacker(code), _factor_reader(code)
    quads, runs_per_group, runs_per_section = length // 4, GROUP // length, SECTION // length
    integer_bytes = length * code.bits // 8 * LANES
    prefetch_ahead = prefetcher(integer_bytes + _MOST_FACTOR_BYTES)

    @kernel
    def keep_quad(quad: int, run: Run, unpacked: Pointer) -> None:
        unpacked[quad] = unpack(run, quad)

    unpack_run = unrolled(keep_quad, quads)
    sharing_tile = _tile(code, SHARING_TILE_ROWS, _unpacked_weights, _unpacked_factors)
    unpacking_tile = switch([_tile(code, n, unpack, scale_and_offset) for n in range(1, UNPACKING_TILE_ROWS + 1)])

    @kernel
    def multiply(x: int, rows: int, stride: int, panel: int, end: int, layer: Record, out: Pointer) -> None:
        """`x` is [group][row][INPUT_BYTES], with groups `stride` bytes apart. The unit's weights stop at `end`."""
        unpacked, scaling = int_registers(), layer.scaling
        section_factor_bytes, run_factor_bytes = layer.section_factor_bytes, layer.run_factor_bytes
        # An unpacked run would fill all of Arm's registers.
        sharing_rows = 0 if IS_ARM or rows <= UNPACKING_TILE_ROWS else rows - rows % SHARING_TILE_ROWS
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
            group, part = divmod(index, runs_per_group)
            inputs = x + group * stride
            if sharing_rows:
                unpack_run(run, unpacked)
                shared = unpacked, scale_and_offset(run)
                for row in range(0, sharing_rows, SHARING_TILE_ROWS):
                    sharing_tile(inputs + row * INPUT_BYTES, part, shared, out + row * LANES)
            row = sharing_rows
            while row < rows:
                height = min(UNPACKING_TILE_ROWS, rows - row)
                unpacking_tile(height, (inputs + row * INPUT_BYTES, part, run, out + row * LANES))
                row += height

    return multiply
