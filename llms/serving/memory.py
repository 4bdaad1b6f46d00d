"""Shares a device's memory out among a server's models, and returns a closed model's memory to the system."""

import contextlib
import ctypes
import gc
import math
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence

import attrs

from configs.errors import InvalidValueError
from llms.backends import resources
from llms.backends.base import DEFAULT_CACHE_BYTES, DRAFT_CACHE_SHARE
from llms.backends.pytorch import devices
from llms.serving.models import ServedModel

_SHARE_OF_FREE = 0.8
# Where not all models fit at once, each still gets this much for its KV cache.
_LEAST_CACHE_BYTES = 512 << 20
# An encoder has no KV cache. This is for the activations of a step.
_ENCODER_BYTES = 128 << 20
# An offloaded model gets what the others leave. If that is less of the budget than this, it runs alone with all of it.
_LEAST_OFFLOADED_SHARE = 0.25
_OFFLOADED_CACHE_SHARE = 0.2


@attrs.frozen
class MemoryShare:
    """What one model may take while it is loaded."""

    device: str
    budget: float
    """The bytes that all models on that device may take together."""
    bytes: float
    cache_mb: float | None
    memory_mb: float | None = None
    """Set only for an offloaded model, which keeps its weights and its KV cache within this."""
    weights: Mapping[Hashable, int] = attrs.Factory(dict)
    """The part of `bytes` that is for its own weights, and for its draft model's."""


def together(shares: Sequence[MemoryShare]) -> float:
    """The bytes that these take when all are loaded. Weights that several use count once."""
    weights = {model: size for share in shares for model, size in share.weights.items()}
    return sum(share.bytes - sum(share.weights.values()) for share in shares) + sum(weights.values())


def share_out(models: Sequence[ServedModel], memory_mb: float | None) -> dict[ServedModel, MemoryShare]:
    if len(models) == 1 and memory_mb is None:  # its backend sizes the cache
        return {models[0]: MemoryShare("", math.inf, 0, models[0].llm.settings.cache_mb)}
    by_device: dict[str, list[ServedModel]] = {}
    for model in models:
        settings = model.llm.settings
        device = "cpu" if settings.backend == "native" else devices.choose_device(settings.device)
        by_device.setdefault(device, []).append(model)
    shares: dict[ServedModel, MemoryShare] = {}
    for device, sharing in by_device.items():
        budget = int(_SHARE_OF_FREE * _free_memory(device) if memory_mb is None else memory_mb * 2**20)
        shares |= _share_one_device(sharing, device, budget, memory_mb is not None)
    return shares


def _share_one_device(
    models: Sequence[ServedModel], device: str, budget: int, is_strict: bool
) -> dict[ServedModel, MemoryShare]:
    resident = [each for each in models if not each.llm.settings.offload]
    weights = {model: size for each in resident for model, size in _weights(each, device).items()}
    spare = budget - sum(weights.values()) - _ENCODER_BYTES * sum(each.card.is_encoder for each in models)
    even_share = spare // max(1, sum(1 + _draft_caches(each) for each in models if not each.card.is_encoder))
    cache = max(_LEAST_CACHE_BYTES, min(even_share, _most_cache(device)))
    shares = {each: _share(each, device, budget, cache, is_strict) for each in resident}
    if offloaded := [each for each in models if each not in shares]:
        left = (budget - together(list(shares.values()))) / len(offloaded)
        room = left if left >= _LEAST_OFFLOADED_SHARE * budget else budget
        shares |= {each: _offloaded_share(each, device, budget, room) for each in offloaded}
    return {each: shares[each] for each in models}


def _share(model: ServedModel, device: str, budget: float, usual_cache: float, is_strict: bool) -> MemoryShare:
    parts, asked, processes = _weights(model, device), model.llm.settings.cache_mb, _processes(model, device)
    weights, caches = sum(parts.values()), processes + _draft_caches(model)
    usual_cache = int(usual_cache * caches / processes)
    if model.card.is_encoder:
        usual_cache, asked = _ENCODER_BYTES, None
    cache = min(usual_cache, budget - weights) if asked is None else int(asked * 2**20) * caches
    if cache > 0 and weights + cache <= budget:
        return MemoryShare(device, budget, weights + cache, cache / caches / 2**20, weights=parts)
    if is_strict:
        needed = math.ceil((weights + max(cache, 0)) / 2**20)
        message = f"{model.name} needs at least {needed} MB, and memory_mb is {budget / 2**20:g}."
        raise InvalidValueError(message, "memory_mb")
    return MemoryShare(device, budget, budget, asked)  # it is tried alone, and its backend says if it cannot fit


def _offloaded_share(model: ServedModel, device: str, budget: float, room: float) -> MemoryShare:
    """An offloaded model fits in any room, since it keeps in memory only as many weights as fit."""
    asked = model.llm.settings.cache_mb
    cache = min(_OFFLOADED_CACHE_SHARE * room, _most_cache(device)) if asked is None else asked * 2**20
    if cache > budget:
        message = f"{model.name} has a cache_mb of {asked:g}, and all models have {budget / 2**20:g} MB together."
        raise InvalidValueError(message, "cache_mb")
    for_draft = _draft_caches(model) * cache + (model.draft.card.weight_bytes if model.draft else 0)
    room = max(room, cache + for_draft)
    return MemoryShare(device, budget, room, cache / 2**20, (room - for_draft) / 2**20)


def _most_cache(device: str) -> float:
    return DEFAULT_CACHE_BYTES if device == "cpu" else math.inf


def _processes(model: ServedModel, device: str) -> int:
    """Counts the model's processes that use this device's memory. Each has a KV cache and a part of the weights."""
    settings = model.llm.settings
    return settings.tensor_parallel if device == "cpu" and not settings.is_started_apart else 1


def _draft_caches(model: ServedModel) -> float:
    return DRAFT_CACHE_SHARE if model.draft_name else 0


def _weights(model: ServedModel, device: str) -> dict[Hashable, int]:
    weights: dict[Hashable, int] = {model: _weight_bytes(model, device)}
    if draft := model.draft:
        weights[draft if model.shares_weights_with_draft(device) else (draft, model)] = _weight_bytes(draft, device)
    return weights


def _weight_bytes(model: ServedModel, device: str) -> int:
    return model.card.weight_bytes * _processes(model, device) // model.llm.settings.tensor_parallel


def _free_memory(device: str) -> int:
    if device == "cpu":
        return resources.available_memory()
    import torch

    return devices.free_memory(torch.device(device))


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Holds back the garbage collector during a load, which makes many objects and little garbage."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        # A full collection would walk all of Numba's and torch's objects, and stall every reply for half a second.
        gc.collect()
        gc.freeze()
        gc.set_threshold(*thresholds)


def release() -> None:
    """Gives the memory of closed models back to the system."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc needs it
        ctypes.CDLL(None).malloc_trim(0)
