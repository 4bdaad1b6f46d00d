"""What a stored model is called."""

from __future__ import annotations

import bentoml

from llms.store.sources import short_name


def public_name(stored: bentoml.Model) -> str:
    """The name that its user gave it, its hub id, or a path's last part: a client need not learn the server's paths."""
    labels = stored.info.labels
    return str(labels.get("name") or short_name(labels.get("source", stored.tag.name)))
