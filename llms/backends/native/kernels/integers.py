"""Vectors of `LANES` 32-bit lanes, and each processor's way to add products of narrower integers to them.

A lane holds a pair of int16 or a quad of bytes. Every way gives the same exact sums.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from llms.backends.native.kernels.machine import I32, call_named, instruction
from llms.backends.native.kernels.processor import HAS_BYTE_DOT, IS_ARM, IS_X86, IS_ZEN, LANES, REGISTER_LANES
from llms.backends.native.kernels.vector import (
    FLOATS,
    INTS,
    ROUNDER,
    ROUNDER_BITS,
    floats,
    ints,
    read_vector,
    shuffle,
    spread,
)

_I8, _I16 = ir.IntType(8), ir.IntType(16)
_PAIRS, _QUADS = ir.VectorType(_I16, 2 * LANES), ir.VectorType(_I8, 4 * LANES)
_EVEN, _ODD = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)

# By the lanes of a register.
_X86_PAIR_DOT = {16: "llvm.x86.avx512.pmaddw.d.512", 8: "llvm.x86.avx2.pmadd.wd", 4: "llvm.x86.sse2.pmadd.wd"}
_X86_BYTE_PAIR_DOT = {16: "llvm.x86.avx512.pmaddubs.w.512", 8: "llvm.x86.avx2.pmadd.ub.sw"}
_X86_LOOK_UP = {16: "llvm.x86.avx512.pshuf.b.512", 8: "llvm.x86.avx2.pshuf.b"}
_BYTE_DOT = f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER_LANES}" if IS_X86 else "llvm.aarch64.neon.sdot.v4i32.v16i8"

# x86 multiplies unsigned bytes by signed ones. Elsewhere both are signed.
NEEDS_UNSIGNED_WEIGHTS = IS_X86 and REGISTER_LANES in _X86_BYTE_PAIR_DOT
# Without VNNI it adds products in 16 bits. Where large weights would overflow those, inputs are rounded a little more
# coarsely, which saves an instruction for each quad. That is still finer than in llama.cpp's K-quants.
_LARGEST_INT16, _LARGEST_PAIR, _LEAST_PAIR_LIMIT = 32767, 2 * 127, 130

int_zeros = instruction(lambda: (ints(), lambda _: INTS(0)))
to_floats = instruction(lambda _: (floats(ints), lambda builder, value: builder.sitofp(value, FLOATS)))


def _in_registers(builder: Any, operation: str | Callable[..., Any], returns: Any, *operands: Any) -> Any:
    """Applies one of the processor's instructions, named as in LLVM, to each register's worth of the operands."""
    count, parts = LANES // REGISTER_LANES, []
    result = ir.VectorType(returns.element, returns.count // count)
    for part in range(count):
        sizes = (operand.type.count // count for operand in operands)
        lanes = (range(part * size, (part + 1) * size) for size in sizes)
        registers = (shuffle(builder, operand, own) for operand, own in zip(operands, lanes, strict=True))
        parts.append(
            operation(builder, *registers)
            if callable(operation)
            else call_named(builder, operation, result, *registers)
        )
    while len(parts) > 1:
        parts = [shuffle(builder, a, range(2 * a.type.count), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _finish_here(builder: Any, register: Any) -> Any:
    """Emits nothing. Without it LLVM starts on all of a tile's products at once, and runs out of registers."""
    kind = ir.FunctionType(register.type, [register.type])
    return builder.asm(kind, "", "=v,0" if IS_X86 else "=w,0", [register], side_effect=True)


def _in_every_lane(builder: Any, source: Any) -> Any:
    """The four bytes at an address."""
    if not (IS_ZEN and REGISTER_LANES == 8):
        return spread(builder, read_vector(builder, source, I32))
    # There, tiles are up to a tenth quicker with `vbroadcastss`, which LLVM would turn into `vpbroadcastd`.
    register = shuffle(builder, spread(builder, read_vector(builder, source, ir.FloatType())), range(REGISTER_LANES))
    return shuffle(builder, _finish_here(builder, register), [*range(REGISTER_LANES)] * (LANES // REGISTER_LANES))


def _add_neighbours(builder: Any, values: Any) -> Any:
    count = values.type.count
    return builder.add(shuffle(builder, values, range(0, count, 2)), shuffle(builder, values, range(1, count, 2)))


# Pairs: int16 activations times int8 weights


@instruction
def load_pairs(source: Any) -> Any:
    """Two int8 values a lane, widened for `dot_pairs`."""

    def emit(builder: Any, source: Any) -> Any:
        values = read_vector(builder, source, ir.VectorType(_I8, 2 * LANES))
        # x86 multiplies a pair at once. Elsewhere all first values come first, for a widening multiply.
        return builder.sext(values if IS_X86 else shuffle(builder, values, [*_EVEN, *_ODD]), _PAIRS)

    return ints(source), emit


@instruction
def dot_pairs(pair: Any, weights: Any, sums: Any) -> Any:
    """Adds a[0] * b[0] + a[1] * b[1] to each lane, where `pair` points to a, and b is that lane's weights."""

    def emit(builder: Any, pair: Any, weights: Any, sums: Any) -> Any:
        weights = builder.bitcast(weights, _PAIRS)
        if IS_X86:
            pairs = builder.bitcast(_in_every_lane(builder, pair), _PAIRS)
            return builder.add(sums, _in_registers(builder, _X86_PAIR_DOT[REGISTER_LANES], INTS, pairs, weights))
        both = read_vector(builder, pair, ir.VectorType(_I16, 2))
        for half in (0, 1):
            factors = (
                shuffle(builder, both, [half] * LANES),
                shuffle(builder, weights, range(half * LANES, (half + 1) * LANES)),
            )
            sums = builder.add(sums, builder.mul(*(builder.sext(factor, INTS) for factor in factors)))
        return sums

    return ints(pair, ints, ints), emit


# Quads: int8 activations times weights of a byte each


@instruction
def load_bits(source: Any, first: Any, count: Any) -> Any:
    """Four bytes a lane. Of each it keeps `count` bits, from the bit `first` on."""

    def emit(builder: Any, source: Any, first: Any, count: Any) -> Any:
        mask = builder.mul(builder.sub(builder.shl(I32(1), count), I32(1)), I32(0x01010101))
        shifted = builder.lshr(read_vector(builder, source, INTS), spread(builder, first))
        return builder.and_(shifted, spread(builder, mask))

    return ints(source, types.int32, types.int32), emit


@instruction
def load_folded_bit(source: Any, bit: Any) -> Any:
    """One bit of four nibbles a lane. The first half of the lanes has the low nibbles, and the second the high."""

    def emit(builder: Any, source: Any, bit: Any) -> Any:
        half = read_vector(builder, source, ir.VectorType(I32, LANES // 2))
        shifts = builder.add(spread(builder, bit), INTS([0] * (LANES // 2) + [4] * (LANES // 2)))
        return builder.and_(builder.lshr(shuffle(builder, half, range(LANES), half), shifts), INTS(0x01010101))

    return ints(source, types.int32), emit


@instruction
def join_bits(low: Any, high: Any, low_bits: Any) -> Any:
    def emit(builder: Any, low: Any, high: Any, low_bits: Any) -> Any:
        return builder.or_(low, builder.shl(high, spread(builder, low_bits)))

    return ints(ints, ints, types.int32), emit


@instruction
def load_nibble(source: Any, first: Any) -> Any:
    """A byte a lane, of which the four bits from `first` on become a float."""

    def emit(builder: Any, source: Any, first: Any) -> Any:
        shifted = builder.lshr(_load_bytes(builder, source), spread(builder, first))
        return builder.sitofp(builder.and_(shifted, INTS(15)), FLOATS)

    return floats(source, types.int32), emit


@instruction
def load_powers_of_two(source: Any) -> Any:
    """From bytes that hold a float32's exponent."""
    return floats(source), lambda builder, source: builder.shl(_load_bytes(builder, source), INTS(23))


def _load_bytes(builder: Any, source: Any) -> Any:
    return builder.zext(read_vector(builder, source, ir.VectorType(_I8, LANES)), INTS)


def table_lookup(table: Sequence[int]) -> Any:
    """An instruction that replaces each byte, which must be below 16, with that entry of the table."""

    def emit(builder: Any, indexes: Any) -> Any:
        indexes, tables = builder.bitcast(indexes, _QUADS), _QUADS([*table] * (LANES // 4))
        if name := "llvm.aarch64.neon.tbl1.v16i8" if IS_ARM else IS_X86 and _X86_LOOK_UP.get(REGISTER_LANES):
            return _in_registers(builder, name, _QUADS, tables, indexes)
        entries = _QUADS(0)
        for index, entry in enumerate(table):
            entries = builder.select(builder.icmp_signed("==", indexes, _QUADS(index)), _QUADS(entry), entries)
        return entries

    return instruction(lambda _: (ints(ints), emit))


def _byte_pair_sums(builder: Any, weights: Any, quads: Any) -> Any:
    """Half of the way: two int16 a lane."""
    if NEEDS_UNSIGNED_WEIGHTS:
        return _in_registers(builder, _X86_BYTE_PAIR_DOT[REGISTER_LANES], _PAIRS, weights, quads)
    wide = ir.VectorType(_I16, 4 * LANES)
    products = builder.mul(builder.sext(weights, wide), builder.sext(quads, wide))
    if IS_ARM:
        # `addp` takes two registers that follow each other.
        halves = ([lane for lane in range(4 * LANES) if lane // 8 % 2 == half] for half in (0, 1))
        return _in_registers(
            builder, "llvm.aarch64.neon.addp.v8i16", _PAIRS, *(shuffle(builder, products, each) for each in halves)
        )
    return _add_neighbours(builder, products)


def _add_pairs(builder: Any, pairs: Any) -> Any:
    if IS_X86:
        return _in_registers(builder, _X86_PAIR_DOT[REGISTER_LANES], INTS, pairs, _PAIRS(1))
    if IS_ARM:
        return _in_registers(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", INTS, pairs)
    return _add_neighbours(builder, builder.sext(pairs, ir.VectorType(I32, 2 * LANES)))


def _sums_in_pairs(largest_weight: int, length: int) -> bool:
    """Whether each half of `length` products fits 16 bits, so that the second half of the way is gone only once."""
    pair = _LEAST_PAIR_LIMIT if NEEDS_UNSIGNED_WEIGHTS else _LARGEST_PAIR
    return not HAS_BYTE_DOT and largest_weight * pair * length // 4 <= _LARGEST_INT16


def input_pair_limit(largest_weight: int, length: int) -> int:
    """What two neighbouring inputs may add up to, so that no sum overflows 16 bits. It is 0 where any inputs fit."""
    limit = _LARGEST_INT16 // (largest_weight * (length // 4 if _sums_in_pairs(largest_weight, length) else 1))
    return limit if not HAS_BYTE_DOT and limit < _LARGEST_PAIR else 0


def quad_arithmetic(largest_weight: int, length: int) -> tuple[Any, Any, Any]:
    """`empty_sums()`; `dot_quads(quad, weights, sums)`, which is like `dot_pairs`; and `scaled(sums, scale)`."""
    sums_in_pairs = _sums_in_pairs(largest_weight, length)
    # Sums that start at the bits of `ROUNDER` are floats already, which saves converting them. Arm lacks the registers.
    starts_at_rounder = IS_X86 and HAS_BYTE_DOT

    def dot_quads(builder: Any, quad: Any, weights: Any, sums: Any) -> Any:
        weights, quads = (builder.bitcast(each, _QUADS) for each in (weights, _in_every_lane(builder, quad)))
        if HAS_BYTE_DOT:
            sums = _in_registers(builder, _BYTE_DOT, INTS, sums, weights, quads)
            return _in_registers(builder, _finish_here, INTS, sums) if IS_ARM else sums
        pairs = _byte_pair_sums(builder, weights, quads)
        if sums_in_pairs:
            sums = builder.bitcast(builder.add(builder.bitcast(sums, _PAIRS), pairs), INTS)
        else:
            sums = builder.add(sums, _add_pairs(builder, pairs))
        return _in_registers(builder, _finish_here, INTS, sums) if IS_ARM or IS_X86 else sums

    def scaled(builder: Any, sums: Any, scale: Any) -> Any:
        if not starts_at_rounder:
            whole = _add_pairs(builder, builder.bitcast(sums, _PAIRS)) if sums_in_pairs else sums
            return builder.fmul(builder.sitofp(whole, FLOATS), scale)
        # A scale has at most 19 bits, so its product with `ROUNDER` is exact, and the result is the same as above.
        excess = builder.fmul(scale, FLOATS(-ROUNDER))
        return call_named(builder, f"llvm.fma.v{LANES}f32", FLOATS, builder.bitcast(sums, FLOATS), scale, excess)

    return (
        instruction(lambda: (ints(), lambda _: INTS(ROUNDER_BITS if starts_at_rounder else 0))),
        instruction(lambda quad, *_: (ints(quad, ints, ints), dot_quads)),
        instruction(lambda *_: (floats(ints, floats), scaled)),
    )
