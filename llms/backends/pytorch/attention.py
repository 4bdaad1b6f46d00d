"""One attention function over the engine's pages, for every model that uses transformers' attention interface.

A step's tokens go through the model as one long row. This function tells the sequences apart again.
"""

import abc
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import transformers

from llms.backends.base import Span
from llms.backends.pytorch.indexes import PAGE_SIZE

NAME = "tabstop_paged"

# Arguments with which a model changes attention in ways that this function does not.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi", "head_mask")


class NotPageableError(Exception):
    pass


class Pages:
    """Keys and values as [keys, values][slot][head][feature], for each attention layer in the order of their calls."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.layers: list[torch.Tensor] = []

    def layer(self, index: int, keys: torch.Tensor) -> torch.Tensor:
        if index == len(self.layers):
            self.layers.append(keys.new_empty(2, self.count * PAGE_SIZE, *keys.shape[1:]))
        return self.layers[index]

    def copy(self, source: int, target: int) -> None:
        for layer in self.layers:
            pages = layer.view(2, self.count, -1)
            pages[:, target] = pages[:, source]


@attrs.frozen
class AttentionShape:
    """All that tells one layer's attention from another's."""

    heads: int
    key_heads: int
    size: int
    window: int | None
    dtype: torch.dtype
    device: torch.device


class Batch(abc.ABC):
    """What one step's attention layers share."""

    def __init__(self, pages: Pages) -> None:
        self.pages = pages
        self.shapes: list[AttentionShape] = []
        """Those of the layers that have run so far."""

    @abc.abstractmethod
    def new_slots(self, device: torch.device) -> torch.Tensor:
        """Where each token's key and value go."""

    @abc.abstractmethod
    def attend(self, queries: torch.Tensor, cache: torch.Tensor, scale: float, window: int | None) -> torch.Tensor:
        """Takes and gives [token][head][feature]."""


def positions_of(spans: Sequence[Span]) -> list[int]:
    return [position for span in spans for position in range(span.position, span.position + len(span.tokens))]


def paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    batch: Batch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1][head][token][feature], and gives [1][token][head][feature]."""
    if (
        attention_mask is not None
        or key.shape != value.shape
        or any(others.get(name) is not None for name in _UNSUPPORTED)
    ):
        raise NotPageableError
    queries, keys, values = (each[0].transpose(0, 1) for each in (query, key, value))
    cache, (_, heads, size) = batch.pages.layer(len(batch.shapes), values), queries.shape
    batch.shapes.append(AttentionShape(heads, keys.shape[1], size, sliding_window, cache.dtype, cache.device))
    new_slots = batch.new_slots(cache.device)
    cache[0, new_slots], cache[1, new_slots] = keys.to(cache.dtype), values
    scale = size**-0.5 if scaling is None else float(scaling)
    return batch.attend(queries.to(cache.dtype), cache, scale, sliding_window)[None], None


transformers.AttentionInterface.register(NAME, paged_attention)
