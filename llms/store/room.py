"""Checks that there is room for a model, before its weights are fetched."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from configs.errors import ModelError
from configs.settings import Settings
from llms.backends import resources
from llms.store.sources import Sizes

logger = logging.getLogger("tabstop")

_BYTES_PER_WEIGHT = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1.06}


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


def warn_of_memory(sizes: Sizes, config: Mapping[str, Any], settings: Settings) -> None:
    """Only a warning, since a model may be imported for another machine."""
    precision = settings.precision or config.get("tabstop_precision", "float16")
    stored_as = config.get("dtype") or config.get("torch_dtype") or "float32"
    ratio = (
        1 if config.get("quantization_config") else _BYTES_PER_WEIGHT[precision] / _BYTES_PER_WEIGHT.get(stored_as, 2)
    )
    try:
        resources.require_memory(int(sizes.to_store * ratio), precision)
    except ModelError as error:
        from llms.backends.pytorch.devices import choose_device

        if settings.device == "cpu" or (settings.device == "auto" and choose_device("auto") == "cpu"):
            logger.warning("%s", error)
