"""tabstop's models. Names are imported on first use, so that the command line starts quickly."""

import importlib
import sys
from typing import Any

from llms.aliases import MovedModules

__version__ = "0.1.0"

sys.meta_path.append(MovedModules())

_MACHINERY = {
    "LLM": "llms.base",
    "Event": "llms.engine.task",
    "Token": "llms.engine.task",
    "Usage": "llms.engine.task",
    "TextFilter": "llms.text.filters",
}


def __getattr__(name: str) -> Any:
    if name in _MACHINERY:
        return getattr(importlib.import_module(_MACHINERY[name]), name)
    if name[:1].isupper():
        for family in importlib.import_module("llms.store.families").built_in():
            if family.__name__ == name:
                return family
    raise AttributeError(f"module 'llms' has no attribute {name!r}")
