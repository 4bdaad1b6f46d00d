"""tabstop's models. Names are imported on first use, so that the command line starts quickly."""

import importlib.util
from pathlib import Path
from typing import Any

__version__ = "0.2.0"


def _require_own_configs() -> None:
    """`configs` is a common name, and a script's own folder comes first on the import path."""
    found = importlib.util.find_spec("configs")
    if found and found.origin and not Path(found.origin).with_name("strict.py").exists():
        raise ImportError(
            f"{found.origin} hides tabstop's package `configs`. Rename it, or keep its folder off the import path, "
            "as `python -P` does."
        )


_require_own_configs()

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
