"""Where a step's tokens stand and which pages they read, as one array of integers that goes to the device at once."""

from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from llms.backends.base import Span

PAGE_SIZE = 16


@attrs.frozen
class StepIndex:
    """Views of that array. The first four have one number for each token."""

    ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    """Where its key and value go."""
    table_starts: torch.Tensor
    """Where its sequence's pages start in `tables`."""
    tiles: torch.Tensor
    """[tile][first token, count]: runs of up to `tile_tokens` tokens of one sequence. A spare one has no tokens."""
    tables: torch.Tensor
    tile_tokens: int

    @classmethod
    def view(cls, packed: torch.Tensor, tokens: int, tiles: int, tile_tokens: int) -> Self:
        by_token, by_tile, tables = packed.tensor_split([4 * tokens, 4 * tokens + 2 * tiles])
        ids, positions, slots, table_starts = by_token.view(4, tokens)
        return cls(ids, positions, slots, table_starts, by_tile.view(tiles, 2), tables, tile_tokens)


def count_tiles(spans: Sequence[Span], tile_tokens: int) -> int:
    return sum(-(-len(span.tokens) // tile_tokens) for span in spans)


def packed_size(tokens: int, tiles: int, pages: int) -> int:
    return 4 * tokens + 2 * tiles + pages


def pack(spans: Sequence[Span], tiles: int, tile_tokens: int) -> NDArray[np.int64]:
    """What `StepIndex.view` reads. `tiles` may be more than the spans need."""
    ids: list[int] = []
    positions: list[int] = []
    table_starts: list[int] = []
    runs: list[int] = []
    pages: list[int] = []
    for span in spans:
        count = len(span.tokens)
        for offset in range(0, count, tile_tokens):
            runs += (len(ids) + offset, min(tile_tokens, count - offset))
        ids += span.tokens
        positions += range(span.position, span.position + count)
        table_starts += [len(pages)] * count
        pages += span.pages[: -(-(span.position + count) // PAGE_SIZE)]
    runs += [0] * (2 * tiles - len(runs))
    tables, places, starts = (np.array(each, np.int64) for each in (pages, positions, table_starts))
    slots = tables[starts + places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
    return np.concatenate([ids, places, slots, starts, runs, tables], dtype=np.int64)
