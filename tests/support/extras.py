"""What `make test-full` installs. A test fails if something that it needs is missing."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import pytest

from tests.support import PROJECT

EXTRAS = PROJECT / ".venv-extras"
ADVICE = (
    "Install npm, micromamba and the packages in tests/system-packages.txt, and run `make test-full`. "
    "Only a test with the `full` mark finds what that installs."
)


def path(pattern: str) -> Path:
    return next(EXTRAS.glob(pattern), None) or pytest.fail(f"{EXTRAS / pattern} is missing. {ADVICE}", pytrace=False)


def package(name: str) -> Path:
    return path(f"lib/*/site-packages/{name}")


def program(*names: str) -> str:
    """Finds a program by any of its names, among the extras and then on PATH."""
    folders = (EXTRAS / "bin", EXTRAS / "tools" / "bin", EXTRAS / "agents" / "node_modules" / ".bin")
    searched = os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin"])
    found = next(filter(None, (shutil.which(name, path=searched) for name in names)), None)
    return found or pytest.fail(f"{names[0]} is missing. {ADVICE}", pytrace=False)


def without_network(*flags: str) -> list[str]:
    """Returns the start of a command that runs in a network namespace of its own. `flags` go to `unshare`."""
    unshare = [program("unshare"), "--map-root-user", "--net", *flags]
    if subprocess.run([*unshare, program("ip"), "link"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace")
    return unshare


def run(*command: object, **options: Any) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **{"cwd": PROJECT, **options})
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return str(result.stdout)


def run_script(name: str, *arguments: object) -> str:
    """Runs a file of tests/clients with the Python that has the clients' packages."""
    env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_DATASETS_OFFLINE": "1", "PYTHONPATH": str(PROJECT)}
    return run(path("bin/python"), PROJECT / "tests" / "clients" / name, *arguments, env=env)
