"""Turns a decoder's description into the arrays that the kernels read."""

import logging
from collections.abc import Sequence

import attrs
import more_itertools
import numpy as np
import rich.filesize
import torch
from numpy.typing import NDArray

from llms.backends import resources
from llms.backends.decoder import MLP, Attention, Decoder, DeltaNet, DeltaWeights, Layer, Linear, Norm
from llms.backends.native.formats import FLOAT16, FLOAT32
from llms.backends.native.kernels.processor import LANES
from llms.backends.native.memory import Arena, padded
from llms.backends.native.packed import (
    Embedding,
    Matrix,
    Order,
    PackedDecoder,
    PackedDelta,
    PackedLayer,
    PackedLayerEmbeddings,
    PackedLayerInput,
    PackedMTPHead,
    PackedNorm,
    PackedSharedExpert,
)
from llms.backends.native.packing import Part, pack, padded_order
from llms.backends.native.precisions import Precision, Role
from llms.backends.quantised import Quantised

logger = logging.getLogger("tabstop")


def pack_decoder(decoder: Decoder, precision: Precision) -> PackedDecoder:
    packer, shape = _Packer(Arena(), decoder, precision), decoder.shape
    resources.require_memory(weight_bytes := packer.weight_bytes(), precision.name)
    logger.info("Packing %s of weights at %s.", rich.filesize.decimal(weight_bytes), precision.name)
    return PackedDecoder(
        shape=shape,
        weight_bytes=weight_bytes,
        embedding=_embedding(decoder.embedding),
        embedding_scale=decoder.embedding_scale,
        position_embedding=None if decoder.position_embedding is None else _embedding(decoder.position_embedding),
        layer_embeddings=packer.layer_embeddings(),
        layers=[packer.layer(index) for index in range(shape.layers)],
        final_norm=packer.norm(decoder.final_norm),
        head=packer.head(),
        mtp=packer.mtp(),
    )


def _embedding(table: torch.Tensor | Quantised) -> Embedding:
    if isinstance(table, Quantised):
        return Embedding(table)
    if table.dtype == torch.bfloat16:
        return Embedding(table.view(torch.int16).numpy())
    return Embedding((table if table.dtype == torch.float16 else table.float()).numpy())


def _floats(values: torch.Tensor | None) -> NDArray[np.float32] | None:
    return None if values is None else values.float().numpy().copy()


class _Packer:
    def __init__(self, arena: Arena, decoder: Decoder, precision: Precision) -> None:
        self._arena, self._decoder, self._shape, self._precision = arena, decoder, decoder.shape, precision

    def weight_bytes(self) -> int:
        """Known before any weights are read."""
        total = self._head_part().packed_bytes
        for mixer, _, layer in map(self._decoder.layer, range(self._shape.layers + bool(self._decoder.mtp))):
            mlps = [*more_itertools.flatten(self._mlps(layer.mlps).values()), *self._output_gate(mixer, layer)]
            mlps += more_itertools.flatten(self._mlps([layer.shared_expert]).values() if layer.shared_expert else ())
            mlps += self._layer_input_parts(layer, 0)
            total += sum(
                part.packed_bytes for part in (*self._projections(mixer, layer), self._output(mixer, layer), *mlps)
            )
        return total

    def layer(self, index: int) -> PackedLayer:
        mixer, feed_forward, layer = self._decoder.layer(index)
        joined = more_itertools.split_when(self._projections(mixer, layer), lambda a, b: not a.can_join(b))
        mlps, rotary = self._mlps(layer.mlps), mixer.rotary if isinstance(mixer, Attention) else None
        branch_norms = attrs.astuple(layer.branch_norms, recurse=False) if layer.branch_norms else ()
        return PackedLayer(
            mixer=mixer,
            feed_forward=feed_forward,
            attention_norm=self.norm(layer.attention_norm),
            projections=[pack(self._arena, [[part] for part in parts]) for parts in joined],
            head_norms=self.norm(_joined_head_norms(mixer, layer.head_norms)) if layer.head_norms else None,
            rotary_frequencies=rotary.frequencies().numpy() if rotary else np.empty(0, np.float32),
            score_scale=mixer.head_size**-0.5 if layer.score_scale is None else layer.score_scale,
            output=pack(self._arena, [[self._output(mixer, layer)]]),
            mlp_norm=self.norm(layer.mlp_norm) if layer.mlp_norm else None,
            # The router is small, and a rounded one would choose other experts.
            router=pack(self._arena, [[Part(layer.router, FLOAT32)]]) if layer.router else None,
            expansions=self._expansions(mlps.get("gate"), mlps["up"], feed_forward.activation != "clamped_swish"),
            contraction=self._side_by_side(mlps["down"]),
            output_gate=pack(self._arena, [self._output_gate(mixer, layer)]) if layer.output_gate else None,
            delta=self._delta(mixer, layer.delta) if layer.delta and isinstance(mixer, DeltaNet) else None,
            shared_expert=self._shared_expert(layer),
            sinks=_floats(layer.sinks),
            expert_scales=_floats(layer.expert_scales),
            post_norms=[self.norm(norm) for norm in layer.post_norms or ()],
            branch_norms=[self.norm(norm) for norm in branch_norms],
            layer_input=self._layer_input(layer, index),
            residual_scale=layer.residual_scale,
        )

    def layer_embeddings(self) -> PackedLayerEmbeddings | None:
        if not (own := self._decoder.layer_embeddings):
            return None
        layers, width = self._shape.layers, self._shape.layer_input_width
        projection = self._part(own.projection, outputs=_padded_heads(layers, np.arange(width)))
        gains = torch.nn.functional.pad(own.norm.weight, (0, padded(width) - width)).repeat(layers)
        return PackedLayerEmbeddings(
            table=_embedding(own.table), projection=pack(self._arena, [[projection]]), norm=self.norm(Norm(gains))
        )

    def _layer_input_parts(self, layer: Layer, index: int) -> list[Part]:
        own, width = layer.layer_input, self._shape.layer_input_width
        columns = index * padded(width) + np.arange(width)
        return [self._part(own.gate), self._part(own.down, columns=columns)] if own else []

    def _layer_input(self, layer: Layer, index: int) -> PackedLayerInput | None:
        if not layer.layer_input:
            return None
        gate, down = (pack(self._arena, [[part]]) for part in self._layer_input_parts(layer, index))
        return PackedLayerInput(gate=gate, down=down, norm=self.norm(layer.layer_input.norm))

    def _delta(self, mixer: DeltaNet, delta: DeltaWeights) -> PackedDelta:
        keys, values = _delta_heads(mixer)
        count, taps = mixer.key_heads * mixer.key_size, delta.convolution.float().numpy()
        runs = ((0, keys), (count, keys), (2 * count, values))
        channels = np.concatenate([np.where(order[:, None] < 0, 0, taps[first + order]) for first, order in runs])
        gain = torch.nn.functional.pad(delta.norm.weight, (0, padded(mixer.head_size) - mixer.head_size))
        return PackedDelta(
            convolution=channels.reshape(-1, LANES, taps.shape[1]).transpose(0, 2, 1).copy(),
            decay_rates=delta.decay_rates.float().numpy().copy(),
            decay_biases=delta.decay_biases.float().numpy().copy(),
            norm=self.norm(Norm(gain.repeat(mixer.heads))),
        )

    def _shared_expert(self, layer: Layer) -> PackedSharedExpert | None:
        if not layer.shared_expert:
            return None
        parts, gate = self._mlps([layer.shared_expert]), layer.shared_expert_gate
        return PackedSharedExpert(
            gate=pack(self._arena, [[Part(gate, FLOAT32)]]) if gate else None,
            expansions=self._expansions(parts.get("gate"), parts["up"]),
            contraction=self._side_by_side(parts["down"]),
        )

    def head(self) -> Matrix:
        return pack(self._arena, [[self._head_part()]])

    def mtp(self) -> PackedMTPHead | None:
        if not (mtp := self._decoder.mtp):
            return None
        return PackedMTPHead(
            embedding_norm=self.norm(mtp.embedding_norm),
            hidden_norm=self.norm(mtp.hidden_norm),
            projection=pack(self._arena, [[self._part(mtp.projection, "head")]]),
            layer=self.layer(self._shape.layers),
            final_norm=self.norm(mtp.final_norm),
        )

    def norm(self, norm: Norm) -> PackedNorm:
        width = len(norm.weight)
        gain, bias = self._arena.zeros((2, padded(width)))
        gain[:width] = norm.weight.float().numpy()
        bias[:width] = (torch.zeros(width) if norm.bias is None else norm.bias).float().numpy()
        return PackedNorm(gain, bias)

    def _part(self, layer: Linear, role: Role = "plain", **orders: Order) -> Part:
        return Part(layer, self._precision.format_for(layer.weight, role), **orders)

    def _head_part(self) -> Part:
        return self._part(self._decoder.head, "sensitive_head" if self._shape.sensitive_head else "head")

    def _projections(self, mixer: Attention | DeltaNet, layer: Layer) -> list[Part]:
        """Each head is padded to whole blocks and has its rotary pairs side by side, so kernels know one layout."""
        if not (layer.key and layer.value):
            return [self._part(layer.query, outputs=_padded_heads(mixer.heads, _rotated_order(mixer)))]
        if isinstance(mixer, DeltaNet):
            assert layer.delta
            keys, values = _delta_heads(mixer)
            return [
                *(self._part(each, outputs=keys) for each in (layer.query, layer.key)),
                self._part(layer.value, "value", outputs=values),
                # These are small, and an error in them would last as long as the state does.
                *(self._part(each, "sensitive_head") for each in (layer.delta.decay, layer.delta.strength)),
            ]
        rotated = _rotated_order(mixer)
        return [
            self._part(layer.query, outputs=_padded_heads(mixer.heads, rotated)),
            self._part(layer.key, outputs=_padded_heads(mixer.key_heads, rotated)),
            self._part(layer.value, "value", outputs=_padded_heads(mixer.key_heads, np.arange(mixer.head_size))),
        ]

    def _output_gate(self, mixer: Attention | DeltaNet, layer: Layer) -> list[Part]:
        outputs = _padded_heads(mixer.heads, np.arange(mixer.head_size))
        return [self._part(layer.output_gate, outputs=outputs)] if layer.output_gate else []

    def _output(self, mixer: Attention | DeltaNet, layer: Layer) -> Part:
        padded_inputs = np.arange(mixer.heads * padded(mixer.head_size)).reshape(mixer.heads, -1)
        return self._part(layer.output, columns=padded_inputs[:, : mixer.head_size].ravel())

    def _mlps(self, mlps: Sequence[MLP]) -> dict[str, list[Part]]:
        """Each kind of matrix, of every expert. One kernel runs them all, so they must agree on a format."""
        found = {}
        for kind in ("gate", "up", "down") if mlps[0].gate else ("up", "down"):
            parts = [self._part(getattr(mlp, kind)) for mlp in mlps]
            agree = more_itertools.all_equal(part.format for part in parts)
            found[kind] = parts if agree else [attrs.evolve(part, format=FLOAT16) for part in parts]
        return found

    def _expansions(self, gates: Sequence[Part] | None, ups: Sequence[Part], may_join: bool = True) -> list[Matrix]:
        if gates and may_join and all(map(Part.can_join, gates, ups)):
            return [self._side_by_side(gates, ups)]
        return [self._side_by_side(parts) for parts in (gates, ups) if parts]

    def _side_by_side(self, *kinds: Sequence[Part]) -> Matrix:
        return pack(self._arena, list(zip(*kinds, strict=True)), are_experts=True)


def _rotated_order(mixer: Attention | DeltaNet) -> Order:
    """The order of one head's features. A score does not change when a query's and a key's are reordered alike."""
    order = np.arange(mixer.head_size)
    if isinstance(mixer, Attention) and mixer.rotary and not mixer.rotary.interleaved:
        order[: mixer.rotary.size] = order[: mixer.rotary.size].reshape(2, -1).T.flatten()
    return order


def _padded_heads(heads: int, features: Order) -> Order:
    """For each output of the packed projection, its row in the checkpoint's."""
    return padded_order(np.arange(heads * len(features)).reshape(heads, -1)[:, features]).ravel()


def _delta_heads(mixer: DeltaNet) -> tuple[Order, Order]:
    """`_padded_heads` of the keys or the queries, and of the values."""
    keys, values = np.arange(mixer.key_size), np.arange(mixer.head_size)
    return _padded_heads(mixer.key_heads, keys), _padded_heads(mixer.heads, values)


def _joined_head_norms(mixer: Attention | DeltaNet, norms: Sequence[Norm]) -> Norm:
    """The gains of every query head, then every key head and then every value head, as far as there are norms."""
    rotated, in_order = _rotated_order(mixer), np.arange(mixer.head_size)
    kinds = zip(norms, (mixer.heads, mixer.key_heads, mixer.key_heads), (rotated, rotated, in_order), strict=False)
    gains = torch.cat([norm.weight[order].expand(heads, -1) for norm, heads, order in kinds])
    return Norm(torch.nn.functional.pad(gains, (0, padded(mixer.head_size) - mixer.head_size)).flatten())
