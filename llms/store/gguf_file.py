"""A GGUF file from llama.cpp or Ollama, read as a checkpoint in transformers' layout."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from configs.errors import ModelError
from llms.store import gguf_architectures
from llms.store.gguf_tokenizer import write_tokenizer
from llms.store.sources import Converted, fingerprint

if TYPE_CHECKING:
    import torch


def is_gguf(path: Path) -> bool:
    """By its first bytes: Ollama's files have no ending."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


class Metadata(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise ModelError(f"The GGUF file is damaged: it has no {key}.")


class GGUFFile(Converted):
    def __init__(self, path: Path, needs_tokenizer: bool) -> None:
        self._path, self._needs_tokenizer = path.resolve(), needs_tokenizer
        self.name = str(self._path)

    @property
    def title(self) -> str:
        return self._path.name.removesuffix(".gguf")

    @functools.cached_property
    def version(self) -> str:
        return fingerprint([self._path])

    @functools.cached_property
    def _reader(self) -> Any:
        import gguf

        try:
            return gguf.GGUFReader(self._path)
        except Exception as error:
            raise ModelError(f"The GGUF file is damaged or cut short ({type(error).__name__}: {error}).") from None

    @functools.cached_property
    def _metadata(self) -> Metadata:
        """With the architecture's name taken off the keys that start with it."""
        values = Metadata({key: field.contents() for key, field in self._reader.fields.items()})
        if values.get("split.count", 1) > 1:
            raise ModelError("This GGUF file is one part of several; join them with `llama-gguf-split --merge`.")
        return Metadata(
            {key.removeprefix(f"{values['general.architecture']}."): value for key, value in values.items()}
        )

    @functools.cached_property
    def _tensors(self) -> Mapping[str, Any]:
        return {tensor.name: tensor for tensor in self._reader.tensors}

    @functools.cached_property
    def _conversion(self) -> gguf_architectures.Conversion:
        return gguf_architectures.conversion_for(self._metadata, self._tensors)

    def write_files(self, folder: Path) -> None:
        ends = (self._metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot"))
        common = {
            "vocab_size": len(self._tensors["token_embd.weight"].data) if "token_embd.weight" in self._tensors else 0,
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "bos_token_id": self._metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": [token for token in ends if token is not None] or None,
            "dtype": "float16",
            # The file is quantised already, so 16 bits would only be slower.
            "tabstop_precision": "int8",
        }
        (folder / "config.json").write_text(json.dumps(self._conversion.config | common, indent=1))
        if self._needs_tokenizer:
            write_tokenizer(self._metadata, folder)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in self._tensors.items():
            if name == "rope_freqs.weight":  # the config has it
                continue
            parts = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
            if not parts or parts[2] not in self._conversion.names:
                raise ModelError(f"The GGUF file has a tensor {name}, which tabstop does not know how to read.")
            layer, kind, role = parts.groups()
            yield (
                f"{self._conversion.names[kind].format(layer)}.{role}",
                self._conversion.rearrange(kind, _dequantise(tensor)),
            )


def _dequantise(tensor: Any) -> torch.Tensor:
    import gguf
    import torch

    def widen(data: Any) -> torch.Tensor:
        try:
            return torch.tensor(gguf.dequantize(data, tensor.tensor_type))
        except NotImplementedError:
            raise ModelError(f"The GGUF type {tensor.tensor_type.name} cannot be read.") from None

    if tensor.data.ndim == 1:
        return widen(tensor.data)
    # A few rows at a time, so that a large matrix never exists in float32.
    return torch.cat([widen(tensor.data[row : row + 1024]).half() for row in range(0, len(tensor.data), 1024)])
