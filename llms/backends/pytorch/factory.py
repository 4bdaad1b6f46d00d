"""Picks the torch backend that suits a model."""

import torch

from configs.settings import Settings
from llms.backends.base import Backend
from llms.backends.pytorch import devices, loading, offload
from llms.backends.pytorch.backend import DeviceModel
from llms.backends.pytorch.paged import paged_if_possible
from llms.backends.stored import Loaded, StoredModel


def create_torch_backend(stored: StoredModel, device: str, settings: Settings, loaded: Loaded) -> Backend:
    if settings.tensor_parallel > 1:
        from llms.backends.pytorch.parallel.leader import ParallelBackend  # not every build has torch.distributed

        return ParallelBackend(stored, device, settings)
    if settings.offload:
        return paged_if_possible(_offloaded(stored, device, settings, settings.offload), settings)
    precision = devices.choose_precision(device, settings.precision)
    key = (stored.path, device, precision, settings.threads, settings.trust_remote_code)
    if not ((model := loaded.get(key)) and model.add_user()):
        model = loaded[key] = _resident(stored, device, precision, settings)
    return paged_if_possible(model, settings)


def _resident(stored: StoredModel, device: str, precision: str, settings: Settings) -> DeviceModel:
    model = loading.load_model(stored, device, precision, settings, {"device_map": loading.device_map(device)})
    loading.require_on_device(getattr(model, "hf_device_map", None) or {}, device)
    if getattr(model.config, "rescale_every", 0) and device == "cpu":
        # RWKV divides some weights on its first run, which must happen before they are packed.
        model(torch.zeros(1, 1, dtype=torch.long))
    return DeviceModel(model, device, precision, settings)


def _offloaded(stored: StoredModel, device: str, settings: Settings, parent: str) -> DeviceModel:
    precision = devices.choose_precision(device, settings.precision, native_linears=False)
    folder = offload.own_folder(parent)
    try:
        model = loading.load_model(
            stored, device, precision, settings, offload.placement(folder.name, device, settings)
        )
        if getattr(model.config, "rescale_every", 0):
            # RWKV would divide some weights in place, and those that are read from disk would lose that.
            model.config.rescale_every = 0
        offload.report(model, device)
        return DeviceModel(model, device, precision, settings, on_close=folder.cleanup)
    except BaseException:
        folder.cleanup()
        raise
