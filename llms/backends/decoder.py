"""A decoder-only transformer as data, layer by layer. A family writes this description, and a backend runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import attrs
import numpy as np

from configs.errors import ModelError
from llms.backends.quantised import Quantised
from llms.backends.rotary import Rotary as Rotary

if TYPE_CHECKING:
    from torch import Tensor

_ACTIVATIONS = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    # gpt-oss: with the gate g at most 7, and u within 7 of zero, an expert gives (u + 1) * g * sigmoid(1.702 g).
    "clamped_swish": "clamped_swish",
}


class NotNativeError(ModelError):
    """The checkpoint uses something that the native decoder does not implement."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"The native backend does not implement {feature}.")


class OwnCodeError(ModelError):
    """The checkpoint claims a model type whose usual code would misread it."""

    def __init__(self, model: str, alternative: str) -> None:
        super().__init__(f"{model} runs only with its own code; allow that with --trust-remote-code, {alternative}.")


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise NotNativeError(f"the activation {name!r}")
    return _ACTIVATIONS[name]


@attrs.frozen(kw_only=True)
class Mixture:
    """A mixture of experts in place of an MLP."""

    experts: int
    chosen: int
    """How many of them each token goes through."""
    normalises: bool
    """The chosen experts' weights add up to one. Otherwise all experts' do."""

    def __attrs_post_init__(self) -> None:
        if not 1 <= self.chosen <= self.experts:
            raise ModelError(f"The model's config.json chooses {self.chosen} of {self.experts} experts.")


@attrs.frozen(kw_only=True)
class Attention:
    """One layer's attention, apart from its weights."""

    heads: int
    key_heads: int
    head_size: int
    rotary: Rotary | None = None
    window: int | None = None
    """A sliding window: how many positions a token sees, itself included."""
    shares_cache_of: int | None = None
    """An earlier layer with the same heads and window, whose keys and values it reads. It then has none of its own."""

    def __attrs_post_init__(self) -> None:
        _require_positive(self.heads, self.key_heads, self.head_size, self.window or 1)
        if self.heads % self.key_heads:
            raise ModelError(f"The model's {self.heads} heads cannot share {self.key_heads} key heads evenly.")
        if self.rotary and (self.rotary.size % 2 or self.rotary.size > self.head_size):
            raise ModelError(f"A rotary size of {self.rotary.size} does not fit heads of {self.head_size}.")


@attrs.frozen(kw_only=True)
class DeltaNet:
    """One layer's gated delta net, apart from its weights. It keeps a state of a fixed size, and no KV cache."""

    heads: int
    head_size: int
    """These two are of the values."""
    key_heads: int
    key_size: int
    """And these of the keys and the queries."""

    def __attrs_post_init__(self) -> None:
        _require_positive(self.heads, self.head_size, self.key_heads, self.key_size)
        if self.heads % self.key_heads:
            raise ModelError(f"The model's {self.heads} value heads cannot share {self.key_heads} key heads evenly.")


@attrs.frozen(kw_only=True)
class FeedForward:
    """One layer's MLP or mixture of experts, apart from its weights."""

    width: int
    """In a mixture, that of each expert."""
    activation: str = attrs.field(converter=_activation)
    """As transformers names it."""
    gated: bool = False
    mixture: Mixture | None = None
    shared_width: int = 0
    """That of an expert which every token goes through, beside those that it chooses."""


@attrs.frozen(kw_only=True)
class DecoderShape:
    """The sizes of the whole model, and the `mixer` and `feed_forward` of each layer that does not name its own."""

    vocab_size: int
    width: int
    layers: int
    context_length: int
    norm: Literal["layer", "rms"]
    epsilon: float
    sensitive_head: bool = False
    """The last hidden state has outliers, so the head stays in 16 bits at int8 and int4."""
    logit_cap: float | None = None
    """A logit x becomes cap * tanh(x / cap)."""
    layer_input_width: int = 0
    """That of each layer's own embedding of the token, if the model has `LayerEmbeddings`."""

    heads: int
    key_heads: int
    head_size: int
    rotary: Rotary | None = None
    window: int | None = None

    mlp_width: int
    activation: str = attrs.field(converter=_activation)
    gated: bool = False
    mixture: Mixture | None = None

    def __attrs_post_init__(self) -> None:
        _require_positive(self.vocab_size, self.width, self.layers, self.context_length, self.mixer.heads)

    @property
    def mixer(self) -> Attention:
        names = ("heads", "key_heads", "head_size", "rotary", "window")
        return Attention(**{name: getattr(self, name) for name in names})

    @property
    def feed_forward(self) -> FeedForward:
        return FeedForward(width=self.mlp_width, activation=self.activation, gated=self.gated, mixture=self.mixture)


@attrs.frozen
class Linear:
    weight: Tensor | Quantised
    """[output][input]"""
    bias: Tensor | None = None

    def split(self, sizes: list[int], groups: int = 1) -> list[Linear]:
        """Takes a fused layer apart. Each of its `groups` holds one run of each part, of these sizes."""
        outputs = groups * sum(sizes)
        for fused in (self.weight, self.bias):
            if fused is not None and len(fused) != outputs:
                raise _mismatch("fused attention layer", (len(fused),), (outputs,))
        parts = np.split(np.arange(outputs).reshape(groups, -1), np.cumsum(sizes)[:-1], axis=1)
        return [
            Linear(self.weight[rows], None if self.bias is None else self.bias[rows]) for rows in map(np.ravel, parts)
        ]


@attrs.frozen
class Norm:
    weight: Tensor
    bias: Tensor | None = None


@attrs.frozen(kw_only=True)
class MLP:
    up: Linear
    down: Linear
    gate: Linear | None = None


@attrs.frozen(kw_only=True)
class DeltaWeights:
    """What a delta net has beside the matrices that attention has too."""

    convolution: Tensor
    """[channel][4], over the queries, the keys and the values. The last tap is the token's own."""
    decay: Linear
    """A head's state shrinks by exp(-`decay_rates` * softplus(this + `decay_biases`)) for each token."""
    decay_rates: Tensor
    decay_biases: Tensor
    strength: Linear
    """Its sigmoid is how strongly a head writes the token's value."""
    norm: Norm
    """Of each head's output."""


@attrs.frozen(kw_only=True)
class BranchNorms:
    """For a mixture whose router, chosen experts and shared expert are normalised apart. The last reads `mlp_norm`."""

    before_router: Norm
    before_experts: Norm
    after_experts: Norm
    after_shared: Norm


@attrs.frozen(kw_only=True)
class LayerEmbeddings:
    """Per-layer embeddings. A layer's is the sum of its part of both of these, over the root of two."""

    table: Tensor | Quantised
    """[token][layer, feature], to be multiplied by the root of `layer_input_width`."""
    projection: Linear
    """Of the token's usual embedding, over the root of its width. Each layer's part then goes through `norm`."""
    norm: Norm


@attrs.frozen(kw_only=True)
class LayerInput:
    """A last sublayer, which adds norm(down(activation(gate(x)) * the layer's own embedding))."""

    gate: Linear
    down: Linear
    norm: Norm


@attrs.frozen(kw_only=True)
class Layer:
    """One layer's weights. Its feed-forward has `up` and `down`, or in a mixture `router` and `experts`."""

    mixer: Attention | DeltaNet | None = None
    """What mixes the tokens, if that differs from the shape's: a delta net, or another window, RoPE or head size."""
    feed_forward: FeedForward | None = None
    """The same for the MLP or the experts."""
    attention_norm: Norm
    query: Linear
    key: Linear | None
    value: Linear | None
    """None where the layer shares another's cache."""
    output: Linear
    mlp_norm: Norm | None
    """None for a parallel residual: the MLP then reads what attention read."""
    up: Linear | None = None
    down: Linear | None = None
    gate: Linear | None = None
    router: Linear | None = None
    experts: Sequence[MLP] = ()
    score_scale: float | None = None
    """By default, one over the root of the head size."""
    head_norms: tuple[Norm, ...] | None = None
    """QK-norm: an RMSNorm of each query head, one of each key head and perhaps one of each value head, before RoPE."""
    sinks: Tensor | None = None
    """A score for each head, which joins the softmax's sum and has no value."""
    output_gate: Linear | None = None
    """Scales what `output` reads: by its sigmoid after attention, and by its SiLU after a delta net."""
    delta: DeltaWeights | None = None
    shared_expert: MLP | None = None
    shared_expert_gate: Linear | None = None
    """It has one output, whose sigmoid scales the shared expert's."""
    expert_scales: Tensor | None = None
    """Each multiplies what its expert gives."""
    post_norms: tuple[Norm, Norm] | None = None
    """Of what the mixer gives and of what the feed-forward gives, before each is added to the residual."""
    branch_norms: BranchNorms | None = None
    layer_input: LayerInput | None = None
    residual_scale: float = 1.0
    """It multiplies the residual at the layer's end. These three need `post_norms`."""

    @property
    def mlps(self) -> Sequence[MLP]:
        return [MLP(up=self.up, down=self.down, gate=self.gate)] if self.up and self.down else self.experts


@attrs.frozen(kw_only=True)
class MTPHead:
    """For multi-token prediction: one more layer, which foretells a token from the last one and a hidden state."""

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Linear
    """It reads those two side by side, in that order."""
    layer: Layer
    final_norm: Norm


@attrs.frozen(kw_only=True)
class Decoder:
    """Tensors are views of the checkpoint's files, and layers are read one at a time.

    Every size is checked against the shape here, because the kernels trust it.
    """

    shape: DecoderShape
    embedding: Tensor | Quantised
    embedding_scale: float = 1.0
    position_embedding: Tensor | None = None
    layer_embeddings: LayerEmbeddings | None = None
    read_layer: Callable[[int], Layer]
    final_norm: Norm
    head: Linear
    mtp: MTPHead | None = None
    """Only if it is to write drafts. Its layer has the index after the last."""

    def __attrs_post_init__(self) -> None:
        shape = self.shape
        _expect("embedding", Linear(self.embedding), shape.vocab_size, shape.width)
        if self.position_embedding is not None:
            _expect("position embedding", Linear(self.position_embedding), shape.context_length, shape.width)
        if own := self.layer_embeddings:
            width = shape.layers * shape.layer_input_width
            _expect("per-layer embedding", Linear(own.table), shape.vocab_size, width)
            _expect("per-layer projection", own.projection, width, shape.width)
            _expect("per-layer norm", own.norm, shape.layer_input_width)
        _expect("final norm", self.final_norm, shape.width)
        _expect("head", self.head, shape.vocab_size, shape.width)
        if mtp := self.mtp:
            _expect("MTP head's projection", mtp.projection, shape.width, 2 * shape.width)
            for norm in (mtp.embedding_norm, mtp.hidden_norm, mtp.final_norm):
                _expect("MTP head's norm", norm, shape.width)

    def layer(self, index: int) -> tuple[Attention | DeltaNet, FeedForward, Layer]:
        """All that a backend needs to know of one layer."""
        shape = self.shape
        layer = self.mtp.layer if self.mtp and index == shape.layers else self.read_layer(index)
        mixer, feed_forward = layer.mixer or shape.mixer, layer.feed_forward or shape.feed_forward
        queries, keys = mixer.heads * mixer.head_size, mixer.key_heads * mixer.head_size
        sizes = {
            "attention_norm": (shape.width,),
            "query": (queries, shape.width),
            "key": (keys, shape.width),
            "value": (keys, shape.width),
            "output": (shape.width, queries),
            "output_gate": (queries, shape.width),
            "mlp_norm": (shape.width,),
            "shared_expert_gate": (1, shape.width),
            "router": (len(layer.mlps), shape.width),
        }
        if isinstance(mixer, DeltaNet):
            sizes |= _check_delta_net(mixer, layer, shape.width, index)
        if shared := layer.shared_expert:
            for part in filter(None, (shared.gate, shared.up)):
                _expect(f"shared expert of layer {index}", part, feed_forward.shared_width, shape.width)
            _expect(f"shared expert of layer {index}", shared.down, shape.width, feed_forward.shared_width)
        expanding = (feed_forward.width, shape.width)
        mlp_sizes = {"up": expanding, "gate": expanding, "down": expanding[::-1]}
        for name, size in (sizes | mlp_sizes).items():
            for owner in layer.mlps if name in mlp_sizes else [layer]:
                if part := getattr(owner, name):
                    _expect(f"{name} of layer {index}", part, *size)
        for norm in layer.head_norms or ():
            _expect(f"QK-norm of layer {index}", norm, mixer.head_size)
        for name, optional, lengths in _optional_parts(layer, shape, mixer.heads):
            _expect(f"{name} of layer {index}", optional, *lengths)
        if len(layer.mlps) != (count := feed_forward.mixture.experts if feed_forward.mixture else 1):
            raise _mismatch(f"list of MLPs of layer {index}", (len(layer.mlps),), (count,))
        return mixer, feed_forward, layer


def _optional_parts(layer: Layer, shape: DecoderShape, heads: int) -> Iterator[tuple[str, Linear | Norm, list[int]]]:
    branch_norms = attrs.astuple(layer.branch_norms, recurse=False) if layer.branch_norms else ()
    for norm in (*(layer.post_norms or ()), *branch_norms):
        yield "norm", norm, [shape.width]
    if layer.sinks is not None:
        yield "list of sinks", Norm(layer.sinks), [heads]
    if layer.expert_scales is not None:
        yield "list of experts' scales", Norm(layer.expert_scales), [len(layer.experts)]
    if own := layer.layer_input:
        yield "per-layer gate", own.gate, [shape.layer_input_width, shape.width]
        yield "per-layer projection", own.down, [shape.width, shape.layer_input_width]
        yield "per-layer norm", own.norm, [shape.width]


def _check_delta_net(mixer: DeltaNet, layer: Layer, width: int, index: int) -> dict[str, tuple[int, int]]:
    """Returns the sizes in which the layer's other matrices differ from attention's."""
    assert layer.delta
    delta, keys, values = layer.delta, mixer.key_heads * mixer.key_size, mixer.heads * mixer.head_size
    for name, part, size in (
        ("convolution", Linear(delta.convolution), (2 * keys + values, 4)),
        ("decay", Linear(delta.decay.weight, delta.decay_biases), (mixer.heads, width)),
        ("decay rate", Norm(delta.decay_rates), (mixer.heads,)),
        ("write strength", delta.strength, (mixer.heads, width)),
        ("delta net's norm", delta.norm, (mixer.head_size,)),
    ):
        _expect(f"{name} of layer {index}", part, *size)
    return {"query": (keys, width), "key": (keys, width), "value": (values, width)}


def _require_positive(*sizes: int) -> None:
    if min(sizes) < 1:
        raise ModelError("The model's config.json gives a size below 1.")


def _expect(name: str, part: Linear | Norm, *size: int) -> None:
    if (found := tuple(part.weight.shape)) != size:
        raise _mismatch(name, found, size)
    if part.bias is not None and tuple(part.bias.shape) != size[:1]:
        raise _mismatch(f"bias of the {name}", tuple(part.bias.shape), size[:1])


def _mismatch(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> ModelError:
    return ModelError(
        f"The model is damaged: the {name} has shape {list(found)}, but its config needs {list(expected)}."
    )
