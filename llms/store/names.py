"""What a stored model is called."""

import contextlib
import re
from pathlib import Path

import bentoml

from configs.errors import InvalidValueError, ModelError
from llms.store import bento, families
from llms.store.importing import Origin
from llms.store.locations import is_local_model
from llms.store.sources import short_name

_PART = r"[a-z0-9](?:[a-z0-9_.-]{0,61}[a-z0-9])?"
_NAME = re.compile(rf"({_PART})(?::({_PART}))?")


def public_name(stored: bentoml.Model) -> str:
    """The name that its user gave it, its hub id, or a path's last part: a client need not learn the server's paths."""
    labels = stored.info.labels
    return str(labels.get("name") or short_name(labels.get("source", stored.tag.name)))


def named_tag(name: str) -> tuple[str, str]:
    """The two parts of a tag. The second is empty unless the name has one, as Ollama's do."""
    if not (parts := _NAME.fullmatch(name)):
        message = "A name has lower-case letters, digits and _.- inside, and perhaps one colon, as in coder:1.5b."
        raise InvalidValueError(message, "name")
    if hub_id := families.hub_id(name):
        raise InvalidValueError(f"{name} is already an alias, of {hub_id}.", "name")
    if (taken := bento.get(parts[1])) and "name" not in taken.info.labels:
        raise InvalidValueError(f"The store has another model called {parts[1]}.", "name")
    return parts[1], "" if parts[2] in (None, "latest") else parts[2]


def give_name(stored: bentoml.Model, name: str) -> bentoml.Model:
    """Stores the same files under that name, as hard links. A model that had the name loses it."""
    title, version = named_tag(name)
    tag = bentoml.Tag(title, version or stored.tag.version)
    if tag == stored.tag:
        return stored

    def link(folder: Path) -> None:
        for path in Path(stored.path).iterdir():
            if path.name != "model.yaml":
                (folder / path.name).hardlink_to(path)

    labels = {**stored.info.labels, "name": f"{title}:{version}" if version else title}
    return bento.save(tag, labels, link, replace=True)


def stored_as(name: str) -> list[bentoml.Model]:
    """Every stored version of what `tabstop serve NAME` means. Its source need not exist any more."""
    ours = bento.stored_models()
    if not is_local_model(name) and not families.hub_id(name):
        title, _, version = name.removesuffix(":latest").partition(":")
        if tagged := [each for each in ours if each.tag.name == title and version in ("", each.tag.version)]:
            return tagged
    sources = {(families.hub_id(name) or name).lower(), str(Path(name).expanduser().resolve()).lower()}
    with contextlib.suppress(ModelError):
        sources |= {Origin(name).source_name.lower()} if is_local_model(name) else set()
    unnamed = (each for each in ours if "name" not in each.info.labels)
    return [each for each in unnamed if each.info.labels.get("source", "").lower() in sources]
