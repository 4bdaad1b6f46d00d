"""Where a model's files come from."""

import abc
import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from configs.errors import DownloadError, ModelError

_SAMPLE_BYTES = 1 << 16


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
        """Those at the top level."""

    @abc.abstractmethod
    def fetch(self, name: str) -> Path: ...

    def tensors(self) -> Iterator[tuple[str, Any]] | None:
        """The weights, for a source that computes them and has no files of them to copy."""
        return None

    def find(self, name: str) -> Path | None:
        return self.fetch(name) if name in self.files else None


class Folder(Source):
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.name = str(self.path)

    @property
    def title(self) -> str:
        return self.path.name

    @functools.cached_property
    def version(self) -> str:
        return fingerprint([self.path / name for name in self.files])

    @functools.cached_property
    def files(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir() if path.is_file() and _may_matter(path))

    def fetch(self, name: str) -> Path:
        return self.path / name


def _may_matter(path: Path) -> bool:
    """A log or a note beside the model is no reason to import it again."""
    return path.suffix in {".json", ".safetensors", ".bin", ".model", ".jinja", ".py"} or path.name in {
        "merges.txt",
        "vocab.txt",
    }


def fingerprint(paths: list[Path]) -> str:
    """Of the files' places, sizes and times. Some systems reset times, so their first and last bytes count too."""
    digest = hashlib.sha256()
    for path in paths:
        status = path.stat()
        digest.update(repr((str(path), status.st_size, status.st_mtime_ns)).encode())
        with path.open("rb") as file:
            digest.update(file.read(_SAMPLE_BYTES))
            file.seek(max(0, status.st_size - _SAMPLE_BYTES))
            digest.update(file.read())
    return digest.hexdigest()


class Hub(Source):
    """Downloads go through the hub's own cache, which shows progress and resumes."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision = name, revision

    @property
    def title(self) -> str:
        return self.name.replace("/", "--")

    @property
    def version(self) -> str:
        return self._listing[0]

    @property
    def files(self) -> list[str]:
        return self._listing[1]

    @functools.cached_property
    def _listing(self) -> tuple[str, list[str]]:
        import huggingface_hub

        with self._explained():
            info = huggingface_hub.model_info(self.name, revision=self._revision, timeout=30)
        return info.sha or "unknown", [file.rfilename for file in info.siblings or () if "/" not in file.rfilename]

    def fetch(self, name: str) -> Path:
        import huggingface_hub

        commit = self.version
        with self._explained():
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=commit))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.HFValidationError:
            raise ModelError(f"{self.name!r} is not a folder, a stored model, an alias or a hub id.") from None
        except errors.GatedRepoError:
            raise DownloadError(
                f"{self.name} is gated: accept its terms at https://huggingface.co/{self.name} and set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise DownloadError(f"{self.name} has no revision {self._revision!r}.") from None
        except errors.RepositoryNotFoundError:
            raise DownloadError(
                f"The hub has no model {self.name}; check the spelling, or set HF_TOKEN if it is private."
            ) from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            advice = "check the spelling and HF_TOKEN" if status < 500 and status != 429 else "try again later"
            asked = f"{self.name} at the revision {self._revision!r}" if self._revision else self.name
            raise DownloadError(f"The hub refused {asked} with status {status}; {advice}.") from None
        except Exception as error:  # the hub's client lets its HTTP library's own errors through
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise DownloadError(
                f"{self.name} could not be downloaded ({reason}); check the network and the disk."
            ) from None


class Converted(Source):
    """A source whose small files are made on demand, in a temporary folder."""

    @abc.abstractmethod
    def write_files(self, folder: Path) -> None: ...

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


def open_source(name: str, revision: str | None = None) -> Source:
    path = Path(name).expanduser()
    if path.is_dir():
        return Folder(path)
    if path.is_file():
        raise ModelError(f"{name} is not a GGUF file; name the folder that holds config.json.")
    if name.startswith((".", "/", "~")):
        raise ModelError(f"There is no folder {name}.")
    return Hub(name, revision)
