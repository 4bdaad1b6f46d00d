"""Starts BentoML's server on tabstop's service, from any folder."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import attrs

import llms
from configs import strict
from configs.settings import Settings

PROJECT = Path(llms.__file__).parent.parent


def serve(host: str, port: int, given: dict[str, Any]) -> NoReturn:
    environment = os.environ | {"BENTOML_DO_NOT_TRACK": "true"} | as_variables(Settings.from_environment(**given))
    # -P keeps the user's folder off the import path, where a file such as click.py would be run.
    command = [sys.executable, "-P", "-m", "bentoml", "serve", "service:Tabstop", "--working-dir", str(PROJECT)]
    address = ["--host", "127.0.0.1" if host == "localhost" else host, "--port", str(port)]
    os.execve(sys.executable, [*command, *address], environment)


def as_variables(settings: Settings) -> dict[str, str]:
    variables = {}
    for field in attrs.fields(Settings):
        value = getattr(settings, field.name)
        if value is None:
            continue
        # The server runs in another folder.
        if field.metadata.get("path") and (value.startswith((".", "~")) or os.path.exists(value)):
            value = os.path.abspath(os.path.expanduser(value))
        variables[strict.variable_name(field.name)] = value if isinstance(value, str) else json.dumps(value)
    return variables
