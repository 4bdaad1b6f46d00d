"""Finds the model that a name stands for, and imports it if the store lacks it."""

import functools
import hashlib
import shutil
from pathlib import Path

import bentoml

from configs.errors import ModelError
from llms.store import bento
from llms.store.checkpoint import Checkpoint, Description
from llms.store.sources import Hub, Source, open_source
from llms.store.tokenizer_files import TOKENIZER_FILES, copy_tokenizer
from llms.store.weights import copy_weights, weight_files


class Origin:
    """A hub id, a folder or a store tag. A hub model that is already stored needs no network, unless `refresh`."""

    def __init__(
        self, name: str, revision: str | None = None, tokenizer: str | None = None, refresh: bool = False
    ) -> None:
        self._name, self._revision, self._tokenizer_name, self._refresh = name, revision, tokenizer, refresh

    def describe(self) -> Description:
        if self._stored:
            return Checkpoint(Path(self._stored.path))
        self._require_config()
        return Description(lambda name: (self._tokenizer if name in TOKENIZER_FILES else self._source).find(name))

    def store(self, family: str) -> bentoml.Model:
        if self._stored:
            return self._stored
        self._require_config()
        source, version = self._source, self._source.version
        labels = {"family": family, "source": source.name, "revision": version, "ref": self._revision or "main"}
        if self._tokenizer_name:
            labels["tokenizer"] = self._tokenizer.name
            version = hashlib.sha256(f"{version} {self._tokenizer.version}".encode()).hexdigest()
        return bento.check(bento.save(bento.make_tag(source.title, version), labels, self._write))

    @functools.cached_property
    def _source(self) -> Source:
        return open_source(self._name, self._revision)

    @functools.cached_property
    def _tokenizer(self) -> Source:
        return open_source(self._tokenizer_name) if self._tokenizer_name else self._source

    @functools.cached_property
    def _stored(self) -> bentoml.Model | None:
        if not Path(self._name, "config.json").exists() and (tagged := bento.get(self._name)):
            return bento.check(tagged)
        if ":" in self._name and not Path(self._name).exists():
            raise ModelError(f"The store has no model {self._name}; `tabstop models` lists what it has.")
        if self._refresh or not isinstance(self._source, Hub):
            return None
        found = next((model for model in bento.stored_models() if self._is_import(model)), None)
        return bento.check(found) if found else None

    def _is_import(self, model: bentoml.Model) -> bool:
        labels = model.info.labels
        return (
            labels["source"].lower() == self._name.lower()
            and (self._revision or "main") in (labels["ref"], labels["revision"])
            and labels.get("tokenizer") == (self._tokenizer.name if self._tokenizer_name else None)
            and not bento.damage(model)
        )

    def _require_config(self) -> None:
        if "config.json" not in self._source.files:
            raise ModelError(f"{self._source.name} is not a model: it has no config.json.")

    def _write(self, folder: Path) -> None:
        weight_files(self._source)  # the cheap checks come before the long download
        for name in ("config.json", "generation_config.json"):
            if path := self._source.find(name):
                shutil.copyfile(path, folder / name)
        copy_tokenizer(self._tokenizer, folder)
        copy_weights(self._source, folder)
