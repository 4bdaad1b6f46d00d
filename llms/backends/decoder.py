"""How a family describes its model to the native backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

import attrs
import numpy as np

from configs.errors import ModelError
from llms.aliases import also_called
from llms.backends.quantised import Quantised, as_tensor
from llms.backends.rotary_scaling import Llama3Bands, Yarn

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


@also_called(slowdown="scaling_factor")
@attrs.frozen
class Rotary:
    """RoPE."""

    size: int
    """How many of a head's first features are rotated."""
    base: float = 10000.0
    interleaved: bool = False
    """Pairs features 2i and 2i + 1, and not i and i + size / 2."""
    scaling_factor: float = 1.0
    """Positions are divided by it."""
    bands: Yarn | Llama3Bands | None = None
    """Which frequencies are scaled. By default all are."""
    amplitude: float = 1.0
    """Rotated features are multiplied by it."""


@attrs.frozen(kw_only=True)
class Mixture:
    """A mixture of experts in place of each layer's MLP."""

    experts: int
    chosen: int
    """For each token."""
    normalises: bool
    """The chosen experts' weights add up to one. Otherwise all experts' do."""

    def __attrs_post_init__(self) -> None:
        if not 1 <= self.chosen <= self.experts:
            raise ModelError(f"The model's config.json chooses {self.chosen} of {self.experts} experts.")


@attrs.frozen(kw_only=True)
class DecoderShape:
    vocab_size: int
    width: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    mlp_width: int
    """In a mixture, that of each expert."""
    context_length: int
    norm: Literal["layer", "rms"]
    epsilon: float
    activation: str = attrs.field(converter=_activation)
    """As transformers names it."""
    gated: bool = False
    rotary: Rotary | None = None
    window: int | None = None
    """How many positions a token sees, itself included."""
    sensitive_head: bool = False
    """The last hidden state has outliers, so the head stays in 16 bits at int8 and int4."""
    mixture: Mixture | None = None

    def __attrs_post_init__(self) -> None:
        if min(self.vocab_size, self.width, self.layers, self.key_heads, self.head_size, self.context_length) < 1:
            raise ModelError("The model's config.json gives a size below 1.")
        if self.heads % self.key_heads:
            raise ModelError(f"The model's {self.heads} heads cannot share {self.key_heads} key heads evenly.")
        if self.rotary and (self.rotary.size % 2 or self.rotary.size > self.head_size):
            raise ModelError(f"A rotary size of {self.rotary.size} does not fit heads of {self.head_size}.")

    @property
    def layer_weights(self) -> int:
        attention = 2 * (self.heads + self.key_heads) * self.head_size
        mlps = (self.mixture.experts if self.mixture else 1) * (3 if self.gated else 2) * self.mlp_width
        return self.layers * self.width * (attention + mlps)


@attrs.frozen
class Linear:
    stored: Tensor | Quantised = attrs.field(alias="weight")
    """[output][input]"""
    bias: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        return as_tensor(self.stored)

    def split(self, sizes: list[int], groups: int = 1) -> list[Linear]:
        """Takes a fused layer apart. Each of its `groups` holds one run of each part, of these sizes."""
        outputs = groups * sum(sizes)
        for fused in (self.stored, self.bias):
            if fused is not None and len(fused) != outputs:
                raise _mismatch("fused attention layer", (len(fused),), (outputs,))
        parts = np.split(np.arange(outputs).reshape(groups, -1), np.cumsum(sizes)[:-1], axis=1)
        return [
            Linear(self.stored[rows], None if self.bias is None else self.bias[rows]) for rows in map(np.ravel, parts)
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
class Layer:
    """It has `up` and `down`, or in a mixture `router` and `experts`."""

    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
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
    head_norms: tuple[Norm, Norm] | None = None
    """QK-norm: an RMSNorm of each query head and one of each key head, before RoPE."""

    @property
    def mlps(self) -> Sequence[MLP]:
        return [MLP(up=self.up, down=self.down, gate=self.gate)] if self.up and self.down else self.experts


@attrs.frozen(kw_only=True)
class Decoder:
    """Tensors are views of the checkpoint's files, and layers are read one at a time.

    Every size is checked against the shape here, because the kernels trust it.
    """

    shape: DecoderShape
    stored_embedding: Tensor | Quantised = attrs.field(alias="embedding")
    embedding_scale: float = 1.0
    position_embedding: Tensor | None = None
    read_layer: Callable[[int], Layer]
    final_norm: Norm
    head: Linear

    def __attrs_post_init__(self) -> None:
        shape = self.shape
        _expect("embedding", Linear(self.stored_embedding), shape.vocab_size, shape.width)
        if self.position_embedding is not None:
            _expect("position embedding", Linear(self.position_embedding), shape.context_length, shape.width)
        _expect("final norm", self.final_norm, shape.width)
        _expect("head", self.head, shape.vocab_size, shape.width)

    @property
    def embedding(self) -> Tensor:
        return as_tensor(self.stored_embedding)

    def layer(self, index: int) -> Layer:
        shape, layer = self.shape, self.read_layer(index)
        queries, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
        sizes = {
            "attention_norm": (shape.width,),
            "query": (queries, shape.width),
            "key": (keys, shape.width),
            "value": (keys, shape.width),
            "output": (shape.width, queries),
            "mlp_norm": (shape.width,),
            "router": (len(layer.mlps), shape.width),
        }
        expanding = (shape.mlp_width, shape.width)
        mlp_sizes = {"up": expanding, "gate": expanding, "down": expanding[::-1]}
        for name, size in (sizes | mlp_sizes).items():
            for owner in layer.mlps if name in mlp_sizes else [layer]:
                if part := getattr(owner, name):
                    _expect(f"{name} of layer {index}", part, *size)
        for norm in layer.head_norms or ():
            _expect(f"QK-norm of layer {index}", norm, shape.head_size)
        if len(layer.mlps) != (count := shape.mixture.experts if shape.mixture else 1):
            raise _mismatch(f"list of MLPs of layer {index}", (len(layer.mlps),), (count,))
        return layer


def _expect(name: str, part: Linear | Norm, *size: int) -> None:
    if (found := tuple((part.stored if isinstance(part, Linear) else part.weight).shape)) != size:
        raise _mismatch(name, found, size)
    if part.bias is not None and tuple(part.bias.shape) != size[:1]:
        raise _mismatch(f"bias of the {name}", tuple(part.bias.shape), size[:1])


def _mismatch(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> ModelError:
    return ModelError(
        f"The model is damaged: the {name} has shape {list(found)}, but its config needs {list(expected)}."
    )
