"""Rearranges attention heads while packing, so that the kernels know one layout and one rotary style.

Each head is padded to whole blocks, and has its rotary pairs side by side.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from llms.backends.decoder import DecoderShape, Norm, Rotary
from llms.backends.native.memory import padded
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


def rotary_frequencies(rotary: Rotary | None) -> NDArray[np.float32]:
    """In float32, like the models' own code: they were trained with its rounding."""
    if rotary is None:
        return np.empty(0, np.float32)
    trained: torch.Tensor = 1.0 / rotary.base ** (torch.arange(0, rotary.size, 2).float() / rotary.size)
    scaled = trained / rotary.scaling_factor
    return (trained.lerp(scaled, rotary.bands.scaled_share(trained, rotary.base)) if rotary.bands else scaled).numpy()
