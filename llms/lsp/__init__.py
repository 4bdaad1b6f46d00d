"""The language server. It is a client of the HTTP API, with an index of the workspace, and loads no model."""

import os
from pathlib import Path

# The method and the figures are in docs/evaluation.md.
DEFAULT_CONFIDENCE = 0.4


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "tabstop"
