"""Where packed weights lie in the user's cache. It imports no kernels, so that a server's supervisor can use it."""

import contextlib
import os
from pathlib import Path

from llms.backends import resources

# An entry is a folder with the weights, and a link to the stored model whose deletion also ends the entry.
WEIGHTS, MODEL = "weights", "model"


def root() -> Path:
    return resources.cache_folder() / "packed"


def read_ahead(model: Path) -> None:
    """Reads the model's most recently used entry into the system's file cache, while a start imports its code."""
    with contextlib.suppress(OSError):
        own = [link.parent for link in root().glob(f"*/{MODEL}") if link.readlink() == model]
        if entry := max(own, key=os.path.getmtime, default=None):
            buffer = bytearray(8 << 20)
            with (entry / WEIGHTS).open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
