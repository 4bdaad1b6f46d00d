"""Picks the backend for a checkpoint: native wherever that is exact, and torch's for the rest."""

import logging
from collections.abc import Callable, Hashable, MutableMapping

from configs.errors import ModelError
from configs.settings import Settings
from llms.backends.base import Backend
from llms.backends.decoder import Decoder, NotNativeError, OwnCodeError
from llms.backends.native import precisions
from llms.backends.native.backend import NativeBackend
from llms.backends.native.packed import PackedDecoder
from llms.backends.native.packed_cache import PackedCache
from llms.backends.pytorch import devices
from llms.backends.stored import StoredModel

logger = logging.getLogger("tabstop")

Loaded = MutableMapping[Hashable, PackedDecoder]


def choose_backend(
    model: StoredModel,
    read_decoder: Callable[[], Decoder],
    settings: Settings,
    family: str | None = None,
    loaded: Loaded | None = None,
) -> Backend:
    """`family` names one whose decoder depends on the stored model alone, so that its packed weights can be kept.

    Those are also taken from `loaded`, or left there for other backends.
    """
    cache = PackedCache(int(settings.packed_cache_gb * 2**30))
    cache.remove_orphans()
    native_only, config = settings.backend == "native", model.config
    if native_only and settings.device not in ("auto", "cpu"):
        raise ModelError(f"The native backend runs only on a CPU, not on {settings.device}.")
    device = "cpu" if native_only else devices.choose_device(settings.device)
    try:
        if model.quantization_config and not model.quantisation:
            raise NotNativeError("this kind of quantised checkpoint")
        if settings.trust_remote_code and "auto_map" in config:
            raise NotNativeError("a model's own code")
        if device == "cpu" and settings.backend != "torch" and not settings.spread_by:
            return _create_native_backend(
                model, read_decoder, settings, cache, family, {} if loaded is None else loaded
            )
        read_decoder()  # it refuses a checkpoint that torch would misread too
    except (NotNativeError, OwnCodeError) as reason:
        if native_only or (isinstance(reason, OwnCodeError) and not settings.trust_remote_code):
            raise
        logger.info("%s Using torch.", reason)

    from llms.backends.pytorch.factory import create_torch_backend  # transformers takes seconds to import

    return create_torch_backend(model, device, settings)


def _create_native_backend(
    model: StoredModel,
    read_decoder: Callable[[], Decoder],
    settings: Settings,
    cache: PackedCache,
    family: str | None,
    loaded: Loaded,
) -> Backend:
    precision = _native_precision(model, settings)

    def pack() -> PackedDecoder:
        from llms.backends.native.packer import pack_decoder  # it imports torch, which takes seconds

        return pack_decoder(read_decoder(), precision)

    if not family:
        return NativeBackend(pack(), precision, settings)
    key = (model.path, family, precision.name)
    if (decoder := loaded.get(key)) is None:
        decoder = cache.get(model.path, family, precision.name, pack) if settings.packed_cache_gb else pack()
        loaded[key] = decoder
    return NativeBackend(decoder, precision, settings)


def _native_precision(model: StoredModel, settings: Settings) -> precisions.Precision:
    if model.quantisation and not settings.precision:
        return precisions.as_stored(model.quantisation)
    # Format 1 of the store names a precision for a GGUF file, which it holds dequantised.
    return precisions.named(
        devices.choose_precision("cpu", settings.precision or model.config.get("tabstop_precision"))
    )
