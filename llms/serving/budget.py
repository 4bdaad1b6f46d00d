"""Shares a device's memory out among a server's models."""

import math
from collections.abc import Sequence

import attrs

from configs.errors import InvalidValueError
from llms.backends import resources
from llms.backends.base import DEFAULT_CACHE_BYTES
from llms.backends.pytorch import devices
from llms.serving.offers import Offer

_SHARE_OF_FREE = 0.8
# Where not all models fit at once, each still gets this much for its KV cache.
_LEAST_CACHE_BYTES = 512 << 20


@attrs.frozen
class Allowance:
    """What one model may take while it is loaded."""

    device: str
    budget: float
    """For all models on that device."""
    bytes: float
    cache_mb: float | None


def share_out(offers: Sequence[Offer], memory_mb: float | None) -> dict[Offer, Allowance]:
    if len(offers) == 1 and memory_mb is None:  # its backend sizes the cache
        return {offers[0]: Allowance("", math.inf, 0, offers[0].llm.settings.cache_mb)}
    by_device: dict[str, list[Offer]] = {}
    for offer in offers:
        settings = offer.llm.settings
        device = "cpu" if settings.backend == "native" else devices.choose_device(settings.device)
        by_device.setdefault(device, []).append(offer)
    allowances: dict[Offer, Allowance] = {}
    for device, sharing in by_device.items():
        budget = int(_SHARE_OF_FREE * _free_memory(device) if memory_mb is None else memory_mb * 2**20)
        even_share = (budget - sum(each.card.weight_bytes for each in sharing)) // len(sharing)
        cache = max(_LEAST_CACHE_BYTES, min(even_share, DEFAULT_CACHE_BYTES if device == "cpu" else math.inf))
        allowances |= {each: _allowance(each, device, budget, cache, memory_mb is not None) for each in sharing}
    return allowances


def _allowance(offer: Offer, device: str, budget: float, usual_cache: float, is_strict: bool) -> Allowance:
    weights, asked = offer.card.weight_bytes, offer.llm.settings.cache_mb
    cache = min(usual_cache, budget - weights) if asked is None else int(asked * 2**20)
    if cache > 0 and weights + cache <= budget:
        return Allowance(device, budget, weights + cache, cache / 2**20)
    if is_strict:
        needed = math.ceil((weights + max(cache, 0)) / 2**20)
        message = f"{offer.name} needs at least {needed} MB, and memory_mb is {budget / 2**20:g}."
        raise InvalidValueError(message, "memory_mb")
    return Allowance(device, budget, budget, asked)  # it is tried alone, and its backend says if it cannot fit


def _free_memory(device: str) -> int:
    if device == "cpu":
        return resources.available_memory()
    import torch

    return devices.free_memory(torch.device(device))
