"""A repository on the Hugging Face hub. Downloads go through its own cache, which shows progress and resumes."""

import contextlib
import functools
import hashlib
import logging
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import tenacity

from configs.errors import DownloadError, ModelError
from llms.store import downloads
from llms.store.sources import Sizes, Source

logger = logging.getLogger("tabstop")

_ATTEMPTS, _FIRST_WAIT, _LONGEST_WAIT = 4, 0.5, 300
_WEIGHTS = (".safetensors", ".bin", ".gguf")


@attrs.frozen
class _Listing:
    commit: str
    sizes: dict[str, int]
    snapshot: Path | None = None
    """The cache's folder, if that stands in for a hub that is out of reach."""


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _may_pass(error: BaseException) -> bool:
    """A busy or failing hub, or a fault of the network. The hub's client reports its own as `OSError`s."""
    if (status := _status(error)) is not None:
        return status in (408, 429) or status >= 500
    return type(error).__module__.startswith("httpx")


def _seconds_to_wait(attempt: tenacity.RetryCallState) -> float:
    headers = getattr(getattr(attempt.outcome and attempt.outcome.exception(), "response", None), "headers", {})
    asked = re.fullmatch(r"(\d+)", headers.get("retry-after", "")) or re.search(
        r"\bt=(\d+)", headers.get("ratelimit", "")
    )
    return float(asked[1]) if asked else _FIRST_WAIT * 2.0 ** (attempt.attempt_number - 1)


_with_retries = tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    wait=_seconds_to_wait,
    stop=tenacity.stop_after_attempt(_ATTEMPTS) | tenacity.stop_before_delay(_LONGEST_WAIT),
    before_sleep=lambda attempt: logger.warning("The hub failed; asking again in %g s.", attempt.upcoming_sleep),
    reraise=True,
)


def _is_damaged(path: Path) -> bool:
    """In the cache, a large file is a link to one that is named by its SHA-256."""
    if not (path.is_symlink() and re.fullmatch(r"[0-9a-f]{64}", digest := path.readlink().name)):
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() != digest


class Hub(Source):
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision = name, revision
        self._fetched: dict[str, Path] = {}

    @property
    def title(self) -> str:
        return self.name.replace("/", "--")

    @property
    def version(self) -> str:
        return self._listing.commit

    @property
    def files(self) -> list[str]:
        return [name for name in self._listing.sizes if "/" not in name]

    @property
    def gguf_files(self) -> list[str]:
        return sorted(name for name in self._listing.sizes if name.endswith(".gguf"))

    def _has(self, name: str) -> bool:
        return name in self._listing.sizes

    def sizes(self, name: str) -> Sizes:
        size = self._listing.sizes[name]
        return Sizes(to_download=0 if self._is_cached(name) else size, to_store=size)

    def fetch(self, name: str) -> Path:
        if name not in self._fetched:
            if (snapshot := self._listing.snapshot) and _is_damaged(snapshot / name):
                raise DownloadError(
                    f"{snapshot / name} is damaged, and the hub is out of reach; import it when online."
                )
            self._fetched[name] = snapshot / name if snapshot else self._download(name)
        return self._fetched[name]

    def _download(self, name: str) -> Path:
        import huggingface_hub

        download = functools.partial(_with_retries(huggingface_hub.hf_hub_download), self.name, name)
        with self._explained():
            was_cached, started = self._is_cached(name), time.time()
            path = Path(download(revision=self.version))
            if path.stat().st_mtime < started and _is_damaged(path):  # what has just arrived need not be read again
                logger.warning("%s is damaged, so it is downloaded again.", path)
                download(revision=self.version, force_download=True)
        if not was_cached:
            downloads.record(path)
        return path

    def read(self, name: str, start: int, count: int) -> bytes:
        """Asks for that range alone. A mirror that cannot give ranges has the whole file fetched."""
        data = None
        if not self._is_cached(name):
            with self._explained():
                data = _with_retries(self._read_range)(name, start, count)
        return super().read(name, start, count) if data is None else data

    def _read_range(self, name: str, start: int, count: int) -> bytes | None:
        import huggingface_hub
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = huggingface_hub.hf_hub_url(self.name, name, revision=self.version)
        headers = build_hf_headers() | {"range": f"bytes={start}-{start + count - 1}"}
        with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=30) as response:
            if response.status_code == 416:  # past the file's end
                return b""
            if response.is_error:
                response.read()
                hf_raise_for_status(response)
            return response.read() if response.status_code == 206 else None

    def _is_cached(self, name: str) -> bool:
        import huggingface_hub

        return isinstance(huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.version), str)

    @functools.cached_property
    def _listing(self) -> _Listing:
        import huggingface_hub

        with self._explained():
            try:
                ask = _with_retries(huggingface_hub.model_info)
                info = ask(self.name, revision=self._revision, files_metadata=True, timeout=30)
            except Exception as error:
                is_offline = isinstance(error, huggingface_hub.errors.OfflineModeIsEnabled)
                if (is_offline or _may_pass(error)) and (cached := self._cached_listing()):
                    return cached
                raise
        return _Listing(info.sha or "unknown", {file.rfilename: file.size or 0 for file in info.siblings or ()})

    def _cached_listing(self) -> _Listing | None:
        import huggingface_hub

        try:
            repositories = huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE).repos
        except huggingface_hub.errors.CacheNotFound:
            return None
        own = (each for each in repositories if each.repo_type == "model" and each.repo_id.lower() == self.name.lower())
        usable = [revision for each in own for revision in each.revisions if self._is_usable(revision)]
        # A download by commit, as tabstop's are, leaves no note of the branch.
        best = max(usable, key=lambda revision: ("main" in revision.refs, revision.last_modified), default=None)
        if best is None:
            return None
        sizes = {file.file_path.relative_to(best.snapshot_path).as_posix(): file.size_on_disk for file in best.files}
        return _Listing(best.commit_hash, sizes, best.snapshot_path)

    def _is_usable(self, revision: Any) -> bool:
        has_weights = any(file.file_name.endswith(_WEIGHTS) for file in revision.files)
        return has_weights and self._revision in (None, revision.commit_hash, *revision.refs)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.HFValidationError:
            raise ModelError(f"{self.name!r} is not a folder, a stored model, an alias or a hub id.") from None
        except errors.LocalEntryNotFoundError as error:  # it wraps what went wrong with a file
            raise DownloadError(self._explanation(error.__cause__ or error)) from None
        except Exception as error:  # the hub's client lets its HTTP library's own errors through
            raise DownloadError(self._explanation(error)) from None

    def _explanation(self, error: BaseException) -> str:
        from huggingface_hub import errors

        status = _status(error)
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"{self.name} is not in the hub's cache, and HF_HUB_OFFLINE forbids downloading it."
        if isinstance(error, errors.GatedRepoError) or status == 403:
            return (
                f"{self.name} is gated: accept its terms and licence at https://huggingface.co/{self.name}, "
                "and set HF_TOKEN to a token that may read gated repositories."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self._revision!r}."
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"The hub has no model {self.name}; check the spelling, or set HF_TOKEN if it is private."
        if status is not None:
            advice = "try again later" if _may_pass(error) else "check the spelling and HF_TOKEN"
            asked = f"{self.name} at the revision {self._revision!r}" if self._revision else self.name
            return f"The hub refused {asked} with status {status}; {advice}."
        reason = getattr(error, "strerror", None) or type(error).__name__
        return f"{self.name} could not be downloaded ({reason}); check the network and the disk."
