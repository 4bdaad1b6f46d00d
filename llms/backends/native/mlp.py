"""The stages of a layer's MLP, or of its mixture of experts. Both add to the residual."""

import numpy as np

from llms.backends.decoder import DecoderShape, Layer, Mixture
from llms.backends.native.kernels import routing
from llms.backends.native.kernels.functions import Activation
from llms.backends.native.memory import Activations, Arena, address, padded
from llms.backends.native.packing import Matrix, pack, pack_experts
from llms.backends.native.stages import StageWriter


class MLPWriter:
    def __init__(self, arena: Arena, writer: StageWriter, shape: DecoderShape, precision: str, rows: int) -> None:
        self._arena, self._writer, self._precision = arena, writer, precision
        self._activation = Activation[shape.activation.upper()]
        self._expanded = Activations(arena, rows, shape.mlp_width)

    def add(self, layer: Layer, source: Activations, residual: Activations) -> None:
        expand, contract = self._pack(layer)
        self._writer.linear(expand, source, self._expanded, self._activation)
        self._writer.linear(contract, self._expanded, residual, add=True)

    def _pack(self, layer: Layer) -> tuple[Matrix, Matrix]:
        expand = [(mlp.gate, mlp.up) if mlp.gate else (mlp.up,) for mlp in layer.mlps]
        contract = [(mlp.down,) for mlp in layer.mlps]
        return pack_experts(self._arena, expand, self._precision), pack_experts(self._arena, contract, self._precision)


class MixtureWriter(MLPWriter):
    def __init__(self, arena: Arena, writer: StageWriter, shape: DecoderShape, precision: str, rows: int) -> None:
        assert shape.mixture
        self._mixture: Mixture = shape.mixture
        self._rows, chosen = rows, shape.mixture.chosen
        super().__init__(arena, writer, shape, precision, rows * chosen)
        self._scores = arena.zeros((rows, padded(shape.mixture.experts)))
        self._choices, self._slots = arena.zeros((2, rows, chosen), np.intp)
        self._weights = arena.zeros((rows, chosen))
        self._groups = arena.zeros((rows, chosen, 3), np.intp)
        self._inputs, self._outputs = (Activations(arena, rows * chosen, shape.width) for _ in range(2))

    def add(self, layer: Layer, source: Activations, residual: Activations) -> None:
        assert layer.router
        writer, (expand, contract) = self._writer, self._pack(layer)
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
            target=residual.address,
            blocks=source.blocks,
        )
        # The router is small, and a rounded one would choose other experts.
        writer.linear(pack(self._arena, [layer.router], "float32"), source, self._scores)
        writer.add(routing.choose, arguments, routing.ROWS_PER_UNIT)
        writer.add(routing.assign_slots, arguments, self._rows)
        writer.add(routing.scatter, arguments, routing.ROWS_PER_UNIT)
        writer.linear(expand, self._inputs, self._expanded, self._activation, groups=self._groups)
        writer.linear(contract, self._expanded, self._outputs, groups=self._groups)
        writer.add(routing.mix, arguments, routing.ROWS_PER_UNIT)
