"""Where a model's files come from."""

import abc
import functools
import hashlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

_SAMPLE_BYTES = 1 << 16
_HUB_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/[^/]+")


@attrs.frozen
class Sizes:
    """The sizes of a model's weights, in bytes."""

    to_download: int = 0
    to_store: int = 0


class Source(abc.ABC):
    name: str
    """A hub id or an absolute path."""

    @property
    @abc.abstractmethod
    def title(self) -> str:
        """What the stored model is named after."""

    @property
    @abc.abstractmethod
    def version(self) -> str:
        """Changes whenever the files do."""

    @property
    @abc.abstractmethod
    def files(self) -> list[str]:
        """The files at the source's top level."""

    @abc.abstractmethod
    def fetch(self, name: str) -> Path: ...

    @property
    def gguf_files(self) -> list[str]:
        """The GGUF files, also those in folders: a large model has a folder for each quantisation."""
        return []

    def read(self, name: str, start: int, count: int) -> bytes:
        """A part of a file."""
        with self.fetch(name).open("rb") as file:
            file.seek(start)
            return file.read(count)

    def sizes(self, name: str) -> Sizes:
        return Sizes(to_store=self.fetch(name).stat().st_size)

    def find(self, name: str) -> Path | None:
        return self.fetch(name) if self._has(name) else None

    def _has(self, name: str) -> bool:
        return name in self.files


class Folder(Source):
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.name = str(self.path)

    @property
    def title(self) -> str:
        return short_name(self.name).replace("/", "--")

    @functools.cached_property
    def version(self) -> str:
        # sentence-transformers keeps a model's pooling and dense layers in numbered folders.
        modules = sorted(filter(_may_matter, self.path.glob("[0-9]*_*/*"))) if "modules.json" in self.files else []
        return fingerprint([*(self.path / name for name in self.files), *modules])

    @functools.cached_property
    def files(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir() if path.is_file() and _may_matter(path))

    @property
    def gguf_files(self) -> list[str]:
        found = (*self.path.glob("*.gguf"), *self.path.glob("*/*.gguf"))
        return sorted(str(path.relative_to(self.path)) for path in found if path.is_file())

    def fetch(self, name: str) -> Path:
        return self.path / name

    def _has(self, name: str) -> bool:
        return (self.path / name).is_file()


def short_name(source: str) -> str:
    """The hub id, or the last part of a path. A folder of the hub's cache goes by its id, and not by its commit."""
    if snapshot := _HUB_SNAPSHOT.fullmatch(source):
        return snapshot[1].replace("--", "/")
    return Path(source).name if Path(source).is_absolute() else source


def _may_matter(path: Path) -> bool:
    """A log or a note beside the model is no reason to import it again."""
    endings = {".json", ".safetensors", ".bin", ".model", ".jinja", ".py"}
    return path.suffix in endings or path.name in {"merges.txt", "vocab.txt"}


def fingerprint(paths: list[Path]) -> str:
    """A hash of the files' places, sizes and times. Some systems reset times, so their ends are hashed too."""
    digest = hashlib.sha256()
    for path in paths:
        status = path.stat()
        digest.update(repr((str(path), status.st_size, status.st_mtime_ns)).encode())
        with path.open("rb") as file:
            digest.update(file.read(_SAMPLE_BYTES))
            file.seek(max(0, status.st_size - _SAMPLE_BYTES))
            digest.update(file.read())
    return digest.hexdigest()


class Converted(Source):
    """A source that computes its weights. Its small files are made on demand, in a temporary folder."""

    @abc.abstractmethod
    def write_files(self, folder: Path) -> None: ...

    @abc.abstractmethod
    def tensors(self) -> Iterator[tuple[str, Any]]: ...

    @abc.abstractmethod
    def weight_sizes(self) -> Sizes: ...

    @functools.cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        folder = tempfile.TemporaryDirectory(prefix="tabstop-")
        self.write_files(Path(folder.name))
        return folder

    @property
    def files(self) -> list[str]:
        return sorted(path.name for path in Path(self._folder.name).iterdir())

    def fetch(self, name: str) -> Path:
        return Path(self._folder.name, name)
