"""Rearranges attention heads while packing, so that the kernels know one layout and one rotary style."""

import numpy as np
import torch
from numpy.typing import NDArray

from llms.backends.decoder import DecoderShape, Linear, Norm, Rotary
from llms.backends.native.kernels.processor import LANES
from llms.backends.native.memory import Arena, padded


def join_projections(shape: DecoderShape, query: Linear, key: Linear, value: Linear) -> Linear:
    """One layer that gives all three, with each head padded to whole blocks and its rotary pairs side by side."""
    order, weights, biases = _feature_order(shape), [], []
    for layer, features in ((query, order), (key, order), (value, slice(None))):
        bias = torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias.float()
        weights.append(_pad_heads(layer.weight.unflatten(0, (-1, shape.head_size))[:, features]))
        biases.append(_pad_heads(bias.reshape(-1, shape.head_size, 1)[:, features]))
    return Linear(torch.cat(weights), torch.cat(biases)[:, 0])


def join_norms(shape: DecoderShape, query: Norm, key: Norm) -> Norm:
    """The gains of every query head and then every key head, laid out as `join_projections` gives those."""
    order = _feature_order(shape)
    gains = torch.stack([query.weight[order]] * shape.heads + [key.weight[order]] * shape.key_heads)
    return Norm(_pad_heads(gains[:, :, None])[:, 0])


def _feature_order(shape: DecoderShape) -> torch.Tensor:
    """A score does not change when a query's and a key's features are reordered alike."""
    order = torch.arange(shape.head_size)
    if shape.rotary and not shape.rotary.interleaved:
        order[: shape.rotary.size] = order[: shape.rotary.size].reshape(2, -1).T.flatten().clone()
    return order


def pad_output(shape: DecoderShape, output: Linear) -> Linear:
    """The layer after attention, reading padded heads."""
    return Linear(_pad_heads(output.weight.T.unflatten(0, (-1, shape.head_size))).T, output.bias)


def _pad_heads(heads: torch.Tensor) -> torch.Tensor:
    if missing := padded(heads.shape[1]) - heads.shape[1]:
        heads = torch.nn.functional.pad(heads, (0, 0, 0, missing))
    return heads.flatten(0, 1)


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
