"""Finds the families, so that adding one edits no list."""

import functools
import importlib
import importlib.metadata
import inspect
import pkgutil
import sys
from typing import Any

from configs.errors import InvalidValueError, ModelError

ENTRY_POINT = "tabstop.families"


@functools.cache
def built_in() -> tuple[Any, ...]:
    """Every class with a config of its own, in the files of `llms/`."""
    package = importlib.import_module("llms")
    names = (each.name for each in pkgutil.iter_modules(package.__path__) if not each.ispkg and each.name != "base")
    return tuple(
        member
        for module in (importlib.import_module(f"llms.{name}") for name in names)
        for _, member in inspect.getmembers(module, inspect.isclass)
        if member.__module__ == module.__name__ and "config" in vars(member)
    )


def all_families() -> list[Any]:
    """Every family, in the order in which they may claim a checkpoint: plugins first, a subclass before its base."""
    plugins = [_load(name) for name in _plugin_names(tuple(sys.path))]
    return plugins + sorted(built_in(), key=lambda family: (family.is_fallback, -len(family.__mro__)))


def by_name(name: str) -> Any:
    if ":" in name:
        return _load(name)
    known = {family.config.name: family for family in reversed(all_families())}
    if name not in known:
        raise InvalidValueError(
            f"family must be module:Class or one of {', '.join(sorted(known))}, not {name!r}.", "family"
        )
    return known[name]


def hub_id(alias: str) -> str | None:
    return next((family.config.models[alias] for family in all_families() if alias in family.config.models), None)


@functools.cache
def _plugin_names(_import_path: tuple[str, ...]) -> tuple[str, ...]:
    """Finding them reads the metadata of every installed package, so it is done once for an import path."""
    return tuple(point.value for point in importlib.metadata.entry_points(group=ENTRY_POINT))


def _load(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ModelError(f"The family {path} cannot be loaded: {error}.") from None
