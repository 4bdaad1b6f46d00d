"""Ways to stretch RoPE over a longer context that leave its fast frequencies as they were trained."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(kw_only=True)
class Yarn:
    """Between the two counts of turns in the trained context, the scaling fades by a pair's index."""

    trained_length: int
    slow_turns: float
    fast_turns: float
    truncates: bool = True

    def scaled_share(self, frequencies: Tensor, base: float) -> Tensor:
        """For each pair of features: 1 where the scaling applies in full, and 0 where it does not apply."""
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.trained_length / (2 * math.pi * turns), base)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.truncates:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return ((frequencies.new_tensor(range(pairs)) - first) / (last - first or 0.001)).clamp(0, 1)


@attrs.frozen(kw_only=True)
class Llama3Bands:
    """As `Yarn`, but it fades by the count of turns itself."""

    trained_length: int
    slow_turns: float
    fast_turns: float

    def scaled_share(self, frequencies: Tensor, base: float) -> Tensor:
        turns = frequencies * (self.trained_length / (2 * math.pi))
        return ((self.fast_turns - turns) / (self.fast_turns - self.slow_turns)).clamp(0, 1)
