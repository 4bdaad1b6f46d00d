"""Writes down the stages of a computation, for the pool to run."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llms.backends.decoder import Norm
from llms.backends.native.kernels import attention, linear, rowwise
from llms.backends.native.kernels.dispatch import STAGE
from llms.backends.native.kernels.functions import Activation
from llms.backends.native.kernels.processor import LANES, TILE_ROWS
from llms.backends.native.memory import Activations, Arena, address, padded
from llms.backends.native.packing import Matrix, pack_vector

_LINEAR_KERNELS = {"float32": linear.linear_float32, "float16": linear.linear_float16, "int8": linear.linear_int8}
_WRITE_KERNELS = {"float32": attention.write_float32, "float16": attention.write_float16}
_ATTEND_KERNELS = {"float32": attention.attend_float32, "float16": attention.attend_float16}

# Long enough for reading ahead to pay, and short enough that a thread which loses its core holds up little.
_BYTES_PER_UNIT = 256 << 10


class StageWriter:
    """Each method adds a stage or two. `capacity` is the most rows, and `widest` the most inputs of a layer."""

    def __init__(self, arena: Arena, threads: int, capacity: int, widest: int) -> None:
        self._arena, self._threads = arena, threads
        self._stages: list[tuple[int, ...]] = []
        self._quantised = address(arena.zeros((capacity | 1, padded(widest)), np.int16))
        self._row_scales = address(arena.zeros((capacity,)))

    def finish(self) -> NDArray[Any]:
        """Returns the stages so far, and starts a new list."""
        stages, self._stages = self._stages, []
        return np.array([*stages, (0,) * len(STAGE.descr)], STAGE)

    def normalise(self, norm: Norm, source: Activations, target: Activations, centred: bool, epsilon: float) -> None:
        fields = {"width": len(norm.weight), "blocks": source.blocks, "runs": 1, "centred": centred}
        self._normalise(norm, source=source.address, target=target.address, epsilon=epsilon, **fields)

    def normalise_heads(self, norm: Norm, heads: Activations, head_size: int, epsilon: float) -> None:
        """In place, for as many padded heads as the norm has gains for."""
        fields = {
            "width": head_size,
            "blocks": padded(head_size) // LANES,
            "runs": len(norm.weight) // padded(head_size),
        }
        self._normalise(norm, source=heads.address, target=heads.address, epsilon=epsilon, **fields)

    def _normalise(self, norm: Norm, **fields: float) -> None:
        gain, bias = (address(pack_vector(self._arena, each, len(norm.weight))) for each in (norm.weight, norm.bias))
        arguments = self._arena.record(rowwise.NORM, gain=gain, bias=bias, **fields)
        self.add(rowwise.normalise, arguments, rowwise.ROWS_PER_UNIT)

    def linear(
        self,
        matrix: Matrix,
        source: Activations,
        target: Activations | NDArray[np.float32],
        activation: Activation = Activation.NONE,
        add: bool = False,
        groups: NDArray[np.intp] | None = None,
    ) -> None:
        """`groups` tells a matrix of experts which rows are whose. It is [row][chosen expert][3]."""
        rounds = -(-matrix.panels.nbytes // (matrix.experts * _BYTES_PER_UNIT * self._threads))
        strips = min(matrix.blocks, rounds * self._threads)
        arguments = self._arena.record(
            linear.LINEAR,
            source=source.address,
            weights=address(matrix.panels),
            bias=address(matrix.bias),
            target=target.address if isinstance(target, Activations) else address(target),
            depth=matrix.depth,
            blocks=matrix.blocks,
            strips=strips,
            parts=matrix.parts,
            activation=activation,
            adds_to_target=add,
            plain_target=not isinstance(target, Activations),
            groups=0 if groups is None else address(groups),
        )
        copies, rows_per_unit = (1, linear.ROWS_PER_UNIT) if groups is None else (groups.shape[1], 1)
        if matrix.precision == "int8":
            self._quantise(source, matrix.depth, copies)
            arguments["source"], arguments["row_scales"] = self._quantised, self._row_scales
        self.add(_LINEAR_KERNELS[matrix.precision], arguments, rows_per_unit, strips, copies=copies)

    def write_cache(self, layer: NDArray[Any], cache_type: str) -> None:
        self.add(_WRITE_KERNELS[cache_type], layer, attention.ROWS_PER_WRITE)

    def attend(self, layer: NDArray[Any], cache_type: str) -> None:
        key_heads = int(layer["key_heads"])
        self.add(_ATTEND_KERNELS[cache_type], layer, TILE_ROWS, key_heads, int(layer["heads"]) // key_heads)

    def _quantise(self, source: Activations, width: int, copies: int) -> None:
        arguments = self._arena.record(
            rowwise.QUANTISE,
            source=source.address,
            target=self._quantised,
            row_scales=self._row_scales,
            blocks=width // LANES,
        )
        self.add(rowwise.quantise, arguments, rowwise.ROWS_PER_UNIT, copies=copies)

    def add(
        self,
        kernel: Callable[[], int],
        arguments: NDArray[Any],
        per_unit: int,
        strips: int = 1,
        per_row: int = 1,
        copies: int = 1,
    ) -> None:
        self._stages.append((kernel(), address(arguments), copies, strips, per_row, per_unit))
