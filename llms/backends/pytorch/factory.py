"""Picks the torch backend that suits a model."""

import torch

from configs.settings import Settings
from llms.backends.base import Backend
from llms.backends.pytorch import devices, loading
from llms.backends.pytorch.attention import NotPageableError
from llms.backends.pytorch.backend import DeviceModel
from llms.backends.pytorch.paged import PagedBackend
from llms.backends.pytorch.stateful import StatefulBackend
from llms.backends.stored import StoredModel


def create_torch_backend(stored: StoredModel, device: str, settings: Settings) -> Backend:
    precision = devices.choose_precision(device, settings.precision)
    model = loading.load_model(stored, device, precision, settings.trust_remote_code)
    if getattr(model.config, "rescale_every", 0) and device == "cpu":
        # RWKV divides some weights on its first run, which must happen before they are packed.
        model(torch.zeros(1, 1, dtype=torch.long))
    device_model = DeviceModel(model, device, precision, settings)
    try:
        return PagedBackend(device_model, settings)
    except NotPageableError:
        return StatefulBackend(device_model, settings)
    except BaseException:
        device_model.close()
        raise
