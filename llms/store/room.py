"""Checks that there is room for a model, before its weights are fetched."""

import logging
import shutil
from pathlib import Path

from rich.filesize import decimal

from configs.errors import ModelError
from configs.settings import Settings
from llms.backends import resources
from llms.store.checkpoint import Description
from llms.store.sources import Sizes

logger = logging.getLogger("tabstop")

_BYTES_PER_WEIGHT = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1.06, "int4": 0.65}


def require_disk(sizes: Sizes, store: Path) -> None:
    needs = {store: sizes.to_store}
    if sizes.to_download:
        from huggingface_hub import constants

        cache = Path(constants.HF_HUB_CACHE).absolute()
        cache = next(folder for folder in (cache, *cache.parents) if folder.exists())
        place = store if cache.stat().st_dev == store.stat().st_dev else cache
        needs[place] = needs.get(place, 0) + sizes.to_download
    for folder, needed in needs.items():
        if needed > (free := shutil.disk_usage(folder).free):
            raise ModelError(
                f"This model needs {decimal(needed)} on the disk that holds {folder}, which has {decimal(free)} free; "
                "BENTOML_HOME moves the store, and HF_HOME the downloads."
            )


def loaded_size(stored_bytes: int, description: Description, settings: Settings) -> tuple[int, str]:
    """About how many bytes the weights take in memory, and at which precision."""
    if description.quantisation or description.quantization_config:
        return stored_bytes, description.quantisation or "its own precision"
    config = description.config
    precision, stored_as = settings.precision or "float16", config.get("dtype") or config.get("torch_dtype")
    if (description.is_encoder or (settings.spread_by and not settings.precision)) and _runs_on_cpu(settings):
        precision = "float32"
    ratio = _BYTES_PER_WEIGHT[precision] / _BYTES_PER_WEIGHT.get(stored_as or "float32", 2)
    return int(stored_bytes * ratio), precision


def warn_of_memory(sizes: Sizes, description: Description, settings: Settings) -> None:
    """Warns if the model may not fit in memory. It is no error, since it may be imported for another machine."""
    try:
        resources.require_memory(*loaded_size(sizes.to_store, description, settings))
    except ModelError as error:
        if _runs_on_cpu(settings) and not (settings.offload or settings.is_started_apart):
            logger.warning("%s", error)


def _runs_on_cpu(settings: Settings) -> bool:
    from llms.backends.pytorch.devices import choose_device

    return settings.device == "cpu" or (settings.device == "auto" and choose_device("auto") == "cpu")
