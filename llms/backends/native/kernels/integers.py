"""Vectors of `LANES` 32-bit lanes, and each processor's way to add products of narrower integers to them.

A lane holds a pair of int16 or a quad of bytes. Every way gives the same exact sums.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from llms.backends.native.kernels.machine import I32, call_named, instruction
from llms.backends.native.kernels.processor import HAS_BYTE_DOT, IS_ARM, IS_X86, LANES, REGISTER_LANES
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
_BYTE_DOT = f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER_LANES}" if IS_X86 else "llvm.aarch64.neon.sdot.v4i32.v16i8"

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
            pairs = builder.bitcast(spread(builder, read_vector(builder, pair, I32)), _PAIRS)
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


# Quads: int8 activations times unsigned weights of up to 6 bits


@instruction
def load_bits(source: Any, first: Any, count: Any) -> Any:
    """Four bytes a lane. Of each it keeps `count` bits, from the bit `first` on."""

    def emit(builder: Any, source: Any, first: Any, count: Any) -> Any:
        mask = builder.mul(builder.sub(builder.shl(I32(1), count), I32(1)), I32(0x01010101))
        shifted = builder.lshr(read_vector(builder, source, INTS), spread(builder, first))
        return builder.and_(shifted, spread(builder, mask))

    return ints(source, types.int32, types.int32), emit


@instruction
def join_nibbles(low: Any, high: Any) -> Any:
    return ints(ints, ints), lambda builder, low, high: builder.or_(low, builder.shl(high, INTS(4)))


def _byte_pair_sums(builder: Any, weights: Any, quads: Any) -> Any:
    """Half of the way: two int16 a lane."""
    if IS_X86 and REGISTER_LANES in _X86_BYTE_PAIR_DOT:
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


def quad_arithmetic(bits: int) -> tuple[Any, Any, Any]:
    """`empty_sums()`; `dot_quads(quad, weights, sums)`, which is like `dot_pairs`; and `scaled(sums, scale)`."""
    # Of 32 products with 4-bit weights, each half fits 16 bits, so the second half of the way is gone only once.
    sums_in_pairs = bits == 4 and not HAS_BYTE_DOT
    # Sums that start at the bits of `ROUNDER` are floats already, which saves converting them. Arm lacks the registers.
    starts_at_rounder = IS_X86 and HAS_BYTE_DOT

    def dot_quads(builder: Any, quad: Any, weights: Any, sums: Any) -> Any:
        weights, quads = (
            builder.bitcast(each, _QUADS) for each in (weights, spread(builder, read_vector(builder, quad, I32)))
        )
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
