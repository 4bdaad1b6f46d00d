"""Reads a folder in transformers' layout."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
import safetensors

from configs.errors import ModelError
from configs.pooling import POOLING, Pooling, Purpose
from configs.strict import decode_text, structure
from llms.backends.decoder import Linear, Norm
from llms.backends.quantised import Quantised, as_tensor
from llms.store import gptq, multimodal, mxfp4
from llms.store.blocks import BlockFile, BlockMatrix
from llms.text.tokenizer import added_tokens

if TYPE_CHECKING:
    import torch

# A key that tabstop adds to config.json: the names of what a converted model was made from.
NAMES = "tabstop_names"
# Another, in a model that keeps a GGUF file's blocks: what that file's quantisation is called.
QUANTISATION = "tabstop_quantisation"
# Quantised, each of these is one matrix in which the experts lie below each other.
_STACKED_EXPERTS = (".experts.gate_up_proj", ".experts.down_proj")
_WRAPPER = re.compile(
    r"^(?:(?:module|_orig_mod)\.)+|\b_(?:orig_mod|(?:fsdp_wrapped|checkpoint_wrapped|forward)_module)\."
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        # orjson reads a vocabulary in a third of the time, but refuses the Infinity that some configs hold.
        is_large = path.name == "tokenizer.json"
        content = orjson.loads(path.read_text(encoding="utf-8-sig")) if is_large else json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"The model is damaged: {path.name} is not valid JSON ({error}).") from None
    if not isinstance(content, dict):
        raise ModelError(f"The model is damaged: {path.name} does not hold a JSON object.")
    return content


def copy_small_file(source: Path, target: Path) -> None:
    """Text loses its byte-order mark, which transformers and tokenizers refuse."""
    data = source.read_bytes()
    if target.suffix in (".json", ".txt", ".jinja"):
        data = decode_text(data, f"The model's {target.name}").encode()
    target.write_bytes(data)


def unwrapped(name: str) -> str:
    """A tensor's name without what torch.compile, DDP, FSDP or Lightning added in training."""
    return _WRAPPER.sub("", name)


def open_safetensors(path: Path, framework: str = "pt") -> Any:
    try:
        return safetensors.safe_open(path, framework)
    except safetensors.SafetensorError as error:
        raise ModelError(f"The model is damaged: {path.name} cannot be read ({error}).") from None


class Config(dict[str, Any]):
    """config.json, with a clear error for a key that it lacks."""

    def __missing__(self, key: str) -> Any:
        raise ModelError(f"The model is damaged: its config.json has no {key!r}.")


class Description:
    """A checkpoint's small files, which are enough to tell its family before its weights are fetched."""

    def __init__(self, find: Callable[[str], Path | None]) -> None:
        self._find = find

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self._find(name)
        return read_json(path) if path else {}

    @functools.cached_property
    def config(self) -> Config:
        """Of a multimodal checkpoint, the text model's."""
        return Config(multimodal.text_config(self.json("config.json")))

    @property
    def pooling(self) -> Pooling | None:
        """None for a model that writes text."""
        return structure(Pooling, self.config[POOLING]) if POOLING in self.config else None

    @property
    def purpose(self) -> Purpose:
        return self.pooling.purpose if self.pooling else "generate"

    @property
    def is_encoder(self) -> bool:
        """Whether it reads each text whole, and so has no KV cache."""
        return self.pooling is not None and not self.pooling.is_causal

    @functools.cached_property
    def tokenizer_spec(self) -> dict[str, Any]:
        spec = self.json("tokenizer.json")
        # Nothing here reads the merges. As objects they would take memory that Python seldom gives back.
        if isinstance(model := spec.get("model"), dict) and "merges" in model:
            model["merges"] = orjson.Fragment(orjson.dumps(model["merges"]))
        return spec

    @functools.cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        config = self.json("special_tokens_map.json") | self.json("tokenizer_config.json")
        if template := self._find("chat_template.jinja"):
            config["chat_template"] = template.read_text(encoding="utf-8")
        return config

    @property
    def decoder_config(self) -> dict[str, Any]:
        """The part of a config in several parts that describes what writes the text."""
        return dict(self.config.get("decoder") or self.config.get("text_config") or self.config)

    @functools.cached_property
    def quantization_config(self) -> dict[str, Any] | None:
        settings = self.config.get("quantization_config") or None
        if not isinstance(settings, dict | None):
            raise ModelError("The model is damaged: the quantization_config in its config.json is not an object.")
        return settings

    @property
    def gptq_settings(self) -> dict[str, Any] | None:
        """The checkpoint's GPTQ settings, or None unless tabstop can read its tensors itself."""
        return self.quantization_config if gptq.is_native(self.quantization_config) else None

    @property
    def has_blocks(self) -> bool:
        return QUANTISATION in self.config

    @property
    def quantisation(self) -> str | None:
        """The quantisation's name, if the checkpoint holds integers that the native backend can run."""
        # Other architectures' MXFP4 checkpoints name and pack their tensors in other ways.
        if (self.quantization_config or {}).get("quant_method") == "mxfp4" and self.config["model_type"] == "gpt_oss":
            return "MXFP4"
        return f"GPTQ-Int{self.gptq_settings['bits']}" if self.gptq_settings else self.config.get(QUANTISATION)

    def token_ids(self, key: str) -> set[int]:
        """What the config and the generation config give for a key such as `eos_token_id`."""
        values = (config.get(key) for config in (self.config, self.decoder_config, self.json("generation_config.json")))
        return {
            each for value in values for each in (value if isinstance(value, list) else [value]) if each is not None
        }

    def has_token(self, spelling: str) -> bool:
        return any(token["content"] == spelling for token in added_tokens(self.tokenizer_spec, [spelling]))

    def has_marker(self, spelling: str) -> bool:
        """A token past the model's rows does not count."""
        rows = self.decoder_config.get("vocab_size")
        found = (token["id"] for token in added_tokens(self.tokenizer_spec, [spelling]) if token["content"] == spelling)
        return any(not isinstance(rows, int) or token < rows for token in found)


class Checkpoint(Description):
    """Tensors are mapped from their files, so they take no memory of their own.

    `find` and `tensor` dequantise. The other methods leave a quantised matrix as it is.
    """

    def __init__(self, path: Path, require_intact: Callable[[], None] = lambda: None) -> None:
        super().__init__(lambda name: path / name if (path / name).is_file() else None)
        self.path, self._require_intact = path, require_intact

    def require_intact(self) -> None:
        """Refuses weights that have changed in the store. It is for code that reads the files in `path` itself."""
        self._require_intact()

    @functools.cached_property
    def _readers(self) -> dict[str, Callable[[], torch.Tensor | BlockMatrix]]:
        readers: dict[str, Callable[[], Any]] = {}
        for path in sorted(self.path.glob("*.safetensors")):
            file = open_safetensors(path)
            readers |= {unwrapped(name): functools.partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
            if self.has_blocks:
                blocks = BlockFile(path)
                readers |= {name: functools.partial(blocks.matrix, name) for name in blocks.names}
        if self.config == self.json("config.json"):
            return readers
        return {own: readers[name] for name, own in multimodal.text_names(readers).items()}

    @functools.cached_property
    def quantization_config(self) -> dict[str, Any] | None:
        """Early GPTQ checkpoints have it in a file of its own. That file may also be left over beside floats."""
        is_early = (self.path / "quantize_config.json").exists() and any(
            name.endswith(".qweight") for name in self.names
        )
        if (settings := super().quantization_config) or not is_early:
            return settings
        return {"quant_method": "gptq"} | self.json("quantize_config.json")

    @property
    def names(self) -> list[str]:
        return list(self._readers)

    def find_stored(self, name: str) -> torch.Tensor | Quantised | None:
        """A checkpoint of the bare model lacks the first part of each name, such as `transformer.`."""
        self.require_intact()
        for each in (name, name.partition(".")[2]):
            if each in self._readers:
                return self._readers[each]()
            if f"{each}_blocks" in self._readers:
                return mxfp4.read_matrix(each, self.tensor(f"{each}_blocks"), self.tensor(f"{each}_scales"))
            layer = each.removesuffix(".weight")
            if f"{layer}.qweight" in self._readers and self.gptq_settings:
                return gptq.read_matrix(self.gptq_settings, layer, self.find)
        return None

    def stored(self, name: str) -> torch.Tensor | Quantised:
        if (found := self.find_stored(name)) is None:
            raise ModelError(f"The model is damaged: it has no tensor {name}.")
        return found

    def find(self, name: str) -> torch.Tensor | None:
        return None if (found := self.find_stored(name)) is None else _as_transformers_holds(found)

    def tensor(self, name: str) -> torch.Tensor:
        if isinstance(stored := self.stored(name), Quantised) and name.endswith(_STACKED_EXPERTS):
            experts = self.config.get("num_local_experts") or self.config["num_experts"]
            stacked: torch.Tensor = stored.dequantise().view(experts, -1, stored.shape[1])
            return stacked.mT if self.config["model_type"] == "gpt_oss" else stacked
        return _as_transformers_holds(stored)

    def linear(self, name: str, bias: bool = True, transposed: bool = False) -> Linear:
        weight = self.stored(f"{name}.weight")
        if isinstance(weight, BlockMatrix) and weight.is_transposed != transposed:
            weight = _as_transformers_holds(weight)
        if transposed and not isinstance(weight, Quantised):
            weight = weight.T
        return Linear(weight, self.tensor(f"{name}.bias") if bias else None)

    def norm(self, name: str, bias: bool = True) -> Norm:
        return Norm(self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias") if bias else None)

    def stored_embedding_and_head(
        self, name: str, tied_by_default: bool
    ) -> tuple[torch.Tensor | Quantised, torch.Tensor | Quantised]:
        """A tied pair may be saved under either name, or both."""
        embedding, head = self.find_stored(f"{name}.weight"), self.find_stored("lm_head.weight")
        if self.config.get("tie_word_embeddings", tied_by_default):
            embedding, head = (head if embedding is None else embedding), (embedding if head is None else head)
        if embedding is None or head is None:
            return self.stored(f"{name}.weight"), self.stored("lm_head.weight")
        return embedding, head


def _as_transformers_holds(stored: torch.Tensor | Quantised) -> torch.Tensor:
    return stored.dequantise().T if isinstance(stored, BlockMatrix) and stored.is_transposed else as_tensor(stored)
