"""What a Bento of tabstop holds, and how its image is made."""

import importlib.metadata
import tomllib
from pathlib import Path
from typing import Any

import attrs
import bentoml
from packaging.requirements import Requirement
from packaging.version import Version

import llms

_PYPROJECT = Path(llms.__file__).parent.parent / "pyproject.toml"

IMAGE_VARIABLES = [
    {"name": "BENTOML_DO_NOT_TRACK", "value": "true"},
    # These two are build arguments of the image. An index of CUDA builds of torch makes it a GPU image.
    {"name": "UV_INDEX", "value": "https://download.pytorch.org/whl/cpu"},
    {"name": "UV_INDEX_STRATEGY", "value": "unsafe-best-match"},
]

# The image's entry point reads this file. With a read-only root, all that is written then goes to /tmp.
_USE_SCRATCH = (
    """echo '[ -w "$BENTOML_HOME" ] || export HOME=/tmp BENTOML_HOME=/tmp/bentoml' >> /app/.venv/bin/activate"""
)


class _ProductImage(bentoml.images.Image):
    def freeze(self, bento_fs: Path, *arguments: Any, **options: Any) -> Any:
        """Takes out what the patterns in bentofile.yaml matched by chance. BentoML has no other hook after its copy."""
        from llms.serving.product import product_files  # a server's supervisor has no use for the families

        source = bento_fs / "src"
        own = {source / path for path in product_files(source)}
        # In this order a folder comes after its files.
        for path in sorted((*source.glob("llms/**/*"), *source.glob("configs/**/*")), reverse=True):
            if path.is_dir() and not path.is_symlink():
                if not any(path.iterdir()):
                    path.rmdir()
            elif path not in own:
                path.unlink()
        return super().freeze(bento_fs, *arguments, **options)


@attrs.frozen
class BuildArguments:
    """Given with `--arg`, and kept by the Bento."""

    model: str = ""
    """The store tag of a model to hold."""
    draft_model: str = ""
    """That of its draft model, or `mtp`."""
    other_models: list[str] = attrs.Factory(list)
    """The tags of more. `variables` says how they are served."""
    variables: dict[str, str] = attrs.Factory(dict)
    packages: list[str] = attrs.Factory(list)
    base_image: str = ""

    def image(self) -> bentoml.images.Image:
        # Locking would choose a CUDA build of torch, and write the builder's package index into the Bento.
        image = _ProductImage(base_image=self.base_image, lock_python_packages=False)
        return image.python_packages(*self.packages or requirements() or ["bentoml"]).run(_USE_SCRATCH)


def requirements() -> list[str]:
    """tabstop's dependencies, at the versions that are installed here. Empty inside a Bento, which has its own list."""
    project = tomllib.loads(_PYPROJECT.read_text()).get("project", {}) if _PYPROJECT.exists() else {}
    try:
        declared = (
            project["dependencies"] if project.get("name") == "tabstop" else importlib.metadata.requires("tabstop")
        )
    except importlib.metadata.PackageNotFoundError:
        return []
    needed = (each for each in map(Requirement, declared or ()) if not each.marker or each.marker.evaluate())
    return list(map(_pinned, needed))


def _pinned(requirement: Requirement) -> str:
    try:
        # The public version, without a local part such as torch's +cpu.
        return f"{requirement.name}=={Version(importlib.metadata.version(requirement.name)).public}"
    except importlib.metadata.PackageNotFoundError:
        return str(requirement)
