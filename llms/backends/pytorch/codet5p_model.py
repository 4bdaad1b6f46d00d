"""Large CodeT5+, which transformers cannot load: two CodeGen stacks, joined by one cross-attention.

Modules are named as the checkpoint's tensors are. Inputs are [token][feature], with no batch dimension.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

# Takes queries, keys and values as [token][head][feature], and gives the mixed values in the same form.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# A fused projection is cut into this many groups, whatever the number of heads.
_GROUPS = 4


@attrs.frozen
class StackShape:
    width: int
    heads: int
    layers: int
    mlp_width: int
    rotary_size: int
    epsilon: float
    vocab_size: int

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "StackShape":
        width, heads = config["n_embd"], config["n_head"]
        rotary_size, mlp_width = config.get("rotary_dim") or width // heads, config.get("n_inner") or 4 * width
        return cls(
            width, heads, config["n_layer"], mlp_width, rotary_size, config["layer_norm_epsilon"], config["vocab_size"]
        )


def attend_to_all(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    q, k, v = (each.transpose(0, 1)[None].float() for each in (queries, keys, values))
    return nn.functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).to(values.dtype)


def _rotate(heads: Tensor, positions: Tensor, size: int) -> Tensor:
    frequencies = 1.0 / 10000 ** (torch.arange(0, size, 2, device=heads.device) / size)
    angles = positions.to(heads.device)[:, None, None] * frequencies
    a, b = heads[..., 0:size:2].float(), heads[..., 1:size:2].float()
    turned = torch.stack([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=-1)
    return torch.cat([turned.flatten(-2).to(heads.dtype), heads[..., size:]], dim=-1)


def _split(fused: Tensor, parts: int, heads: int) -> list[Tensor]:
    return [part.reshape(len(fused), heads, -1) for part in fused.view(len(fused), _GROUPS, parts, -1).unbind(2)]


class SelfAttention(nn.Module):
    def __init__(self, shape: StackShape) -> None:
        super().__init__()
        self.shape = shape
        self.qkv_proj = nn.Linear(shape.width, 3 * shape.width, bias=False)
        self.out_proj = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x: Tensor, positions: Tensor, attend: Attend) -> Any:
        queries, values, keys = _split(self.qkv_proj(x), 3, self.shape.heads)
        queries, keys = (_rotate(each, positions, self.shape.rotary_size) for each in (queries, keys))
        return self.out_proj(attend(queries, keys, values).flatten(1))


@attrs.frozen
class EncoderMemory:
    """Some rows of a step, and the keys and values that the encoder made of their prompt."""

    rows: slice
    keys: Tensor
    values: Tensor


class CrossAttention(nn.Module):
    def __init__(self, shape: StackShape) -> None:
        super().__init__()
        self.shape = shape
        self.q_attn = nn.Linear(shape.width, shape.width, bias=False)
        self.qkv_proj = nn.Linear(shape.width, 2 * shape.width, bias=False)
        self.out_proj = nn.Linear(shape.width, shape.width, bias=False)

    def remember(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        values, keys = _split(self.qkv_proj(memory), 2, self.shape.heads)
        return _rotate(keys, torch.arange(len(keys)), self.shape.rotary_size), values

    def forward(self, x: Tensor, positions: Tensor, memories: Sequence[EncoderMemory]) -> Tensor:
        out = torch.zeros_like(x)
        for memory in memories:
            queries = self.q_attn(x[memory.rows]).unflatten(1, (self.shape.heads, -1))
            queries = _rotate(queries, positions[memory.rows], self.shape.rotary_size)
            out[memory.rows] = self.out_proj(attend_to_all(queries, memory.keys, memory.values).flatten(1))
        return out


class MLP(nn.Module):
    def __init__(self, shape: StackShape) -> None:
        super().__init__()
        self.fc_in, self.fc_out = nn.Linear(shape.width, shape.mlp_width), nn.Linear(shape.mlp_width, shape.width)

    def forward(self, x: Tensor) -> Any:
        return self.fc_out(nn.functional.gelu(self.fc_in(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, shape: StackShape, crosses: bool) -> None:
        super().__init__()
        self.ln_1, self.attn, self.mlp = nn.LayerNorm(shape.width, shape.epsilon), SelfAttention(shape), MLP(shape)
        self.crossattention = CrossAttention(shape) if crosses else None

    def forward(self, x: Tensor, positions: Tensor, attend: Attend, memories: Sequence[EncoderMemory]) -> Any:
        normed = self.ln_1(x)
        x = x + self.attn(normed, positions, attend) + self.mlp(normed)
        return x + self.crossattention(normed, positions, memories) if self.crossattention else x


class Stack(nn.Module):
    def __init__(self, shape: StackShape, is_decoder: bool) -> None:
        super().__init__()
        self.wte = nn.Embedding(shape.vocab_size, shape.width)
        self.h = nn.ModuleList(Block(shape, is_decoder and index == shape.layers - 1) for index in range(shape.layers))
        self.ln_f = nn.LayerNorm(shape.width, shape.epsilon)

    def forward(self, ids: Tensor, positions: Tensor, attend: Attend, memories: Sequence[EncoderMemory] = ()) -> Any:
        x = self.wte(ids)
        for block in self.h:
            x = block(x, positions, attend, memories)
        return self.ln_f(x)


class CodeT5pModel(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        encoder, decoder = StackShape.read(config["encoder"]), StackShape.read(config["decoder"])
        self.context_length = min(config[side]["n_positions"] for side in ("encoder", "decoder"))
        self.encoder = Stack(encoder, is_decoder=False)
        self.enc_to_dec_proj = (
            nn.Identity() if encoder.width == decoder.width else nn.Linear(encoder.width, decoder.width)
        )
        parts = {
            "transformer": Stack(decoder, is_decoder=True),
            "lm_head": nn.Linear(decoder.width, decoder.vocab_size),
        }
        self.decoder: Any = nn.ModuleDict(parts)

    def encode(self, ids: Tensor) -> Any:
        """The keys and values for cross-attention."""
        memory = self.enc_to_dec_proj(self.encoder(ids, torch.arange(len(ids)), attend_to_all))
        return self.decoder.transformer.h[-1].crossattention.remember(memory)

    def forward(
        self, ids: Tensor, positions: Tensor, attend: Attend, memories: Sequence[EncoderMemory], wanted: list[int]
    ) -> Any:
        return self.decoder.lm_head(self.decoder.transformer(ids, positions, attend, memories)[wanted])

    def get_input_embeddings(self) -> Any:
        return self.decoder.transformer.wte

    def get_output_embeddings(self) -> Any:
        return self.decoder.lm_head
