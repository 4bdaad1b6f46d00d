"""A step's rows of logits, as jobs see them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llms.backends.native.kernels import logits as kernels

if TYPE_CHECKING:
    import torch

    from llms.backends.base import Rows

Scores = NDArray[np.float32]

# `best` is an insertion sort, which is quick only for a few.
FEW = 256


class Row:
    """One on the host. Each answer is worked out when it is first asked for."""

    device: torch.device | str = "cpu"
    drawn: Mapping[int, int] = MappingProxyType({})
    """The tokens that a device has already drawn from it, by the index of their choice."""

    def __init__(self, values: Scores) -> None:
        self.values = values

    @functools.cached_property
    def is_finite(self) -> bool:
        return bool(kernels.all_finite(self.values))

    @functools.cached_property
    def normaliser(self) -> float:
        """What a logit is above its logprob."""
        return float(kernels.log_sum_exp(self.values))

    def best(self, count: int) -> tuple[NDArray[np.intp], Scores]:
        """The ids and the scores of the `count` highest, highest first."""
        ids = np.empty(min(count, len(self.values)), np.intp)
        kernels.find_best(self.values, ids)
        return ids, self.values[ids]

    def logprob(self, token: int) -> float:
        return float(self.values[token]) - self.normaliser

    def with_values(self, values: Scores) -> Row:
        """Other scores for the same place. Hooks still get them on the model's device."""
        row = Row(values)
        row.device = self.device
        return row

    def copy(self) -> Row:
        """One that outlasts the step."""
        return self.with_values(self.values.copy())

    def as_tensor(self) -> torch.Tensor:
        import torch

        return torch.from_numpy(self.values).to(self.device)


def is_on_device(rows: Rows) -> bool:
    return not (isinstance(rows, np.ndarray) or rows.is_cpu)


def on_host(rows: Rows) -> Scores:
    return rows if isinstance(rows, np.ndarray) else rows.cpu().numpy()
