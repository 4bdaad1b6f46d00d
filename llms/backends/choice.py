"""Picks the backend for a checkpoint: native wherever that is exact, and torch's for the rest."""

import logging
from collections.abc import Callable

from configs.errors import ModelError
from configs.settings import Settings
from llms.backends.base import Backend
from llms.backends.decoder import Decoder, NotNativeError, OwnCodeError
from llms.backends.native import precisions
from llms.backends.native.backend import NativeBackend
from llms.backends.pytorch import devices
from llms.backends.stored import StoredModel

logger = logging.getLogger("tabstop")


def choose_backend(model: StoredModel, read_decoder: Callable[[], Decoder], settings: Settings) -> Backend:
    native_only, config = settings.backend == "native", model.config
    if native_only and settings.device not in ("auto", "cpu"):
        raise ModelError(f"The native backend runs only on a CPU, not on {settings.device}.")
    device = "cpu" if native_only else devices.choose_device(settings.device)
    try:
        if model.quantization_config and not model.quantisation:
            raise NotNativeError("this kind of quantised checkpoint")
        if settings.trust_remote_code and "auto_map" in config:
            raise NotNativeError("a model's own code")
        decoder = read_decoder()
        if device == "cpu" and settings.backend != "torch":
            return NativeBackend(decoder, _native_precision(model, settings), settings)
    except (NotNativeError, OwnCodeError) as reason:
        if native_only or (isinstance(reason, OwnCodeError) and not settings.trust_remote_code):
            raise
        logger.info("%s Using torch.", reason)

    from llms.backends.pytorch.factory import create_torch_backend  # transformers takes seconds to import

    return create_torch_backend(model, device, settings)


def _native_precision(model: StoredModel, settings: Settings) -> precisions.Precision:
    if model.quantisation and not settings.precision:
        return precisions.as_stored(model.quantisation)
    # Format 1 of the store names a precision for a GGUF file, which it holds dequantised.
    return precisions.named(
        devices.choose_precision("cpu", settings.precision or model.config.get("tabstop_precision"))
    )
