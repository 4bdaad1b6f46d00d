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
    experts: int

    @property
    def blocks(self) -> int:
        """Of one expert."""
        return len(self.panels) // (self.experts * self.parts)


def pack(arena: Arena, parts: Sequence[Linear], precision: str) -> Matrix:
    """Packs one layer, or a gate and the layer that it multiplies, with their panels in turn."""
    return pack_experts(arena, [parts], precision)


def pack_experts(arena: Arena, experts: Sequence[Sequence[Linear]], precision: str) -> Matrix:
    """As `pack`, for layers of one shape that lie one after another."""
    (outputs, inputs), part_count = experts[0][0].weight.shape, len(experts[0])
    blocks, depth = padded(outputs) // LANES, padded(inputs)
    panel_bytes = int(depth * LANES * BYTES_PER_WEIGHT[precision])
    panels = arena.zeros((len(experts), blocks, part_count, panel_bytes), np.uint8)
    bias = arena.zeros((len(experts), blocks, part_count, LANES))
    for expert, parts in enumerate(experts):
        for index, part in enumerate(parts):
            _fill(panels[expert, :, index], bias[expert, :, index], part, precision)
    return Matrix(precision, panels.reshape(-1, panel_bytes), bias, depth, part_count, len(experts))


def _fill(panels: NDArray[Any], bias: NDArray[np.float32], layer: Linear, precision: str) -> None:
    outputs, depth = len(layer.weight), padded(layer.weight.shape[1])
    if layer.bias is not None:
        bias[:] = _pad(layer.bias[:, None], bias.size, 1).reshape(bias.shape).numpy()
    step = padded(max(1, _SLAB // depth))
    for first in range(0, outputs, step):
        slab = layer.weight[first : first + step]
        packed = _encode(_pad(slab, padded(len(slab)), depth).reshape(-1, LANES, depth), precision)
        panels[first // LANES :][: len(packed)] = packed.numpy()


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
