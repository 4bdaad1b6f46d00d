"""Rearranges attention heads while packing, so that the kernels know one layout and one rotary style.

Each head is padded to whole blocks, and has its rotary pairs side by side.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from llms.backends.decoder import DecoderShape, Norm, Rotary
from llms.backends.native.kernels.processor import LANES
from llms.backends.native.memory import Arena, padded
from llms.backends.native.packed import Order
from llms.backends.native.packing import padded_order


def rotated_order(shape: DecoderShape) -> Order:
    """Of one head's features. A score does not change when a query's and a key's are reordered alike."""
    order = np.arange(shape.head_size)
    if shape.rotary and not shape.rotary.interleaved:
        order[: shape.rotary.size] = order[: shape.rotary.size].reshape(2, -1).T.flatten()
    return order


def padded_rows(heads: int, features: Order) -> Order:
    """A projection's row for each output."""
    return padded_order(np.arange(heads * len(features)).reshape(heads, -1)[:, features]).ravel()


def unpadded_columns(shape: DecoderShape) -> Order:
    """Where the layer after attention finds its inputs."""
    return np.arange(shape.heads * padded(shape.head_size)).reshape(shape.heads, -1)[:, : shape.head_size].ravel()


def join_norms(shape: DecoderShape, query: Norm, key: Norm) -> Norm:
    """The gains of every query head and then every key head."""
    gains = torch.stack([query.weight] * shape.heads + [key.weight] * shape.key_heads)[:, rotated_order(shape)]
    return Norm(torch.nn.functional.pad(gains, (0, padded(shape.head_size) - shape.head_size)).flatten())


def rotary_table(arena: Arena, rotary: Rotary | None, positions: int) -> NDArray[np.float32]:
    """[position][block][cosines, signed sines][LANES]. Lanes past the rotary size are not rotated."""
    blocks = padded(rotary.size, LANES) // LANES if rotary else 0
    table = arena.zeros((positions, blocks, 2, LANES))
    if rotary:
        unrotated = (0, (blocks * LANES - rotary.size) // 2)
        frequencies = torch.nn.functional.pad(_frequencies(rotary), unrotated)
        amplitudes = np.pad(np.full(rotary.size // 2, rotary.amplitude, np.float32), unrotated, constant_values=1)
        angles = torch.outer(torch.arange(positions).float(), frequencies).reshape(positions, blocks, -1).numpy()
        cosines, sines = (turn(angles) * amplitudes.reshape(blocks, -1) for turn in (np.cos, np.sin))
        table[:, :, 0, 0::2] = table[:, :, 0, 1::2] = cosines
        table[:, :, 1, 0::2], table[:, :, 1, 1::2] = -sines, sines
    return table


def _frequencies(rotary: Rotary) -> torch.Tensor:
    """In float32, like the models' own code: they were trained with its rounding."""
    trained: torch.Tensor = 1.0 / rotary.base ** (torch.arange(0, rotary.size, 2).float() / rotary.size)
    scaled = trained / rotary.scaling_factor
    return trained.lerp(scaled, rotary.bands.scaled_share(trained, rotary.base)) if rotary.bands else scaled
