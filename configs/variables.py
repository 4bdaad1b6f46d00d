"""Notices a `TABSTOP_*` variable that means nothing."""

import difflib
import logging
import os

import attrs

from configs import strict
from configs.generation import GenerationOptions
from configs.settings import Settings

logger = logging.getLogger("tabstop")

# Child processes inherit this, so that a server's worker does not repeat its supervisor's warnings.
_WARNED = "_TABSTOP_WARNED"
_PREFIX = strict.variable_name("")
_FIELDS = (*attrs.fields(Settings), *attrs.fields(GenerationOptions))
_KNOWN = [name.upper() for field in _FIELDS for name in strict.names_of(field)] + [
    "HOST",
    "PORT",
    "URL",
    "MODELS",
    "CONFIG",
]


def warn_of_unknown() -> None:
    """Names each once. Its value stays out of the log, since it may be a key."""
    for variable in [each for each in os.environ if each.upper().startswith(_PREFIX)]:
        name, warned = variable.removeprefix(_PREFIX), os.environ.get(_WARNED, "").split()
        if (name in _KNOWN and name != variable) or variable in warned:
            continue
        os.environ[_WARNED] = " ".join([*warned, variable])
        meant = difflib.get_close_matches(variable.upper().removeprefix(_PREFIX), _KNOWN, n=1)
        hint = f"; did you mean {strict.variable_name(meant[0])}?" if meant else "."
        logger.warning("%s is not one of tabstop's variables, and is ignored%s", variable, hint)
