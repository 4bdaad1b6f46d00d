"""What a list of models says about one. It comes from the stored files, so that listing loads nothing."""

import math
from pathlib import Path
from typing import Self

import attrs
import bentoml

from configs import fim
from llms.base import LLM
from llms.chat import template
from llms.store import bento, room
from llms.store.blocks import BlockFile
from llms.store.checkpoint import Checkpoint, open_safetensors

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "context_length")


@attrs.frozen(kw_only=True)
class Abilities:
    """They are certain only once the model has been loaded: a small KV cache, for one, shortens the context."""

    context_length: int | None
    fills_in_the_middle: bool
    fim_format: str | None
    device: str | None = None

    @classmethod
    def of_loaded(cls, llm: LLM) -> Self:
        facts = llm.model_facts
        return cls(
            context_length=llm.backend.context_length,
            fills_in_the_middle=facts.fills_in_the_middle,
            fim_format=facts.fim_format.name if facts.fim_format else None,
            device=llm.backend.device,
        )

    @classmethod
    def expected(cls, llm: LLM, stored: bentoml.Model) -> Self:
        checkpoint = Checkpoint(Path(stored.path))
        form = (
            None if llm.settings.fim_format == fim.NO_FORMAT else llm.config_for_stored(stored, checkpoint).fim_format
        )
        limits = (llm.settings.context_length, *map(checkpoint.decoder_config.get, _CONTEXT_KEYS))
        return cls(
            context_length=min((each for each in limits if isinstance(each, int)), default=None),
            fills_in_the_middle=form is not None,
            fim_format=form.name if form else None,
        )


@attrs.frozen(kw_only=True)
class Card:
    architecture: str
    precision: str
    stored_bytes: int
    weight_bytes: int
    """An estimate, for the loaded model."""
    chat_template: str | None
    is_instruct: bool

    @classmethod
    def read(cls, llm: LLM, stored: bentoml.Model) -> Self:
        checkpoint, own_file = Checkpoint(Path(stored.path)), llm.settings.chat_template
        weights = sum(path.stat().st_size for path in checkpoint.path.glob("*.safetensors"))
        weight_bytes, precision = room.loaded_size(weights, checkpoint, llm.settings)
        source = template.read_template(own_file) if own_file else template.own_source(checkpoint.tokenizer_config)
        # Qwen's base models come with the template of its instruct models, but not with the EOS token that it uses.
        is_base = "<|im_end|>" in (source or "") and "<|endoftext|>" in str(
            checkpoint.tokenizer_config.get("eos_token")
        )
        return cls(
            architecture=checkpoint.config["model_type"],
            precision=precision,
            stored_bytes=bento.size_on_disk(stored),
            weight_bytes=weight_bytes,
            chat_template=source,
            is_instruct=bool(own_file or (source and not is_base)),
        )


def count_parameters(stored: bentoml.Model) -> int:
    """From the files' headers."""
    checkpoint, count = Checkpoint(Path(stored.path)), 0
    per_word = 32 // (checkpoint.config.get("quantization_config") or {}).get("bits", 4)
    for path in checkpoint.path.glob("*.safetensors"):
        file, blocks = open_safetensors(path, "numpy"), BlockFile(path) if checkpoint.has_blocks else None
        for name in file.keys():  # noqa: SIM118
            shape = blocks.matrix(name).shape if blocks and name in blocks.names else file.get_slice(name).get_shape()
            count += math.prod(shape) * (per_word if name.endswith(".qweight") else 1)
    return count
