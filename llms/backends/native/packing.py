"""Lays weights out in panels of `LANES` outputs, in the order that tiles read them."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from configs.errors import ModelError
from llms.backends.decoder import Linear
from llms.backends.native.kernels.processor import LANES
from llms.backends.native.kernels.tiles import GROUP, GROUP_BYTES
from llms.backends.native.memory import Arena, padded

BYTES_PER_WEIGHT = {"float32": 4, "float16": 2, "int8": GROUP_BYTES / (GROUP * LANES)}

# Weights are converted this many at a time, so a large matrix never exists in float32.
_SLAB = 1 << 19


@attrs.frozen
class Matrix:
    precision: str
    panels: NDArray[Any]
    bias: NDArray[np.float32]
    depth: int
    parts: int

    @property
    def blocks(self) -> int:
        return len(self.panels) // self.parts


def pack(arena: Arena, parts: Sequence[Linear], precision: str) -> Matrix:
    """Packs one layer, or a gate and the layer that it multiplies, with their panels in turn."""
    outputs, inputs = parts[0].weight.shape
    blocks, depth = padded(outputs) // LANES, padded(inputs)
    panels = arena.zeros((blocks, len(parts), int(depth * LANES * BYTES_PER_WEIGHT[precision])), np.uint8)
    bias = arena.zeros((blocks, len(parts), LANES))
    step = padded(max(1, _SLAB // depth))
    for index, part in enumerate(parts):
        if part.bias is not None:
            bias[:, index] = _pad(part.bias[:, None], blocks * LANES, 1).reshape(blocks, LANES).numpy()
        for first in range(0, outputs, step):
            slab = part.weight[first : first + step]
            packed = _encode(_pad(slab, padded(len(slab)), depth).reshape(-1, LANES, depth), precision)
            panels[first // LANES :][: len(packed), index] = packed.numpy()
    return Matrix(precision, panels.reshape(blocks * len(parts), -1), bias, depth, len(parts))


def pack_vector(arena: Arena, values: torch.Tensor | None, width: int) -> NDArray[np.float32]:
    vector = arena.zeros((padded(width),))
    if values is not None:
        vector[:width] = values.float().numpy()
    return vector


def _pad(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    if matrix.shape != (rows, columns):
        matrix = torch.nn.functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))
    return matrix.float()


def _encode(panels: torch.Tensor, precision: str) -> torch.Tensor:
    """From [panel][output][input] to each panel's bytes."""
    if precision == "float32":
        return _bytes(panels.transpose(1, 2), 1)
    if precision == "float16":
        return _bytes(_half(panels, precision).transpose(1, 2), 1)
    groups = panels.unflatten(2, (-1, GROUP))
    scales = _half(groups.abs().amax(3, keepdim=True) / 127, precision).clamp_min(2.0**-24)
    steps = (groups / scales.float()).round_().clamp_(-127, 127).to(torch.int8).contiguous()
    pairs = steps.view(torch.int16)
    return torch.cat([_bytes(part.permute(0, 2, 3, 1), 2) for part in (scales, pairs)], dim=2).flatten(1)


def _half(values: torch.Tensor, precision: str) -> torch.Tensor:
    if max(-values.amin(), values.amax()) > torch.finfo(torch.float16).max:
        raise ModelError(f"This model has weights too large for {precision}; use --precision float32.")
    return values.half()


def _bytes(values: torch.Tensor, from_dimension: int) -> torch.Tensor:
    return values.flatten(from_dimension).contiguous().view(torch.uint8)
