"""What turns a GGUF file's tensors into those of a model in transformers' layout."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from configs.errors import ModelError
from llms.store.blocks import BlockMatrix

if TYPE_CHECKING:
    from torch import Tensor

Metadata = Mapping[str, Any]


@attrs.frozen
class Conversion:
    config: dict[str, Any]
    names: Mapping[str, str]
    """From GGUF's name to transformers', with `{}` for the layer, and another for the expert."""
    rearrange: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor
    fused: Mapping[str, Mapping[str, int]] = {}
    """For a tensor that holds several, the rows of each."""
    transposed: Collection[str] = ()
    """The kinds of matrix that transformers holds as [input][output]."""
    has_mtp: bool = False
    """Whether `names` also covers a head for multi-token prediction, in the layer after the last."""

    def stored(
        self, kind: str, layer: str, role: str, tensor: Tensor, encoding: str | None
    ) -> Iterator[tuple[str, Tensor | BlockMatrix]]:
        """What the store keeps of one tensor, by name. With an `encoding`, its rows are blocks of bytes."""
        is_transposed = role == "weight" and kind in self.transposed
        for target, values in self.convert(kind, layer, tensor):
            if encoding:
                yield f"{target}.{role}", BlockMatrix(encoding, values.numpy(), is_transposed)
            else:
                yield f"{target}.{role}", values.T if is_transposed else values

    def convert(self, kind: str, layer: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """A matrix's rows are only moved, so they may be blocks of bytes."""
        if rows := self.fused.get(kind):
            if sum(rows.values()) != len(tensor):
                raise ModelError(f"The GGUF file is damaged: its {kind} does not fit its numbers of heads.")
            for part, values in zip(rows, tensor.split(list(rows.values())), strict=True):
                yield from self.convert(part, layer, values)
        elif kind.endswith("_exps"):
            yield from ((self.names[kind].format(layer, expert), values) for expert, values in enumerate(tensor))
        else:
            yield self.names[kind].format(layer), self.rearrange(kind, tensor)


def fused_attention(config: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    queries, keys = (config["head_dim"] * config[heads] for heads in ("num_attention_heads", "num_key_value_heads"))
    return {"attn_qkv": {"attn_q": queries, "attn_k": keys, "attn_v": keys}}


def in_layers(prefix: str, **names: str) -> dict[str, str]:
    return {ours: f"{prefix}.{{}}.{theirs}" for ours, theirs in names.items()}
