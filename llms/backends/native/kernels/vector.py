"""A vector of `LANES` floats with ordinary operators, so that kernels read as plain Python.

LLVM splits it over as many registers as the processor needs. In memory, `uint16` holds the bits of a float16.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from llms.backends.native.kernels.machine import I32, call_named, instruction
from llms.backends.native.kernels.processor import HAS_FLOAT16, HAS_FMA, LANES

Vector = Any

FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)
_SHORTS, _HALVES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.HalfType(), LANES)


class _VectorType(types.Type):
    pass


floats, ints = _VectorType("floats"), _VectorType("ints")
register_model(_VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS if kind == floats else INTS)
)


def shuffle(builder: Any, first: Any, order: Any, second: Any = None) -> Any:
    order = list(order)
    return builder.shuffle_vector(first, first if second is None else second, ir.VectorType(I32, len(order))(order))


def spread(builder: Any, value: Any) -> Any:
    """A scalar in every lane. A vector stays as it is."""
    if isinstance(value.type, ir.VectorType):
        return value
    return shuffle(builder, builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0)), [0] * LANES)


def _lanewise(emit: Any) -> Any:
    """An operation on vectors, any of which may be given as one number."""

    def describe(*operands: Any) -> Any:
        signature = floats(*(floats if operand == floats else types.float32 for operand in operands))
        return signature, lambda builder, *values: emit(builder, *(spread(builder, value) for value in values))

    return instruction(describe)


def _define_operator(symbols: list[Any], method: str) -> None:
    operation = _lanewise(lambda builder, a, b: getattr(builder, method)(a, b))
    for symbol in symbols:
        overload(symbol)(lambda a, b: (lambda a, b: operation(a, b)) if floats in (a, b) else None)


_define_operator([operator.add, operator.iadd], "fadd")
_define_operator([operator.sub], "fsub")
_define_operator([operator.mul, operator.imul], "fmul")
_define_operator([operator.truediv], "fdiv")


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    if HAS_FMA:
        return call_named(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


def _power_of_two(builder: Any, exponent: Any) -> Any:
    biased = builder.add(_round(builder, exponent), INTS(127))
    return builder.bitcast(builder.shl(biased, INTS(23)), FLOATS)


# Adding this leaves no room for a fraction, so the sum's low bits are the nearest whole number.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


def _round(builder: Any, value: Any) -> Any:
    return builder.sub(builder.bitcast(builder.fadd(value, FLOATS(ROUNDER)), INTS), INTS(ROUNDER_BITS))


splat = _lanewise(lambda _, value: value)
fma = _lanewise(_fma)
absolute = _lanewise(lambda builder, value: call_named(builder, f"llvm.fabs.v{LANES}f32", FLOATS, value))
power_of_two = _lanewise(_power_of_two)
swap_pairs = _lanewise(lambda builder, value: shuffle(builder, value, (lane ^ 1 for lane in range(LANES))))
# where_less(a, b, then, otherwise). A NaN is not less than anything.
where_less = _lanewise(lambda builder, a, b, *choices: builder.select(builder.fcmp_ordered("<", a, b), *choices))
lane_numbers = _lanewise(lambda _: FLOATS([float(lane) for lane in range(LANES)]))


def _across_lanes(combine: Any) -> Any:
    """Folds a vector in halves, always in the same order."""

    def emit(builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) > 0:
            value = combine(
                builder, shuffle(builder, value, range(half)), shuffle(builder, value, range(half, 2 * half))
            )
        return builder.extract_element(value, I32(0))

    return instruction(lambda _: (types.float32(floats), emit))


lane_sum = _across_lanes(lambda builder, a, b: builder.fadd(a, b))
lane_max = _across_lanes(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


def read_vector(builder: Any, source: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(source, kind.as_pointer()), align=1)


def _widen(builder: Any, halves: Any) -> Any:
    if HAS_FLOAT16:
        return builder.fpext(builder.bitcast(halves, _HALVES), FLOATS)
    bits = builder.zext(halves, INTS)
    magnitude = builder.shl(builder.and_(bits, INTS(0x7FFF)), INTS(13))
    # The product moves the exponent to float32's bias, and is right for subnormals too.
    finite = builder.bitcast(builder.fmul(builder.bitcast(magnitude, FLOATS), FLOATS(2.0**112)), INTS)
    is_finite = builder.icmp_signed("<", magnitude, INTS(0x7C00 << 13))
    value = builder.select(is_finite, finite, builder.or_(magnitude, INTS(0x7F800000)))
    return builder.bitcast(builder.or_(value, builder.shl(builder.lshr(bits, INTS(15)), INTS(31))), FLOATS)


def _narrow(builder: Any, value: Any) -> Any:
    if HAS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, _HALVES), _SHORTS)
    bits = builder.bitcast(builder.fmul(value, FLOATS(2.0**-112)), INTS)
    rounded = builder.lshr(builder.add(builder.and_(bits, INTS(0x7FFFFFFF)), INTS(1 << 12)), INTS(13))
    infinity = INTS(0x7C00)
    magnitude = builder.select(builder.icmp_signed("<", rounded, infinity), rounded, infinity)
    return builder.trunc(builder.or_(magnitude, builder.shl(builder.lshr(bits, INTS(31)), INTS(15))), _SHORTS)


@instruction
def load(source: Any) -> Any:
    """From float32, float16, int8 or uint8."""

    def emit(builder: Any, address: Any) -> Any:
        if source.dtype == types.float32:
            return read_vector(builder, address, FLOATS)
        if source.dtype == types.uint16:
            return _widen(builder, read_vector(builder, address, _SHORTS))
        extend = builder.sext if source.dtype.signed else builder.zext
        return builder.sitofp(extend(read_vector(builder, address, _BYTES), INTS), FLOATS)

    return floats(source), emit


@instruction
def store(target: Any, value: Any) -> Any:
    """As float32, as float16, or rounded to int16 or int8."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        if target.dtype == types.uint16:
            value = _narrow(builder, value)
        elif target.dtype in (types.int16, types.int8):
            value = builder.trunc(_round(builder, value), _SHORTS if target.dtype == types.int16 else _BYTES)
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

    return types.void(target, floats), emit


def _registers(kind: Any, element: Any) -> Any:
    def emit(builder: Any) -> Any:
        return cgutils.alloca_once(builder, ir.ArrayType(element, 16))

    return instruction(lambda: (types.CPointer(kind)(), emit))


# Room for a few vectors. Where every index is a constant, LLVM keeps them in registers.
float_registers, int_registers = _registers(floats, FLOATS), _registers(ints, INTS)
