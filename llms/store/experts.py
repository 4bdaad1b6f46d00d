"""Reads a layer's mixture of experts, in any of the layouts that checkpoints have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from configs.errors import ModelError
from llms.backends.decoder import MLP, BranchNorms, Linear, Norm
from llms.backends.quantised import Quantised
from llms.store.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

_QWEN_NAMES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
_STACKED = ("gate_up_proj", "down_proj")


def read_mlp(checkpoint: Checkpoint, name: str, names: Mapping[str, str] = _QWEN_NAMES) -> MLP:
    """A gated one without biases."""
    return MLP(**{part: checkpoint.linear(f"{name}.{own}", bias=False) for part, own in names.items()})


def read_experts(checkpoint: Checkpoint, block: str, count: int) -> tuple[Linear, list[MLP]]:
    """The router, and the experts."""
    is_mixtrals = checkpoint.find_stored(f"{block}.block_sparse_moe.gate.weight") is not None
    mixture, names = (f"{block}.block_sparse_moe", _MIXTRAL_NAMES) if is_mixtrals else (f"{block}.mlp", _QWEN_NAMES)
    router = checkpoint.linear(f"{mixture}.gate", bias=False)
    if checkpoint.find_stored(f"{mixture}.experts.gate_up_proj") is None:
        return router, [read_mlp(checkpoint, f"{mixture}.experts.{n}", names) for n in range(count)]
    return router, _stacked_experts(checkpoint, f"{mixture}.experts", count)


def _stacked_experts(checkpoint: Checkpoint, name: str, count: int) -> list[MLP]:
    """As transformers holds them in memory: in two tensors, with each gate above what it multiplies."""
    experts = []
    for both, down in zip(*(_unstacked(checkpoint, f"{name}.{part}", count) for part in _STACKED), strict=True):
        gate, up = _rows(both, slice(len(both) // 2)), _rows(both, slice(len(both) // 2, None))
        experts.append(MLP(gate=Linear(gate), up=Linear(up), down=Linear(down)))
    return experts


def read_branched_experts(checkpoint: Checkpoint, block: str, count: int) -> dict[str, Any]:
    """As Gemma 4 has them: beside the layer's MLP, and with norms of their own. These are fields of a `Layer`."""

    def norm(name: str) -> Norm:
        return checkpoint.norm(f"{block}.{name}", bias=False)

    router_scale = checkpoint.tensor(f"{block}.router.scale").float()
    return {
        "shared_expert": read_mlp(checkpoint, f"{block}.mlp"),
        "router": checkpoint.linear(f"{block}.router.proj", bias=False),
        "experts": _stacked_experts(checkpoint, f"{block}.experts", count),
        "expert_scales": checkpoint.tensor(f"{block}.router.per_expert_scale"),
        "branch_norms": BranchNorms(
            before_router=Norm(router_scale * len(router_scale) ** -0.5),
            before_experts=norm("pre_feedforward_layernorm_2"),
            after_experts=norm("post_feedforward_layernorm_2"),
            after_shared=norm("post_feedforward_layernorm_1"),
        ),
    }


def read_interleaved_experts(checkpoint: Checkpoint, name: str, count: int) -> list[MLP]:
    """As gpt-oss has them: with biases, and with the gate's outputs alternating with those that they multiply."""
    weights = [_unstacked(checkpoint, f"{name}.{part}", count, transposed=True) for part in _STACKED]
    biases = [checkpoint.tensor(f"{name}.{part}_bias") for part in _STACKED]
    experts = []
    for both, down, both_biases, down_biases in zip(*weights, *biases, strict=True):
        gate, up = (Linear(_rows(both, slice(first, None, 2)), both_biases[first::2]) for first in (0, 1))
        experts.append(MLP(gate=gate, up=up, down=Linear(down, down_biases)))
    return experts


def _unstacked(checkpoint: Checkpoint, name: str, count: int, transposed: bool = False) -> list[Tensor | Quantised]:
    """Quantised experts lie below each other in one matrix, and are never `transposed`."""
    stacked = checkpoint.stored(name)
    if isinstance(stacked, Quantised):
        return [stacked[rows] for rows in np.array_split(np.arange(len(stacked)), count)]
    if stacked.ndim != 3 or len(stacked) != count:
        raise ModelError(f"The model is damaged: {name} does not hold {count} experts.")
    return list(stacked.mT if transposed else stacked)


def _rows(matrix: Tensor | Quantised, rows: slice) -> Tensor | Quantised:
    return matrix[np.arange(len(matrix))[rows]] if isinstance(matrix, Quantised) else matrix[rows]
