"""Copies to a device that do not wait for it."""

import torch
from numpy.typing import ArrayLike


def upload(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.long) -> torch.Tensor:
    """An ordinary copy to a GPU first waits for all the work that it has been given."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
