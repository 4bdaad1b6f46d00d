"""What backends need to know of a stored model."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

Loaded = MutableMapping[Hashable, Any]
"""The weights that a server's backends hold, for another backend of the same model to use too."""


class StoredConfig(Protocol):
    """What is known of a model before its weights are fetched."""

    @property
    def config(self) -> Mapping[str, Any]: ...

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        """As transformers names it."""

    @property
    def quantisation(self) -> str | None:
        """Its name, if the model holds integers that the native backend can run."""


class StoredModel(StoredConfig, Protocol):
    path: Path

    @property
    def has_blocks(self) -> bool:
        """It holds a GGUF file's blocks, which transformers cannot read."""

    @property
    def names(self) -> list[str]: ...

    def tensor(self, name: str) -> torch.Tensor: ...

    def require_intact(self) -> None:
        """Refuses damaged weights. `tensor` does so by itself; call this before reading them from `path`."""
