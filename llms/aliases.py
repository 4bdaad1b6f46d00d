"""Keeps released names working after they have moved."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

# From a released import path to the module that has its names now.
MOVED = {
    "llms.editor.layout": "llms.prompts.layout",
    "llms.engine.planning": "llms.prompts.prompt",
}


class MovedModules:
    """An importer for `sys.meta_path`. An old path gives the new module itself, and not a copy."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def also_called(**new_names: str) -> Callable[[Class], Class]:
    """Lets an attrs class's fields still be read and given under their released names."""

    def decorate(cls: Any) -> Any:
        initialise = cls.__init__

        @functools.wraps(initialise)
        def with_old_keywords(self: object, *arguments: Any, **keywords: Any) -> None:
            # The old name wins, because `attrs.evolve` passes the present value under the new one.
            renamed = {new: keywords.pop(old) for old, new in new_names.items() if old in keywords}
            initialise(self, *arguments, **keywords | renamed)

        cls.__init__ = with_old_keywords
        for old, new in new_names.items():
            setattr(cls, old, property(operator.attrgetter(new)))
        return cls

    return decorate
