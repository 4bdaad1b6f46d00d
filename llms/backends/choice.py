"""Picks the backend for a checkpoint: native wherever that is exact, and torch's for the rest."""

import contextlib
import logging
from collections.abc import Callable

from configs.errors import InvalidValueError, ModelError
from configs.settings import Settings
from llms.backends.base import Backend, draft_settings
from llms.backends.decoder import Decoder, NotNativeError, OwnCodeError
from llms.backends.native import precisions
from llms.backends.native.backend import NativeBackend
from llms.backends.native.mtp import MTPBackend
from llms.backends.native.packed import PackedDecoder
from llms.backends.native.packed_cache import PackedCache
from llms.backends.pytorch import devices
from llms.backends.stored import Loaded, StoredConfig, StoredModel

logger = logging.getLogger("tabstop")

_MTP_ON_TORCH = "A draft_model of mtp needs the native backend, which runs on a CPU, and this model would use torch."


def choose_backend(
    model: StoredModel,
    read_decoder: Callable[[], Decoder],
    settings: Settings,
    family: str | None = None,
    loaded: Loaded | None = None,
) -> Backend:
    """`family` names one whose decoder depends on the stored model alone, so that its packed weights can be kept.

    Such a family's weights are also taken from `loaded`, or left there for other backends.
    """
    cache = PackedCache(int(settings.packed_cache_gb * 2**30))
    cache.remove_orphans()
    loaded = loaded if family and loaded is not None else {}
    native_only = settings.backend == "native"
    if native_only and settings.device not in ("auto", "cpu"):
        raise ModelError(f"The native backend runs only on a CPU, not on {settings.device}.")
    device = "cpu" if native_only else devices.choose_device(settings.device)
    try:
        require_native_checkpoint(model, settings)
        if device == "cpu" and settings.backend != "torch" and not settings.spread_by:
            return _create_native_backend(model, read_decoder, settings, cache, family, loaded)
        read_decoder()  # it refuses a checkpoint that torch would misread too
    except (NotNativeError, OwnCodeError) as reason:
        if native_only or (isinstance(reason, OwnCodeError) and not settings.trust_remote_code):
            raise
        logger.info("%s Using torch.", reason)

    if settings.wants_mtp:
        raise InvalidValueError(_MTP_ON_TORCH, "draft_model")

    from llms.backends.pytorch.factory import create_torch_backend  # transformers takes seconds to import

    return create_torch_backend(model, device, settings, loaded)


def require_native_checkpoint(model: StoredConfig, settings: Settings) -> None:
    """Raises `NotNativeError` for what the native backend cannot run in any family."""
    if (quantised := model.quantization_config) and not model.quantisation:
        raise NotNativeError(f"this kind of quantised checkpoint ({quantised.get('quant_method')})")
    if settings.trust_remote_code and "auto_map" in model.config:
        raise NotNativeError("a model's own code")


def require_mtp(model: StoredModel, read_decoder: Callable[[], Decoder], settings: Settings) -> None:
    """Refuses a model whose MTP head could run on no machine."""
    if settings.backend == "torch" or settings.spread_by or settings.device not in ("auto", "cpu"):
        raise InvalidValueError(_MTP_ON_TORCH, "draft_model")
    try:
        require_native_checkpoint(model, settings)
        _require_head(model, read_decoder())
    except NotNativeError:
        raise InvalidValueError(_MTP_ON_TORCH, "draft_model") from None


def _require_head(model: StoredModel, decoder: Decoder) -> None:
    if not decoder.mtp:
        message = f"A model of the type {model.config['model_type']!r} has no MTP head that tabstop can run."
        raise InvalidValueError(message, "draft_model")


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

        decoder = read_decoder()
        if settings.wants_mtp:
            _require_head(model, decoder)
        return pack_decoder(decoder, precision)

    variant = f"{family} with MTP" if settings.wants_mtp else str(family)
    if not (decoder := loaded.get(key := (model.path, variant, precision.name))):
        is_kept = family and settings.packed_cache_gb
        decoder = loaded[key] = cache.get(model.path, variant, precision.name, pack) if is_kept else pack()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback((backend := NativeBackend(decoder, precision, settings)).close)
        if decoder.mtp:
            backend.mtp = MTPBackend(backend, decoder, precision, draft_settings(settings, settings))
        on_failure.pop_all()
    return backend


def _native_precision(model: StoredModel, settings: Settings) -> precisions.Precision:
    if model.quantisation and not settings.precision:
        return precisions.as_stored(model.quantisation)
    # Format 1 of the store names a precision for a GGUF file, which it holds dequantised.
    return precisions.named(
        devices.choose_precision("cpu", settings.precision or model.config.get("tabstop_precision"))
    )
