"""Questions about one row of logits. The row stays on its device, and only the answer comes to the host."""

import numpy as np
import torch
from numpy.typing import NDArray

from llms.backends.native.kernels import logits as kernels

# `best` is an insertion sort, which is quick only for a few.
FEW = 256


def all_finite(row: torch.Tensor) -> bool:
    return bool(kernels.all_finite(row.numpy()) if row.is_cpu else row.isfinite().all())


def log_sum_exp(row: torch.Tensor) -> float:
    return float(kernels.log_sum_exp(row.numpy()) if row.is_cpu else row.logsumexp(0))


def best(row: torch.Tensor, count: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """The ids and the scores of the `count` highest, highest first."""
    count = min(count, len(row))
    if not row.is_cpu:
        scores, found = row.topk(count)
        return found.cpu().numpy(), scores.cpu().numpy()
    ids, values = np.empty(count, np.intp), row.numpy()
    kernels.find_best(values, ids)
    return ids, values[ids]
