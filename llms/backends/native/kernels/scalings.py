"""How each block format stores the scale and the offset of a run, and the kernels that read them."""

import enum
from typing import Any

import attrs
import numpy as np

from llms.backends.native.kernels.compiler import kernel
from llms.backends.native.kernels.integers import load_nibble, load_powers_of_two
from llms.backends.native.kernels.machine import pointer
from llms.backends.native.kernels.processor import LANES
from llms.backends.native.kernels.vector import Vector, load, splat

# A scale and an offset.
Factors = tuple[Vector, Vector]
# The addresses of its section's factors, its own factors and its words.
Run = tuple[int, int, int]


@kernel
def _centred(run: Run) -> Factors:
    """A float16 scale."""
    _, own, _ = run
    return load(pointer(own, np.uint16)), splat(0)


@kernel
def _offset(run: Run) -> Factors:
    """A float16 scale and offset."""
    _, own, _ = run
    return load(pointer(own, np.uint16)), load(pointer(own, np.uint16) + LANES)


@kernel
def _zero_point(run: Run) -> Factors:
    """A float16 scale, and in uint8 the integer that is zero, in quarters."""
    _, own, _ = run
    scale = load(pointer(own, np.uint16))
    return scale, scale * load(pointer(own + 2 * LANES, np.uint8)) * -0.25


@kernel
def _of_section(run: Run) -> Factors:
    """A float16 scale and minimum. Each run reads them again, since no registers are free to keep them."""
    section, _, _ = run
    return load(pointer(section, np.uint16)), 0 - load(pointer(section, np.uint16) + LANES)


@kernel
def _nested(run: Run) -> Factors:
    """A scale and a minimum in uint8, each times one of the section's."""
    _, own, _ = run
    scale, offset = _of_section(run)
    return scale * load(pointer(own, np.uint8)), offset * load(pointer(own, np.uint8) + LANES)


@kernel
def _nested_centred(run: Run) -> Factors:
    """A scale in int8, times the section's."""
    section, own, _ = run
    return load(pointer(section, np.uint16)) * load(pointer(own, np.int8)), splat(0)


@kernel
def _nested_nibbles(run: Run) -> Factors:
    """As `_nested`, with the minimum in the high nibble of the scale's byte."""
    _, own, _ = run
    scale, offset = _of_section(run)
    return scale * load_nibble(pointer(own, np.uint8), 0), offset * load_nibble(pointer(own, np.uint8), 4)


@kernel
def _exponent(run: Run) -> Factors:
    """In uint8, the exponent of a float32 that is twice the scale."""
    _, own, _ = run
    return load_powers_of_two(pointer(own, np.uint8)) * 0.5, splat(0)


class Scaling(enum.IntEnum):
    """Which factors a run has, and its section. Each is a vector. Packed files hold these numbers."""

    CENTRED = 0
    OFFSET = 1
    ZERO_POINT = 2
    NESTED = 3
    NESTED_CENTRED = 4
    NESTED_NIBBLES = 5
    EXPONENT = 6


@attrs.frozen
class Layout:
    read_factors: Any
    # The bytes of the factors, for one output.
    run_bytes: int
    section_bytes: int = 0
    # The offset is `-zero * scale`. It is not read, since the inputs' sums come multiplied by `-zero`.
    is_centred: bool = False


LAYOUTS = {
    Scaling.CENTRED: Layout(_centred, 2, is_centred=True),
    Scaling.OFFSET: Layout(_offset, 4),
    Scaling.ZERO_POINT: Layout(_zero_point, 3),
    Scaling.NESTED: Layout(_nested, 2, section_bytes=4),
    Scaling.NESTED_CENTRED: Layout(_nested_centred, 1, section_bytes=2, is_centred=True),
    Scaling.NESTED_NIBBLES: Layout(_nested_nibbles, 1, section_bytes=4),
    Scaling.EXPONENT: Layout(_exponent, 1, is_centred=True),
}
