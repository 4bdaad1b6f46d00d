"""BentoML's home folder, which holds the store."""

import os
from pathlib import Path

from configs.errors import ModelError


def require_home() -> None:
    """Makes the folders that BentoML makes when it is first used, where a failure would be a traceback."""
    home = Path(os.path.expandvars(os.environ.get("BENTOML_HOME", "~/bentoml"))).expanduser()
    try:
        for name in ("models", "bentos", "envs", "tmp"):
            (home / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(
            f"The model store cannot be made in {home} ({error.strerror}); set BENTOML_HOME to a folder that can be "
            "written."
        ) from None
