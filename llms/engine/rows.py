"""A step's rows of logits, wherever they are. All that chooses tokens is written once, in NumPy, against `Row`."""

from __future__ import annotations

import functools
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


class _DeviceRow(Row):
    """Its summary has come to the host. The row itself follows only if that is not enough."""

    def __init__(self, tensor: torch.Tensor, summary: Scores) -> None:
        self._tensor, self.device = tensor, tensor.device
        self.is_finite, self.normaliser = bool(summary[0]), float(summary[1])
        scores, ids = np.split(summary[2:], 2)
        self._best_ids, self._best_scores = ids.astype(np.intp), scores

    @functools.cached_property
    def values(self) -> Scores:  # type: ignore[override]
        return self._tensor.cpu().numpy()

    def best(self, count: int) -> tuple[NDArray[np.intp], Scores]:
        if count > len(self._best_ids):
            return super().best(count)
        return self._best_ids[:count], self._best_scores[:count]

    def logprob(self, token: int) -> float:
        found = self._best_scores[self._best_ids == token]
        return float(found[0]) - self.normaliser if len(found) else super().logprob(token)


def split(logits: Rows, best: int) -> list[Row]:
    """`best` is how many of a row's highest scores may be asked for."""
    if isinstance(logits, np.ndarray) or logits.is_cpu:
        return [Row(values) for values in np.asarray(logits)]
    return summarise(logits, best)


def summarise(logits: torch.Tensor, best: int) -> list[Row]:
    """Asks the device about all the rows at once, and waits for it once."""
    import torch

    if not len(logits):
        return []
    scores, ids = logits.topk(min(best, logits.shape[1]))
    # float32 holds any id exactly, and not every device has float64.
    parts = (logits.isfinite().all(1, keepdim=True), logits.logsumexp(1, keepdim=True), scores, ids)
    summaries = torch.cat([part.float() for part in parts], dim=1).cpu().numpy()
    return [_DeviceRow(*each) for each in zip(logits.unbind(), summaries, strict=True)]


def on_host(rows: Rows) -> Scores:
    return rows if isinstance(rows, np.ndarray) else rows.cpu().numpy()
