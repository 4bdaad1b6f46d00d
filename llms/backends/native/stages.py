"""Writes a model down as stages for the pool to run. A stage is a kernel, its arguments, and how its work splits."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from llms.backends.decoder import FeedForward, Mixture
from llms.backends.native.kernels import attention, inputs, linear, routing, rowwise
from llms.backends.native.kernels.dispatch import STAGE
from llms.backends.native.kernels.functions import Activation
from llms.backends.native.kernels.linear import Combine
from llms.backends.native.kernels.processor import LANES, TILE_ROWS
from llms.backends.native.memory import Activations, Arena, address, padded
from llms.backends.native.packed import Matrix, PackedLayer, PackedNorm, PackedSharedExpert

_WRITE_KERNELS = {"float32": attention.write_float32, "float16": attention.write_float16}
_ATTEND_KERNELS = {"float32": attention.attend_float32, "float16": attention.attend_float16}

# Long enough for reading ahead to pay, and short enough that a thread which loses its core holds up little.
_BYTES_PER_UNIT = 512 << 10


class StageWriter:
    """Each method adds a few stages. `capacity` is the most rows, and `widest` the most inputs of a layer."""

    def __init__(self, arena: Arena, threads: int, capacity: int, widest: int) -> None:
        self._arena, self._threads = arena, threads
        self._stages: list[tuple[int, ...]] = []
        self._reordered = Activations(arena, capacity, widest)
        self._rounded = address(arena.zeros((capacity | 1, padded(widest)), np.int16))
        self._row_scales = address(arena.zeros((capacity,)))

    def finish(self) -> NDArray[Any]:
        """Returns the stages so far, and starts a new list."""
        stages, self._stages = self._stages, []
        return np.array([*stages, (0,) * len(STAGE.descr)], STAGE)

    def normalise(
        self, norm: PackedNorm, source: Activations, target: Activations, centred: bool, epsilon: float
    ) -> None:
        fields = {"width": source.width, "blocks": source.blocks, "runs": 1, "centred": centred}
        self._normalise(norm, source=source.address, target=target.address, epsilon=epsilon, **fields)

    def normalise_heads(self, norm: PackedNorm, heads: Activations, head_size: int, epsilon: float) -> None:
        """In place, for as many padded heads as the norm has gains for."""
        fields = {"width": head_size, "blocks": padded(head_size) // LANES, "runs": len(norm.gain) // padded(head_size)}
        self._normalise(norm, source=heads.address, target=heads.address, epsilon=epsilon, **fields)

    def add_normalised(
        self, norm: PackedNorm, source: Activations, target: Activations, width: int, epsilon: float, scale: float = 1.0
    ) -> None:
        """Adds an RMSNorm of each padded run of `width` to the target, and multiplies the sum by `scale`."""
        fields = {"width": width, "blocks": padded(width) // LANES, "runs": len(norm.gain) // padded(width)}
        places = {"source": source.address, "target": target.address}
        self._normalise(norm, rowwise.add_normalised, epsilon=epsilon, sum_scale=scale, **places, **fields)

    def cap_logits(self, logits: NDArray[np.float32], cap: float) -> None:
        fields = {"blocks": logits.shape[1] // LANES, "strips": self._threads, "cap": cap}
        self.add(
            rowwise.cap_logits, self._arena.record(rowwise.CAP, logits=address(logits), **fields), 1, self._threads
        )

    def _normalise(self, norm: PackedNorm, kernel: Callable[[], int] = rowwise.normalise, /, **fields: float) -> None:
        arguments = self._arena.record(rowwise.NORM, gain=address(norm.gain), bias=address(norm.bias), **fields)
        self.add(kernel, arguments, rowwise.ROWS_PER_UNIT)

    def linear(
        self,
        matrix: Matrix,
        source: Activations,
        target: Activations | NDArray[np.float32],
        activation: Activation = Activation.NONE,
        combine: Combine = Combine.REPLACE,
        first_block: int = 0,
        groups: NDArray[np.intp] | None = None,
    ) -> None:
        """`groups` tells a matrix of experts which rows are whose. It is [row][chosen expert][3]."""
        rounds = -(-matrix.panels.nbytes // (matrix.experts * _BYTES_PER_UNIT * self._threads))
        strips = min(matrix.blocks, rounds * self._threads)
        copies, rows_per_unit = (1, linear.ROWS_PER_UNIT) if groups is None else (groups.shape[1], 1)
        groups_address = 0 if groups is None else address(groups)
        arguments = self._arena.record(
            linear.LINEAR,
            source=self._prepare_inputs(matrix, source.address, groups_address, copies),
            row_scales=self._row_scales if matrix.format.rounding is inputs.round_to_int16 else 0,
            weights=address(matrix.panels),
            bias=address(matrix.bias),
            target=target.address if isinstance(target, Activations) else address(target),
            depth=matrix.depth,
            panel_bytes=matrix.panels.shape[2],
            first_block=first_block,
            blocks=matrix.blocks,
            strips=strips,
            parts=matrix.panels.shape[1],
            activation=activation,
            combine=combine,
            plain_target=not isinstance(target, Activations),
            groups=groups_address,
        )
        self.add(matrix.format.kernel, arguments, rows_per_unit, strips, copies=copies)

    def _prepare_inputs(self, matrix: Matrix, source: int, groups: int, copies: int) -> int:
        """Returns where they then are."""
        record = functools.partial(self._arena.record, inputs.INPUTS, blocks=matrix.depth // LANES)
        if matrix.inputs is not None:
            order = self._arena.zeros(matrix.inputs.shape, np.intp)
            order[:] = matrix.inputs
            arguments = record(source=source, target=self._reordered.address, order=address(order), groups=groups)
            self.add(inputs.reorder, arguments, 1, copies=copies)
            source = self._reordered.address
        if rounding := matrix.format.rounding:
            fields = {"row_scales": self._row_scales, **matrix.format.rounding_arguments}
            self.add(
                rounding, record(source=source, target=self._rounded, **fields), inputs.ROWS_PER_UNIT, copies=copies
            )
            source = self._rounded
        return source

    def write_cache(self, layer: NDArray[Any], cache_type: str) -> None:
        self.add(_WRITE_KERNELS[cache_type], layer, attention.ROWS_PER_WRITE)

    def attend(self, layer: NDArray[Any], cache_type: str) -> None:
        key_heads = int(layer["key_heads"])
        self.add(_ATTEND_KERNELS[cache_type], layer, TILE_ROWS, key_heads, int(layer["heads"]) // key_heads)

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


class MLPWriter:
    """Writes the stages of a feed-forward, which adds to its target or replaces it."""

    def __init__(self, arena: Arena, writer: StageWriter, shape: FeedForward, rows: int) -> None:
        self._arena, self._writer = arena, writer
        self._activation = Activation[shape.activation.upper()]
        self._expanded = Activations(arena, rows, shape.width)

    def add(self, layer: PackedLayer, source: Activations, target: Activations, combine: Combine = Combine.ADD) -> None:
        self._add_mlp(layer, source, target, combine)

    def _add_mlp(
        self, mlp: PackedLayer | PackedSharedExpert, source: Activations, target: Activations, combine: Combine
    ) -> None:
        self._expand(mlp, source)
        self._writer.linear(mlp.contraction, self._expanded, target, combine=combine)

    def _expand(
        self, layer: PackedLayer | PackedSharedExpert, source: Activations, groups: NDArray[np.intp] | None = None
    ) -> None:
        self._writer.linear(layer.expansions[0], source, self._expanded, self._activation, groups=groups)
        activation = Activation.CLAMPED_PLUS_ONE if self._activation == Activation.CLAMPED_SWISH else Activation.NONE
        for gated in layer.expansions[1:]:
            self._writer.linear(gated, source, self._expanded, activation, Combine.MULTIPLY, groups=groups)


class MixtureWriter(MLPWriter):
    def __init__(self, arena: Arena, writer: StageWriter, shape: FeedForward, rows: int, width: int) -> None:
        assert shape.mixture
        self._mixture: Mixture = shape.mixture
        self._rows, chosen = rows, shape.mixture.chosen
        super().__init__(arena, writer, shape, rows * chosen)
        self._scores = arena.zeros((rows, padded(shape.mixture.experts)))
        self._choices, self._slots = arena.zeros((2, rows, chosen), np.intp)
        self._weights = arena.zeros((rows, chosen))
        self._groups = arena.zeros((rows, chosen, 3), np.intp)
        self._inputs, self._outputs = (Activations(arena, rows * chosen, width) for _ in range(2))
        self._shared = MLPWriter(arena, writer, attrs.evolve(shape, width=shape.shared_width), rows)
        self._shared_weights = arena.zeros((rows, padded(1)))

    def add(self, layer: PackedLayer, source: Activations, target: Activations, combine: Combine = Combine.ADD) -> None:
        self.add_chosen(layer, source, source, target, combine)
        if layer.shared_expert:
            self.add_shared(layer.shared_expert, source, target, Combine.ADD)

    def add_chosen(
        self, layer: PackedLayer, routed_by: Activations, source: Activations, target: Activations, combine: Combine
    ) -> None:
        assert layer.router
        writer = self._writer
        arguments = self._arena.record(
            routing.ROUTING,
            scores=address(self._scores),
            score_stride=self._scores.shape[1],
            experts=self._mixture.experts,
            chosen=self._mixture.chosen,
            normalises=self._mixture.normalises,
            choices=address(self._choices),
            weights=address(self._weights),
            slots=address(self._slots),
            groups=address(self._groups),
            source=source.address,
            inputs=self._inputs.address,
            outputs=self._outputs.address,
            target=target.address,
            blocks=source.blocks,
            expert_scales=0 if layer.expert_scales is None else address(layer.expert_scales),
            replaces=combine == Combine.REPLACE,
        )
        writer.linear(layer.router, routed_by, self._scores)
        writer.add(routing.choose, arguments, routing.ROWS_PER_UNIT)
        writer.add(routing.assign_slots, arguments, self._rows)
        writer.add(routing.scatter, arguments, routing.ROWS_PER_UNIT)
        self._expand(layer, self._inputs, self._groups)
        writer.linear(layer.contraction, self._expanded, self._outputs, groups=self._groups)
        writer.add(routing.mix, arguments, routing.ROWS_PER_UNIT)

    def add_shared(
        self, expert: PackedSharedExpert, source: Activations, target: Activations, combine: Combine
    ) -> None:
        if not expert.gate:
            self._shared._add_mlp(expert, source, target, combine)
            return
        assert combine == Combine.ADD
        self._writer.linear(expert.gate, source, self._shared_weights, Activation.SIGMOID)
        self._shared._add_mlp(expert, source, self._outputs, Combine.REPLACE)
        arguments = self._arena.record(
            routing.ROUTING,
            scores=address(self._shared_weights),
            score_stride=self._shared_weights.shape[1],
            outputs=self._outputs.address,
            target=target.address,
            blocks=source.blocks,
        )
        self._writer.add(routing.add_shared, arguments, routing.ROWS_PER_UNIT)
