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
# An offloaded model gets what the others leave. If that is less of the budget than this, it runs alone with all of it.
_LEAST_OFFLOADED_SHARE = 0.25
_OFFLOADED_CACHE_SHARE = 0.2


@attrs.frozen
class Allowance:
    """What one model may take while it is loaded."""

    device: str
    budget: float
    """For all models on that device."""
    bytes: float
    cache_mb: float | None
    memory_mb: float | None = None
    """For an offloaded model, which keeps its weights and its KV cache within it."""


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
        allowances |= _share_one_device(sharing, device, budget, memory_mb is not None)
    return allowances


def _share_one_device(offers: Sequence[Offer], device: str, budget: int, is_strict: bool) -> dict[Offer, Allowance]:
    resident = [each for each in offers if not each.llm.settings.offload]
    even_share = (budget - sum(_weight_bytes(each, device) for each in resident)) // len(offers)
    cache = max(_LEAST_CACHE_BYTES, min(even_share, _most_cache(device)))
    allowances = {each: _allowance(each, device, budget, cache, is_strict) for each in resident}
    if offloaded := [each for each in offers if each not in allowances]:
        left = (budget - sum(each.bytes for each in allowances.values())) / len(offloaded)
        share = left if left >= _LEAST_OFFLOADED_SHARE * budget else budget
        allowances |= {each: _offloaded_allowance(each, device, budget, share) for each in offloaded}
    return {each: allowances[each] for each in offers}


def _allowance(offer: Offer, device: str, budget: float, usual_cache: float, is_strict: bool) -> Allowance:
    weights, asked, processes = _weight_bytes(offer, device), offer.llm.settings.cache_mb, _processes(offer, device)
    cache = min(usual_cache, budget - weights) if asked is None else int(asked * 2**20) * processes
    if cache > 0 and weights + cache <= budget:
        return Allowance(device, budget, weights + cache, cache / processes / 2**20)
    if is_strict:
        needed = math.ceil((weights + max(cache, 0)) / 2**20)
        message = f"{offer.name} needs at least {needed} MB, and memory_mb is {budget / 2**20:g}."
        raise InvalidValueError(message, "memory_mb")
    return Allowance(device, budget, budget, asked)  # it is tried alone, and its backend says if it cannot fit


def _offloaded_allowance(offer: Offer, device: str, budget: float, share: float) -> Allowance:
    """It needs no room for its weights: it holds as many as its share has room for."""
    asked = offer.llm.settings.cache_mb
    cache = min(_OFFLOADED_CACHE_SHARE * share, _most_cache(device)) if asked is None else asked * 2**20
    if cache > budget:
        message = f"{offer.name} has a cache_mb of {asked:g}, and all models have {budget / 2**20:g} MB together."
        raise InvalidValueError(message, "cache_mb")
    share = max(share, cache)
    return Allowance(device, budget, share, cache / 2**20, share / 2**20)


def _most_cache(device: str) -> float:
    return DEFAULT_CACHE_BYTES if device == "cpu" else math.inf


def _processes(offer: Offer, device: str) -> int:
    """How many of `tensor_parallel`'s share this memory. Each has a KV cache, and its part of the weights."""
    settings = offer.llm.settings
    return settings.tensor_parallel if device == "cpu" and not settings.is_started_apart else 1


def _weight_bytes(offer: Offer, device: str) -> int:
    return offer.card.weight_bytes * _processes(offer, device) // offer.llm.settings.tensor_parallel


def _free_memory(device: str) -> int:
    if device == "cpu":
        return resources.available_memory()
    import torch

    return devices.free_memory(torch.device(device))
