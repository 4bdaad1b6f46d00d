"""Keeps the weights that do not fit in memory on disk. accelerate reads each layer's in when it runs."""

import logging
import math
import os
import tempfile
from typing import Any

import torch

from configs.errors import ModelError
from configs.settings import Settings
from llms.backends import resources
from llms.backends.pytorch import devices

logger = logging.getLogger("tabstop")

# The rest of each memory is for the KV cache and activations.
_WEIGHTS_SHARE = 0.7


def own_folder(parent: str) -> tempfile.TemporaryDirectory[str]:
    """Files are named after tensors, so two models in one folder would overwrite each other's."""
    try:
        os.makedirs(parent := os.path.expanduser(parent), exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="tabstop-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise ModelError(f"The offload folder {parent} cannot be written to ({error.strerror}).") from None


def placement(folder: str, device: str, settings: Settings) -> dict[str, Any]:
    """Options for transformers: the GPUs are filled first, then the host's memory, and the rest stays on disk."""
    if device == "mps":
        raise ModelError("offload does not work on mps, whose memory is the host's; try --device cpu.")
    free: dict[int | str, float] = {"cpu": resources.available_memory()}
    for number in range(0 if device == "cpu" else torch.get_device_module(device).device_count()):
        free[number] = devices.free_memory(torch.device(device, number))
    computing = [place for place in free if (place == "cpu") == (device == "cpu")]
    for place in computing:
        allowed = min(free[place], (settings.memory_mb or math.inf) * 2**20)
        free[place] = max(0, allowed - (settings.cache_mb or 0) * 2**20 / len(computing))
    room = {place: int(size * _WEIGHTS_SHARE) for place, size in free.items()}
    return {"device_map": "sequential", "max_memory": room, "offload_folder": folder}


def report(model: Any, device: str) -> None:
    places = set((getattr(model, "hf_device_map", None) or {"": model.device.type}).values())
    if device != "cpu" and places <= {"cpu", "disk"}:
        raise ModelError(f"Not even one layer of this model fits in the {device} memory; try --device cpu.")
    sizes = [(parameter.is_meta, parameter.nbytes) for parameter in model.parameters()]
    offloaded, total = sum(size for is_away, size in sizes if is_away), sum(size for _, size in sizes)
    logger.info("%.1f of %.1f MB of weights are offloaded.", offloaded / 2**20, total / 2**20)
