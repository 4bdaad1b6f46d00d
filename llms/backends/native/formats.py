"""The formats of packed weights. Each knows its bytes, how to lay a panel out, its kernel and the inputs that needs."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import NDArray

from configs.errors import ModelError
from llms.backends.native.kernels import inputs, linear
from llms.backends.native.kernels.block_tiles import IQ4, MXFP4, SECTION, Code
from llms.backends.native.kernels.fitting import fit_runs
from llms.backends.native.kernels.integers import input_pair_limit
from llms.backends.native.kernels.processor import LANES
from llms.backends.native.kernels.scalings import LAYOUTS, Scaling
from llms.backends.native.kernels.tiles import GROUP, GROUP_BYTES
from llms.backends.quantised import ZERO_STEPS, Integers

if TYPE_CHECKING:
    from torch import Tensor

Kernel = Callable[[], int]
Bytes = NDArray[np.uint8]

_SMALLEST_FLOAT16 = 2.0**-24


class WeightFormat(abc.ABC):
    bits: int

    @property
    @abc.abstractmethod
    def kernel(self) -> Kernel: ...

    @property
    def rounding(self) -> Kernel | None:
        """The stage that turns a layer's inputs into integers."""
        return None

    @property
    def rounding_arguments(self) -> dict[str, int]:
        return {}

    @abc.abstractmethod
    def panel_bytes(self, depth: int) -> int: ...

    @abc.abstractmethod
    def encode(self, weights: Tensor) -> Bytes:
        """From float32 [output][input], padded to whole panels and groups, to [panel][byte]."""


@attrs.frozen
class Floats(WeightFormat):
    """[input][output]"""

    bits: int

    @property
    def kernel(self) -> Kernel:
        return linear.linear_float32 if self.bits == 32 else linear.linear_float16

    def panel_bytes(self, depth: int) -> int:
        return depth * LANES * self.bits // 8

    def encode(self, weights: Tensor) -> Bytes:
        # torch transposes and converts several times as fast as NumPy does.
        panels = (weights if self.bits == 32 else _half(weights)).unflatten(0, (-1, LANES)).transpose(1, 2)
        return np.asarray(panels.flatten(1).contiguous()).view(np.uint8)


class IntegerFormat(WeightFormat):
    def encode(self, weights: Tensor) -> Bytes:
        return self.lay_out(self.quantise(weights))

    @abc.abstractmethod
    def quantise(self, weights: Tensor) -> Integers: ...

    @abc.abstractmethod
    def lay_out(self, integers: Integers) -> Bytes: ...


@attrs.frozen
class Int8(IntegerFormat):
    """For each group, a float16 scale for each output, then [pair of inputs][output][2]. Inputs are int16."""

    bits = 8

    @property
    def kernel(self) -> Kernel:
        return linear.linear_int8

    @property
    def rounding(self) -> Kernel:
        return inputs.round_to_int16

    def panel_bytes(self, depth: int) -> int:
        return depth // GROUP * GROUP_BYTES

    def quantise(self, weights: Tensor) -> Integers:
        groups = weights.unflatten(1, (-1, GROUP))
        scales = _half(groups.abs().amax(2) / 127).clamp_min(_SMALLEST_FLOAT16)
        values = (groups / scales.float()[..., None]).round_().clamp_(-127, 127).char()
        return Integers(values.flatten(1).contiguous().numpy(), (scales.numpy(),))

    def lay_out(self, integers: Integers) -> Bytes:
        (scales,) = integers.run_factors
        parts = [_in_lanes(part, scales.shape[1]) for part in (scales, integers.values.view(np.int16))]
        return np.concatenate(parts, axis=2).reshape(len(parts[0]), -1)


@attrs.frozen
class Blocks(IntegerFormat):
    """2 to 6 bits, laid out as `block_tiles` says. Inputs are int8."""

    code: Code
    scaling: Scaling

    @property
    def bits(self) -> int:  # type: ignore[override]
        return self.code.bits

    @property
    def kernel(self) -> Kernel:
        return linear.block_linear(self.code, self.scaling)

    @property
    def rounding(self) -> Kernel:
        return inputs.round_to_int8

    @property
    def rounding_arguments(self) -> dict[str, int]:
        length = self.code.run_length
        return {
            "run_length": length,
            "pair_limit": input_pair_limit(self.code.largest, length),
            "sum_factor": -self.code.zero if LAYOUTS[self.scaling].is_centred else 1,
        }

    def panel_bytes(self, depth: int) -> int:
        section, run = LAYOUTS[self.scaling].section_bytes, LAYOUTS[self.scaling].run_bytes
        return LANES * (depth // SECTION * section + depth // self.code.run_length * run + depth * self.bits // 8)

    def quantise(self, weights: Tensor) -> Integers:
        assert self.scaling == Scaling.ZERO_POINT, "The other scalings come only from files."
        length, top = self.code.run_length, 2**self.bits - 1
        in_lanes = weights.unflatten(0, (-1, LANES)).transpose(1, 2).reshape(-1, length, LANES).contiguous()
        fitted = weights.new_empty(2, len(in_lanes), LANES)
        fit_runs(in_lanes.numpy(), top, *fitted.numpy())
        scales, zeros = fitted.unflatten(1, (len(weights) // LANES, -1)).transpose(2, 3).flatten(1, 2)
        scales, zeros = _half(scales).clamp_min(_SMALLEST_FLOAT16), (zeros * ZERO_STEPS).round()
        values = weights.unflatten(1, (-1, length)) / scales.float()[..., None] + zeros[..., None] / ZERO_STEPS
        values = values.round_().clamp_(0, top).byte().flatten(1).contiguous()
        return Integers(values.numpy(), (scales.numpy(), zeros.byte().numpy()))

    def lay_out(self, integers: Integers) -> Bytes:
        outputs, run_count = integers.run_factors[0].shape
        quads = integers.values.view(np.uint32).reshape(outputs, run_count, -1)
        low_bits, high_bits = self.code.low_bits, self.bits - self.code.low_bits
        low = quads & (2**low_bits - 1) * 0x01010101 if high_bits else quads
        parts = [_in_lanes(part, run_count) for part in (*integers.run_factors, _joined(low, low_bits, 8 // low_bits))]
        if high_bits:
            high: NDArray[Any] = _in_lanes(_joined((quads ^ low) >> low_bits, high_bits, quads.shape[2]), run_count)
            parts.append(high[..., : 2 * LANES] | high[..., 2 * LANES :] << 4 if self.bits == 3 else high)
        runs = np.concatenate(parts, axis=2)
        if integers.section_factors:
            count = integers.section_factors[0].shape[1]
            factors = [_in_lanes(part, count) for part in integers.section_factors]
            runs = np.concatenate([*factors, runs.reshape(len(runs), count, -1)], axis=2)
        return runs.reshape(len(runs), -1)


FLOAT32, FLOAT16, INT8 = Floats(32), Floats(16), Int8()

# The format that holds each encoding's own integers and scales exactly.
EXACT: dict[str, IntegerFormat] = {
    "Q2_K": Blocks(Code(2), Scaling.NESTED_NIBBLES),
    "Q3_K": Blocks(Code(3), Scaling.NESTED_CENTRED),
    "Q4_0": Blocks(Code(4), Scaling.CENTRED),
    "Q4_1": Blocks(Code(4), Scaling.OFFSET),
    "Q4_K": Blocks(Code(4), Scaling.NESTED),
    "Q5_0": Blocks(Code(5), Scaling.CENTRED),
    "Q5_1": Blocks(Code(5), Scaling.OFFSET),
    "Q5_K": Blocks(Code(5), Scaling.NESTED),
    "Q6_K": Blocks(Code(6), Scaling.NESTED_CENTRED),
    "Q8_0": INT8,
    "IQ4_NL": Blocks(IQ4, Scaling.CENTRED),
    "IQ4_XS": Blocks(IQ4, Scaling.NESTED_CENTRED),
    "MXFP4": Blocks(MXFP4, Scaling.EXPONENT),
    "zero-point-4": Blocks(Code(4), Scaling.ZERO_POINT),
}


def _joined(quads: NDArray[Any], bits: int, count: int) -> NDArray[Any]:
    """Makes one word of each `count` quads along the last axis, whose bytes hold so many bits."""
    shifted = (quads[..., place::count] << place * bits for place in range(count))
    return np.asarray(functools.reduce(np.bitwise_or, shifted))


def _in_lanes(values: NDArray[Any], pieces: int) -> Bytes:
    """From [output][column] to the bytes of [panel][piece of the columns][column][LANES]."""
    panels = values.reshape(len(values) // LANES, LANES, pieces, -1).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(panels).reshape(len(panels), pieces, -1).view(np.uint8)


def _half(values: Tensor) -> Tensor:
    if max(-values.amin(), values.amax()) > np.finfo(np.float16).max.item():
        raise ModelError("This model has weights too large for 16 bits; use --precision float32.")
    return values.half()
