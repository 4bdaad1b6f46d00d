"""Removes stored models, with their packed weights and their downloads."""

from collections.abc import Iterator
from pathlib import Path

import bentoml

from configs.errors import ModelError
from llms.backends.native.packed_cache import PackedCache
from llms.store import bento
from llms.store.gguf.choice import stem_of
from llms.store.names import stored_as


def find(name: str) -> list[bentoml.Model]:
    if not (found := stored_as(name)):
        raise ModelError(f"The store has no model {name}; `tabstop models` lists what it has.")
    return found


def remove(model: bentoml.Model, keep_download: bool) -> Iterator[str]:
    """Says what it has removed. A folder or a file of the user's own is never touched."""
    bento.delete(model)
    PackedCache(most_bytes=0).remove_orphans()
    yield f"Removed {model.tag}."
    download = _download_of(model)
    if download and not keep_download and download not in map(_download_of, bento.stored_models()):
        yield from _remove_download(*download)


def _download_of(model: bentoml.Model) -> tuple[str, str] | None:
    """The repository and the commit."""
    labels = model.info.labels
    source = labels.get("source", "/")
    return None if Path(source).is_absolute() else (source.partition(":")[0].lower(), labels.get("revision", ""))


def _remove_download(repository: str, commit: str) -> Iterator[str]:
    import huggingface_hub

    if not Path(huggingface_hub.constants.HF_HUB_CACHE).is_dir():
        return
    cache = huggingface_hub.scan_cache_dir()
    revisions = (each for repo in cache.repos if repo.repo_id.lower() == repository for each in repo.revisions)
    if not (revision := next((each for each in revisions if each.commit_hash == commit), None)):
        return
    # Another program may have fetched other quantisations into the same place.
    if len({stem_of(each.file_name) for each in revision.files if each.file_name.endswith(".gguf")}) > 1:
        yield f"Kept {revision.snapshot_path}, which has other GGUF models too."
        return
    cache.delete_revisions(commit).execute()
    yield f"Removed its download from the hub's cache ({revision.size_on_disk_str})."
