"""Removes stored models, with their packed weights and their downloads."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import bentoml

from configs.errors import ModelError
from llms.backends.native.packed_cache import PackedCache
from llms.store import bento
from llms.store.gguf.choice import stem_of
from llms.store.names import stored_as


def find(name: str) -> list[bentoml.Model]:
    """Every version of that model, if it is safe to remove them."""
    if not (found := stored_as(name)):
        raise ModelError(f"The store has no model {name}; `tabstop models` lists what it has.")
    if len({each.info.labels.get("source", "").lower() for each in found}) > 1:
        choices = ", ".join(f"{each.tag} (from {each.info.labels.get('source')})" for each in found)
        raise ModelError(f"{name} could mean several models; name one of {choices}.")
    tags = {each.tag for each in found}
    if users := [str(each.tag) for each in bentoml.list() if any(model.tag in tags for model in each.info.all_models)]:
        raise ModelError(f"A Bento needs {name}; first run `bentoml delete {' '.join(users)}`.")
    return found


def remove(model: bentoml.Model, keep_download: bool) -> Iterator[str]:
    """Says what it has removed. A folder or a file of the user's own is never touched."""
    bento.delete(model)
    PackedCache(most_bytes=0).remove_orphans()
    yield f"Removed {model.info.labels.get('name', model.tag)}."
    download = _download_of(model)
    if download and not keep_download and download not in map(_download_of, bento.stored_models()):
        yield from _remove_download(*download)


def _download_of(model: bentoml.Model) -> tuple[str, str] | None:
    """The repository and the commit."""
    labels = model.info.labels
    source = labels.get("source", "/")
    return None if Path(source).is_absolute() else (source.partition(":")[0].lower(), labels.get("revision", ""))


def _remove_download(repository: str, commit: str) -> Iterator[str]:
    from huggingface_hub import constants, scan_cache_dir

    if not Path(constants.HF_HUB_CACHE).is_dir():
        return
    # Only this repository, since one that was renamed or copied has the same commits.
    whole = scan_cache_dir()
    own = (each for each in whole.repos if (each.repo_type, each.repo_id.lower()) == ("model", repository))
    cache = dataclasses.replace(whole, repos=frozenset(own))
    revisions = (each for repo in cache.repos for each in repo.revisions)
    if not (revision := next((each for each in revisions if each.commit_hash == commit), None)):
        return
    # Another program may have fetched other quantisations into the same place.
    if len({stem_of(each.file_name) for each in revision.files if each.file_name.endswith(".gguf")}) > 1:
        yield f"Kept {revision.snapshot_path}, which has other GGUF models too."
        return
    cache.delete_revisions(commit).execute()
    yield f"Removed its download from the hub's cache ({revision.size_on_disk_str})."
