"""A Triton kernel for attention that reads the engine's pages where they lie, in prefill and decode alike.

A program takes one tile of a sequence's new tokens, with all the query heads that share one key head. It runs once
through their keys, with a softmax that is corrected as it goes. A step with few tiles would leave most of a GPU idle,
so then the keys are split among several programs, and a second kernel merges what they find.
"""

import torch
import triton
import triton.language as tl

from llms.backends.pytorch.indexes import PAGE_SIZE, StepIndex

ENOUGH_PROGRAMS = 1024
_MOST_SPLITS = 16
# A program's keys in one turn of its loop. They must fit in shared memory beside the values and the queries.
_KEY_BYTES = 16384
_NO_WINDOW = 2**30


# Or Triton would compile anew for each count and each address that is or is not a multiple of 16.
@triton.jit(do_not_specialize=["positions", "table_starts", "tiles", "tables", "window"])
def _attend_to_split(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    scale: tl.float32,
    window: tl.int32,
    KEY_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    tile, key_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_token, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1).to(tl.int32)
    if count == 0:
        return
    first_position = tl.load(positions + first_token).to(tl.int32)
    table = tables + tl.load(table_starts + first_token)

    lanes, features = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_SIZE)
    offsets = lanes // SHARE
    heads = ((first_token + offsets) * KEY_HEADS + key_head) * SHARE + lanes % SHARE
    is_query, is_feature = offsets < count, features < SIZE
    query_mask = is_query[:, None] & is_feature[None, :]
    query = tl.load(queries + heads[:, None] * SIZE + features[None, :], query_mask, 0.0)

    start, stop = tl.maximum(first_position - window + 1, 0), first_position + count
    split_length = tl.cdiv(stop - start, splits * BLOCK_KEYS) * BLOCK_KEYS
    low = start + split * split_length
    high = tl.minimum(low + split_length, stop)

    # Not minus infinity, which would give NaN for a query that sees none of these keys.
    highest = tl.full([BLOCK_QUERIES], -1e30, tl.float32)
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    mixed = tl.zeros([BLOCK_QUERIES, BLOCK_SIZE], tl.float32)
    for first_key in range(low, high, BLOCK_KEYS):
        places = first_key + tl.arange(0, BLOCK_KEYS)
        # A slot that has not been written may hold NaN, so it is never read.
        is_written = places < high
        slots = tl.load(table + places // PAGE, is_written, 0) * PAGE + places % PAGE
        addresses = (slots[:, None] * KEY_HEADS + key_head) * SIZE + features[None, :]
        key_mask = is_written[:, None] & is_feature[None, :]
        scores = tl.dot(query, tl.trans(tl.load(keys + addresses, key_mask, 0.0)), input_precision="ieee") * scale
        distance = (first_position + offsets)[:, None] - places[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))

        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_highest[:, None]), tl.exp(highest - new_highest)
        value = tl.load(values + addresses, key_mask, 0.0)
        mixed = mixed * fading[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total = total * fading + tl.sum(weights, 1)
        highest = new_highest

    total = tl.maximum(total, 1e-30)
    own = heads * splits + split
    tl.store(log_totals + own, highest + tl.log(total), is_query)
    result = (mixed / total[:, None]).to(parts.dtype.element_ty)
    tl.store(parts + own[:, None] * SIZE + features[None, :], result, query_mask)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    head, lanes, features = tl.program_id(0), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_SIZE)
    own, is_split, is_feature = head * splits + lanes, lanes < splits, features < SIZE
    logs = tl.load(log_totals + own, is_split, float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    found = tl.load(parts + own[:, None] * SIZE + features[None, :], is_split[:, None] & is_feature[None, :], 0.0)
    merged = tl.sum(found * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * SIZE + features, merged.to(out.dtype.element_ty), is_feature)


def _count_splits(programs: int) -> int:
    return max(1, min(_MOST_SPLITS, ENOUGH_PROGRAMS // programs))


def _constants(key_heads: int, share: int, size: int, dtype: torch.dtype, tile_tokens: int) -> dict[str, int]:
    """What the kernel is compiled for. `tl.dot` needs powers of two, from 16 up."""
    block_size = max(16, triton.next_power_of_2(size))
    return {
        "KEY_HEADS": key_heads,
        "SHARE": share,
        "SIZE": size,
        "PAGE": PAGE_SIZE,
        "BLOCK_QUERIES": max(16, triton.next_power_of_2(tile_tokens * share)),
        "BLOCK_KEYS": max(16, min(64, _KEY_BYTES // (block_size * dtype.itemsize))),
        "BLOCK_SIZE": block_size,
    }


def attend(
    queries: torch.Tensor, cache: torch.Tensor, index: StepIndex, scale: float, window: int | None
) -> torch.Tensor:
    """Takes and gives [token][head][feature]. `cache` already holds the step's own keys and values."""
    queries = queries.contiguous()
    (tokens, heads, size), key_heads = queries.shape, cache.shape[2]
    sizes = _constants(key_heads, heads // key_heads, size, cache.dtype, index.tile_tokens)
    splits = _count_splits(len(index.tiles) * key_heads)
    out = torch.empty_like(queries)
    parts = out if splits == 1 else queries.new_empty((tokens, heads, splits, size), dtype=torch.float32)
    log_totals = queries.new_empty((tokens, heads, splits), dtype=torch.float32)
    places = (index.positions, index.table_starts, index.tiles, index.tables)
    with torch.cuda.device_of(queries):  # Triton launches on the current device, wherever its tensors are
        _attend_to_split[len(index.tiles), key_heads, splits](
            queries, cache[0], cache[1], parts, log_totals, *places, scale, window or _NO_WINDOW, **sizes, num_stages=2
        )
        if splits > 1:
            _merge_splits[(tokens * heads,)](parts, log_totals, out, splits, size, _MOST_SPLITS, sizes["BLOCK_SIZE"])
    return out
