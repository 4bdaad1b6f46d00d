"""Which format each matrix gets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import attrs

from llms.backends.native.formats import EXACT, FLOAT16, FLOAT32, INT8, Blocks, WeightFormat
from llms.backends.native.kernels.block_tiles import Code
from llms.backends.native.kernels.scalings import Scaling
from llms.backends.quantised import Quantised

if TYPE_CHECKING:
    from torch import Tensor

Role = Literal["plain", "value", "head", "sensitive_head"]


@attrs.frozen
class Precision:
    name: str
    plain: WeightFormat
    value: WeightFormat
    """For attention's values, which are small and lose the most to rounding."""
    head: WeightFormat
    sensitive_head: WeightFormat
    """For a head whose inputs have outliers."""
    cache_type: str
    """Some models' keys are large enough for 16 bits to move a score, so only inexact precisions round them."""
    keeps_integers: bool = False

    def format_for(self, matrix: Tensor | Quantised, role: Role = "plain") -> WeightFormat:
        named: WeightFormat = getattr(self, role)
        if not isinstance(matrix, Quantised):
            # Among a file's integers, a layer in float32 is one that a LoRA or a family's own code has dequantised.
            was_quantised = self.keeps_integers and matrix.element_size() == 4 and role in ("plain", "value")
            return INT8 if was_quantised else named
        own = EXACT.get(matrix.encoding)
        if role == "sensitive_head" and own != INT8:
            return named  # rounding its inputs to 8 bits would lose far more than rounding its weights to 16
        if own and (self.keeps_integers or own.bits == named.bits):
            return own
        return INT8 if self.keeps_integers else named


_FOUR_BITS, _SIX_BITS = Blocks(Code(4), Scaling.ZERO_POINT), Blocks(Code(6), Scaling.ZERO_POINT)

_NAMED = {
    each.name: each
    for each in (
        Precision("float32", FLOAT32, FLOAT32, FLOAT32, FLOAT32, "float32"),
        Precision("float16", FLOAT16, FLOAT16, FLOAT16, FLOAT16, "float32"),
        Precision("int8", INT8, INT8, INT8, FLOAT16, "float16"),
        Precision("int4", _FOUR_BITS, _SIX_BITS, _SIX_BITS, FLOAT16, "float16"),
    )
}


def named(name: str) -> Precision:
    return _NAMED[name]


def as_stored(name: str) -> Precision:
    """For a quantised checkpoint. 16-bit matrices stay so, and a type with no tile of its own runs at int8."""
    return attrs.evolve(_NAMED["float16"], name=name, cache_type="float16", keeps_integers=True)
