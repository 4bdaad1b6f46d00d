"""Tiles for weights of 2 to 6 bits, which are unpacked in registers and multiplied by int8 activations.

A weight is `scale * integer + offset`, where a *run* of 16 or 32 inputs shares the scale and the offset. In some
codes the bits are the integer, and in others its index in a table. Within a run the sums are exact integers, and the
offset needs only the sum of the run's activations.

A panel is a row of runs. In the nested scalings, each *section* of 256 inputs starts with factors of its own. A run has
its factors, and then *words* of 4 bytes for each output. Each word has the low 4 bits of two quads of inputs, or below
4 bits the low 2 of four quads. The high bits of all the run's quads follow in one more word, or at 3 bits in half of
one, as `load_folded_bit` reads it.
"""

from typing import Any

import attrs
import numpy as np

from llms.backends.native.kernels.compiler import kernel
from llms.backends.native.kernels.integers import (
    NEEDS_UNSIGNED_WEIGHTS,
    join_bits,
    load_bits,
    load_folded_bit,
    quad_arithmetic,
    table_lookup,
)
from llms.backends.native.kernels.machine import Pointer, forget_memory, pointer, switch, unrolled
from llms.backends.native.kernels.prefetching import prefetcher
from llms.backends.native.kernels.processor import IS_ARM, LANES, SHARING_TILE_ROWS, UNPACKING_TILE_ROWS
from llms.backends.native.kernels.scalings import Factors, Layout, Run
from llms.backends.native.kernels.tiles import GROUP, clear_row
from llms.backends.native.kernels.vector import Vector, fma, int_registers, load, splat, store

SECTION = 256
_WORD_BYTES = 4 * LANES

# One row's `GROUP` activations: the int8 values, then in float32 their scale, and for each run their sum times that.
# In centred scalings the sum is also multiplied by `-zero`.
INPUT_BYTES = GROUP + 3 * 4


@attrs.frozen
class Code:
    """How a weight's bits stand for an integer."""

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


# Its quads of integers, and its factors.
UnpackedRun = tuple[Pointer, Factors]


def _unpacker(code: Code) -> Any:
    """A kernel that gives one quad of a run's integers."""
    low_bits, high_bits, has_table = code.low_bits, code.bits - code.low_bits, bool(code.table)
    quads_per_word, low_bytes = 8 // low_bits, code.run_length * low_bits // 8 * LANES
    is_folded, look_up = code.bits == 3, table_lookup(code.unpacked)

    @kernel
    def unpack(run: Run, quad: int) -> Vector:
        _, _, words = run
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


def _tile(code: Code, layout: Layout, height: int, weights_of: Any, factors_of: Any) -> Any:
    """A kernel that adds one run's products to a few rows of `out`. The last two kernels read the run for it."""
    empty_sums, dot_quads, scaled = quad_arithmetic(code.largest, code.run_length)
    quads, is_centred = code.run_length // 4, layout.is_centred

    @kernel
    def add_product(row: int, sums: Pointer, x: int, weights: Vector) -> None:
        sums[row] = dot_quads(pointer(x + row * INPUT_BYTES, np.int8), weights, sums[row])

    @kernel
    def add_scaled(row: int, sums: Pointer, x: int, part: int, scale: Vector, offset: Vector, out: Pointer) -> None:
        factors = pointer(x + row * INPUT_BYTES + GROUP, np.float32)
        input_scale, input_sum, total = factors[0], factors[1 + part], load(out + row * LANES)
        if is_centred:
            total = fma(fma(scaled(sums[row], splat(1)), input_scale, input_sum), scale, total)
        else:
            total = fma(scaled(sums[row], scale), input_scale, fma(offset, input_sum, total))
        store(out + row * LANES, total)

    clear, add_products, add_all_scaled = (unrolled(body, height) for body in (clear_row, add_product, add_scaled))

    @kernel
    def add_quad(quad: int, sums: Pointer, x: int, run: Any) -> None:
        add_products(sums, x + 4 * quad, weights_of(run, quad))

    add_quads = unrolled(add_quad, quads)

    @kernel
    def tile(x: int, rows: int, part: int, run: Any, out: Pointer) -> None:
        """`x` has the rows' group of inputs, and the run is its `part`. `rows` is taken to be the height."""
        sums = int_registers()
        clear(sums, empty_sums())
        add_quads(sums, x + 4 * quads * part, run)
        forget_memory()  # or LLVM reads the factors early, and runs out of registers
        scale, offset = factors_of(run)
        add_all_scaled(sums, x, part, scale, offset, out)

    return tile


@kernel
def _unpacked_weights(run: UnpackedRun, quad: int) -> Vector:
    return run[0][quad]


@kernel
def _unpacked_factors(run: UnpackedRun) -> Factors:
    return run[1]


def _sweep(code: Code, layout: Layout, add_run: Any) -> Any:
    """A kernel that takes each run of a panel through all the rows, with `add_run`, before it reads the next.

    So memory is read at an even pace, while the arithmetic goes on.
    """
    section_bytes, factor_bytes = LANES * layout.section_bytes, LANES * layout.run_bytes
    runs_per_group, run_bytes = GROUP // code.run_length, factor_bytes + LANES * code.run_length * code.bits // 8
    mean_group_bytes = runs_per_group * run_bytes + section_bytes * GROUP // SECTION
    prefetch_ahead = prefetcher(mean_group_bytes)

    @kernel
    def sweep(x: int, rows: int, stride: int, panel: int, end: int, depth: int, out: Pointer) -> None:
        position = prefetched = panel
        for done in range(0, depth, SECTION):
            section, position = position, position + section_bytes
            for _ in range(min(SECTION, depth - done) // GROUP):
                prefetch_ahead(prefetched, prefetched + mean_group_bytes, end)
                for part in range(runs_per_group):
                    add_run(x, rows, part, (section, position, position + factor_bytes), out)
                    position += run_bytes
                x, prefetched = x + stride, prefetched + mean_group_bytes

    return sweep


def _sharing_tiles(code: Code, layout: Layout, unpack: Any, read_factors: Any) -> Any:
    """A kernel like a tile, for any number of rows. It unpacks the run once for all of them."""
    heights = range(1, SHARING_TILE_ROWS + 1)
    tiles = [_tile(code, layout, height, _unpacked_weights, _unpacked_factors) for height in heights]
    whole_tile, last_tile = tiles[-1], switch(tiles[:-1])

    @kernel
    def keep_quad(quad: int, run: Run, unpacked: Pointer) -> None:
        unpacked[quad] = unpack(run, quad)

    keep_quads = unrolled(keep_quad, code.run_length // 4)

    @kernel
    def add_run(x: int, rows: int, part: int, run: Run, out: Pointer) -> None:
        unpacked = int_registers()
        keep_quads(run, unpacked)
        shared = unpacked, read_factors(run)
        while rows >= SHARING_TILE_ROWS:
            whole_tile(x, SHARING_TILE_ROWS, part, shared, out)
            x, rows = x + SHARING_TILE_ROWS * INPUT_BYTES, rows - SHARING_TILE_ROWS
            out = out + SHARING_TILE_ROWS * LANES
        last_tile(rows, (x, rows, part, shared, out))

    return add_run


def panel_product(code: Code, layout: Layout) -> Any:
    """A kernel that multiplies rows by a panel.

    Many rows share a run that is unpacked once. For a few it is quicker to unpack it straight into registers.
    """
    unpack, read_factors = _unpacker(code), layout.read_factors
    tiles = (_tile(code, layout, height, unpack, read_factors) for height in range(1, UNPACKING_TILE_ROWS + 1))
    unpacking_sweep = switch([_sweep(code, layout, tile) for tile in tiles])
    sharing_sweep = _sweep(code, layout, _sharing_tiles(code, layout, unpack, read_factors))

    @kernel
    def multiply(x: int, rows: int, stride: int, panel: int, end: int, depth: int, out: Pointer) -> None:
        """`x` is [group][row][INPUT_BYTES], with groups `stride` bytes apart. The unit's weights stop at `end`."""
        for row in range(rows):
            store(out + row * LANES, splat(0))
        # An unpacked run would fill all of Arm's registers.
        if rows > UNPACKING_TILE_ROWS and not IS_ARM:
            sharing_sweep(x, rows, stride, panel, end, depth, out)
            return
        for row in range(0, rows, UNPACKING_TILE_ROWS):
            height = min(UNPACKING_TILE_ROWS, rows - row)
            unpacking_sweep(height, (x + row * INPUT_BYTES, height, stride, panel, end, depth, out + row * LANES))

    return multiply
