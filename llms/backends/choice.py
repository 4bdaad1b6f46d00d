"""Picks the backend for a checkpoint: native wherever that is exact, and torch's for the rest."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from configs.errors import ModelError
from configs.settings import Settings
from llms.backends.base import Backend
from llms.backends.decoder import Decoder, NotNativeError, OwnCodeError
from llms.backends.native.backend import NativeBackend
from llms.backends.pytorch import devices

logger = logging.getLogger("tabstop")


def choose_backend(
    path: Path, config: Mapping[str, Any], read_decoder: Callable[[], Decoder], settings: Settings
) -> Backend:
    native_only = settings.backend == "native"
    if native_only and settings.device not in ("auto", "cpu"):
        raise ModelError(f"The native backend runs only on a CPU, not on {settings.device}.")
    device = "cpu" if native_only else devices.choose_device(settings.device)
    try:
        if config.get("quantization_config"):
            raise NotNativeError("quantised checkpoints")
        if settings.trust_remote_code and "auto_map" in config:
            raise NotNativeError("a model's own code")
        decoder = read_decoder()
    except (NotNativeError, OwnCodeError) as reason:
        if native_only or (isinstance(reason, OwnCodeError) and not settings.trust_remote_code):
            raise
        logger.info("%s Using torch.", reason)
    else:
        if device == "cpu" and settings.backend != "torch":
            precision = devices.choose_precision(device, settings.precision or config.get("tabstop_precision"))
            return NativeBackend(decoder, precision, settings)

    from llms.backends.pytorch.factory import create_torch_backend  # transformers takes seconds to import

    return create_torch_backend(path, config, device, settings)
