"""Finds the model that a name stands for, and imports it if the store lacks it."""

import functools
import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path

import bentoml

from configs.errors import DownloadError, ModelError
from llms.store import bento, families, multimodal, pooling, room
from llms.store.checkpoint import NAMES, Checkpoint, Description, copy_small_file, read_json
from llms.store.gguf import choice
from llms.store.gguf.model import GGUFModel
from llms.store.hub import Hub
from llms.store.locations import Location, alias_like, is_local_model, locate
from llms.store.lora import MergedAdapter, base_name, is_adapter
from llms.store.sources import Folder, Sizes, Source, short_name
from llms.store.tokenizer_files import TOKENIZER_FILES, copy_tokenizer
from llms.store.weights import copy_weights, has_weights, weight_sizes

logger = logging.getLogger("tabstop")

Check = Callable[[Description, Sizes], None]


def names_of(stored: bentoml.Model, description: Description) -> list[str]:
    """What a model is called, and then what it was made from. Of a path, only the last part is about the model."""
    config = description.config
    names = (stored.info.labels.get("source", stored.tag.name), *config.get(NAMES, ()), config.get("_name_or_path"))
    return [Path(short_name(name)).name for name in names if isinstance(name, str)]


def _has_same_weights(newer: bentoml.Model, older: bentoml.Model) -> bool:
    """Compares some weights at 16 bits. A fine-tune or another quantisation changes nearly every matrix."""
    new, old = Checkpoint(Path(newer.path)), Checkpoint(Path(older.path))
    if set(new.names) != set(old.names):
        return False
    pairs = ((new.tensor(name).half(), old.tensor(name).half()) for name in sorted(old.names)[-32:])
    return all(a.shape == b.shape and a.allclose(b, rtol=1e-2, atol=1e-4) for a, b in pairs)


class Origin:
    """A hub id, a folder, a GGUF file or a store tag. A stored hub model needs no network, unless `refresh`."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        tokenizer: str | None = None,
        base_model: str | None = None,
        refresh: bool = False,
    ) -> None:
        self._name, self._revision, self._refresh = name, revision, refresh
        self._tokenizer_name, self._base_name = tokenizer, base_model

    @property
    def source_name(self) -> str:
        """The name of the model's source, as a stored model's label records it."""
        return self._files.name

    def describe(self) -> Description:
        if self._stored:
            return Checkpoint(Path(self._stored.path))
        self._require_config()
        described = Description(lambda name: (self._tokenizer if name in TOKENIZER_FILES else self._source).find(name))
        described.config.update(pooling.config_additions(self._source))
        return described

    def store(self, family: str, check: Check = lambda *_: None) -> bentoml.Model:
        """`check` may refuse the model before its weights are fetched."""
        if stored := self._stored:
            if not self._refresh:
                return stored
            if is_local_model(self._name) or not bento.find(self._name):
                return stored if bento.is_verified(stored) else self._replace(stored)
            if "tabstop_precision" in Checkpoint(Path(stored.path)).config:
                return self._upgraded(stored, family, check)
            return self._repaired(stored)
        source = self._source
        if not bento.whole(self._tag):
            check(self.describe(), sizes := weight_sizes(source))
            room.require_disk(sizes, bento.root())
        labels = {
            "family": family,
            "source": source.name,
            "revision": (self._location.source if self._is_on_hub else self._files).version,
            "ref": self._revision or "main",
        }
        return bento.check(bento.save(self._tag, labels | self._choices, self._write))

    def _replace(self, stored: bentoml.Model) -> bentoml.Model:
        room.require_disk(weight_sizes(self._source), bento.root())
        return bento.save(stored.tag, stored.info.labels, self._write, replace=True)

    @staticmethod
    def _repaired(stored: bentoml.Model) -> bentoml.Model:
        """Stores a model again from the source that its labels name, unless its digests show it to be intact."""
        labels = stored.info.labels
        if "source" not in labels or bento.is_verified(stored):
            return stored
        origin = Origin(labels["source"], labels.get("revision"), labels.get("tokenizer"), labels.get("base_model"))
        try:
            if origin._tag.version != stored.tag.version:
                raise ModelError(f"{labels['source']} has changed since; import that instead.")
            return origin._replace(stored)
        except ModelError as error:
            if bento.damaged_weights(stored):
                raise ModelError(f"The stored model {stored.tag} is damaged, and cannot be repaired. {error}") from None
            logger.warning("%s has no digests to check it by, and stays as it is. %s", stored.tag, error)
            return stored

    @staticmethod
    def _upgraded(stored: bentoml.Model, family: str, check: Check) -> bentoml.Model:
        """Format 1 held a GGUF file dequantised. Its integers can only be had from that file again."""
        labels, config = stored.info.labels, Checkpoint(Path(stored.path)).config
        if "source" not in labels:
            return stored
        revision = labels["ref"] if labels["ref"] != "main" else None
        origin = Origin(labels["source"], revision, labels.get("tokenizer"), labels.get("base_model"), refresh=True)
        try:
            is_alike = origin.describe().config.get("model_type") == config["model_type"]
            if not (is_alike and _has_same_weights(newer := origin.store(family, check), stored)):
                raise ModelError("Its source now holds another model.")
            if newer.tag == stored.tag:
                raise ModelError("Import the base of this LoRA first, and then the LoRA with that --base-model.")
        except ModelError as error:
            logger.warning("%s stays as it is. %s", stored.tag, error)
            return stored
        logger.warning("%s is now %s; `tabstop remove %s` frees its space.", stored.tag, newer.tag, stored.tag)
        return newer

    @property
    def _choices(self) -> dict[str, str]:
        """Labels for what the user put together with the source."""
        tokenizer = {"tokenizer": self._tokenizer.name} if self._tokenizer_name else {}
        return tokenizer | ({"base_model": self._base_name} if self._base_name else {})

    @functools.cached_property
    def _tag(self) -> bentoml.Tag:
        version = self._source.version
        if self._tokenizer_name:
            version = hashlib.sha256(f"{version} {self._tokenizer.version}".encode()).hexdigest()
        return bento.make_tag(self._source.title, version)

    @functools.cached_property
    def _files(self) -> Source:
        source, file, quantisation = self._location.source, self._location.gguf_file, self._location.quantisation
        try:
            if not (file or quantisation or (source.gguf_files and not has_weights(source))):
                return source
        except DownloadError as error:
            alias = alias_like(self._name)
            raise DownloadError(f"Did you mean {alias}? {error}") if alias else error from None
        file = file or choice.choose(source, quantisation)
        name = str(source.path / file) if isinstance(source, Folder) else self._name
        return GGUFModel(source, file, name, needs_tokenizer=not self._tokenizer_name)

    @functools.cached_property
    def _location(self) -> Location:
        return locate(self._name, self._revision)

    @property
    def _is_on_hub(self) -> bool:
        return isinstance(self._location.source, Hub)

    @functools.cached_property
    def _source(self) -> Source:
        if isinstance(self._files, GGUFModel) or not is_adapter(self._files):
            if self._base_name:
                raise ModelError(f"--base-model is for a LoRA, and {self._files.name} is not one.")
            return self._files
        base = self._base_name or base_name(self._files)
        try:
            stored = Origin(families.hub_id(base) or base).store(family="base of a LoRA")
        except ModelError as error:
            raise ModelError(
                f"{str(error).rstrip('.')}; that is the LoRA's base, which --base-model replaces."
            ) from None
        return MergedAdapter(self._files, bento.open_checkpoint(stored), stored)

    @functools.cached_property
    def _tokenizer(self) -> Source:
        return locate(self._tokenizer_name).source if self._tokenizer_name else self._source

    @functools.cached_property
    def _stored(self) -> bentoml.Model | None:
        if not is_local_model(self._name) and (tagged := bento.find(self._name)):
            return bento.check(tagged)
        if self._is_on_hub and not self._refresh:
            found = next((model for model in bento.stored_models() if self._is_import(model)), None)
        else:
            found = bento.whole(self._tag)
        return bento.check(found) if found else None

    def _is_import(self, model: bentoml.Model) -> bool:
        labels = model.info.labels
        return (
            "name" not in labels
            and labels["source"].lower() == self._name.lower()
            and (self._revision or "main") in (labels["ref"], labels["revision"])
            and {key: labels[key] for key in ("tokenizer", "base_model") if key in labels} == self._choices
            and not bento.damage(model)
        )

    def _require_config(self) -> None:
        if "config.json" not in self._source.files:
            raise ModelError(f"{self._source.name} is not a model: it has no config.json.")

    def _write(self, folder: Path) -> None:
        config = read_json(self._source.fetch("config.json"))
        # A model's own code is stored with it, and runs only if `trust_remote_code` is set when it loads.
        code = [name for name in self._source.files if name.endswith(".py") and "auto_map" in config]
        for name in ("config.json", "generation_config.json", "quantize_config.json", *code):
            if path := self._source.find(name):
                copy_small_file(path, folder / name)
        if (added := pooling.config_additions(self._source)) or multimodal.is_stored_apart(config):
            (folder / "config.json").write_text(json.dumps({**multimodal.text_config(config), **added}, indent=1))
        if added:
            pooling.copy_dense_layers(self._source, folder)
        copy_tokenizer(self._tokenizer, folder)
        copy_weights(self._source, folder)
