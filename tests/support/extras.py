"""What `tests/install-extras` brings for `make test-full`."""

import os
import shutil
import subprocess
from typing import Any

import pytest

from tests.support import PROJECT

EXTRAS = PROJECT / ".venv-extras"


def program(name: str) -> str:
    folders = (EXTRAS / "bin", EXTRAS / "tools" / "bin", EXTRAS / "agents" / "node_modules" / ".bin")
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or pytest.skip(f"needs {name}")


def run(*command: object, **options: Any) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **{"cwd": PROJECT, **options})
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return str(result.stdout)


def run_script(name: str, *arguments: object) -> str:
    """Runs a file of tests/clients with the Python that has the clients' packages."""
    if not EXTRAS.exists():
        pytest.skip("needs tests/install-extras")
    env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_DATASETS_OFFLINE": "1", "PYTHONPATH": str(PROJECT)}
    return run(EXTRAS / "bin" / "python", PROJECT / "tests" / "clients" / name, *arguments, env=env)
