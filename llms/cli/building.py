"""Builds a Bento that holds a model, from a checkout or from an installed copy."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from configs.errors import TabstopError
from llms.cli.launch import PROJECT, bentoml_command


def build(model_tag: str, variables: Mapping[str, str], packages: Sequence[str], base_image: str | None) -> str:
    """Returns the Bento's tag. `variables` become its default settings."""
    from llms.serving.packaging import requirements

    arguments = {"model": model_tag, "variables": dict(variables), "packages": [*requirements(), *packages]}
    with tempfile.TemporaryDirectory(prefix="tabstop-build-") as scratch:
        # A copy of tabstop alone, since an installed one has all of site-packages beside it.
        context = Path(scratch, "context")
        for package in ("configs", "llms"):
            shutil.copytree(PROJECT / package, context / package, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copyfile(PROJECT / "service.py", context / "service.py")
        (context / "bentofile.yaml").write_text("service: service:Tabstop\n")
        (argument_file := Path(scratch, "arguments.yaml")).write_text(
            json.dumps(arguments | {"base_image": base_image or ""})
        )
        command = bentoml_command("build", str(context), "--arg-file", str(argument_file), "--output", "tag")
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=context)
    if result.returncode:
        raise TabstopError("BentoML could not build the Bento; its reason is above.")
    return result.stdout.rpartition("__tag__:")[2].strip()
