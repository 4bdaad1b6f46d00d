"""GPTQ's matrices, as AutoGPTQ and GPTQModel save them and ExLlama reads them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import NDArray

from configs.errors import ModelError
from llms.backends.decoder import NotNativeError
from llms.backends.quantised import ZERO_STEPS, Integers, Quantised

if TYPE_CHECKING:
    import torch

# The inputs that a tile scales together.
_RUN = 32


def is_native(settings: Any) -> bool:
    """Whether a checkpoint's `quantization_config` is one whose integers the native backend runs."""
    return (
        isinstance(settings, Mapping)
        and settings.get("quant_method") == "gptq"
        and _layout(settings) in ("gptq", "gptq_v2")
        and (settings.get("bits") == 4 or (settings.get("bits") == 8 and settings.get("sym", True)))
        and isinstance(settings.get("group_size", 128), int)
        and max(0, settings.get("group_size", 128)) % _RUN == 0
        and settings.get("pack_dtype", "int32") == "int32"
        and not any(settings.get(key) for key in ("dynamic", "rotation", "adapter", "is_marlin_format"))
    )


def _layout(settings: Mapping[str, Any]) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


@attrs.frozen(eq=False)
class GPTQMatrix(Quantised):
    """A weight is `scale * (integer - zero)`, with those of its input's group."""

    bits: int
    words: NDArray[np.int32]
    """[output][word], where a word holds several inputs' integers, the first in its lowest bits."""
    scales: torch.Tensor
    """[output][group]"""
    zeros: NDArray[np.uint8]
    groups: NDArray[np.intp]
    """Each input's group. With act-order, a group's inputs lie scattered."""
    input_order: NDArray[np.intp]

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return "zero-point-4" if self.bits == 4 else "Q8_0"

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return len(self.words), len(self.groups)

    def __getitem__(self, rows: NDArray[np.intp]) -> GPTQMatrix:
        return attrs.evolve(self, words=self.words[rows], scales=self.scales[rows], zeros=self.zeros[rows])

    def integers(self) -> Integers:
        values, runs = (
            _unpack(self.words, self.bits).take(self.input_order, axis=1),
            self.groups[self.input_order[::_RUN]],
        )
        scales = self.scales.half().numpy()[:, runs]
        if self.bits == 8:
            return Integers((values - np.uint8(128)).view(np.int8), (scales,))
        return Integers(values, (scales, self.zeros[:, runs] * np.uint8(ZERO_STEPS)))

    def floats(self) -> NDArray[np.float32]:
        centred = _unpack(self.words, self.bits).astype(np.float32) - self.zeros[:, self.groups]
        centred *= self.scales.float().numpy()[:, self.groups]
        return centred


def read_matrix(settings: Mapping[str, Any], name: str, find: Callable[[str], torch.Tensor | None]) -> GPTQMatrix:
    words, zeros, scales, groups = (find(f"{name}.{part}") for part in ("qweight", "qzeros", "scales", "g_idx"))
    bits = settings["bits"]
    damaged = ModelError(f"The model is damaged: the GPTQ tensors of {name} do not fit each other.")
    if words is None or zeros is None or scales is None or {words.ndim, zeros.ndim, scales.ndim} != {2}:
        raise damaged
    if groups is None and settings.get("desc_act") and len(scales) > 1:
        raise ModelError(f"The model is damaged: it uses act-order, but has no tensor {name}.g_idx.")
    inputs, size = len(words) * 32 // bits, settings.get("group_size", 128)
    group_of = np.arange(inputs) // (size if size > 0 else inputs) if groups is None else groups.long().numpy()
    packed_zeros = zeros.numpy()
    if _layout(settings) == "gptq":
        # The first format stores each zero point less one. A zero point of 0 has borrowed from its neighbour.
        packed_zeros = packed_zeros + np.int32(0x11111111 if bits == 4 else 0x01010101)
    zero_points = _unpack(packed_zeros, bits)
    if (
        {words.element_size(), zeros.element_size()} != {4}
        or zero_points.shape != scales.shape
        or scales.shape[1] != words.shape[1]
        or group_of.shape != (inputs,)
        or not 0 <= group_of.min() <= group_of.max() < len(scales)
    ):
        raise damaged
    order = np.argsort(group_of, kind="stable")
    if inputs % _RUN or np.ptp(group_of[order].reshape(-1, _RUN), axis=1).any():
        raise NotNativeError(f"GPTQ groups whose sizes are not multiples of {_RUN}")
    if bits == 8 and (zero_points != 128).any():
        raise NotNativeError("8-bit GPTQ with zero points")
    return GPTQMatrix(bits, words.numpy().T, scales.T, zero_points.T, group_of, order)


def _unpack(words: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
    packed = np.ascontiguousarray(words).view(np.uint8)
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], axis=2).reshape(len(packed), -1)
