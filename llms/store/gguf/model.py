"""A model in one GGUF file or several. Only their headers are read until its weights are asked for."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from configs.errors import ModelError
from llms.store.checkpoint import NAMES
from llms.store.gguf import architectures, choice
from llms.store.gguf.header import Header, Metadata, TensorInfo, damaged, read_header
from llms.store.gguf.tokenizer import end_tokens, write_tokenizer
from llms.store.sources import Converted, Folder, Sizes, Source, fingerprint

if TYPE_CHECKING:
    import torch

# Part of each version. Raise it when the conversion changes, so that a file is imported again.
_CONVERSION = 2
_ROPE_TABLE = "rope_freqs.weight"


class GGUFModel(Converted):
    def __init__(self, source: Source, file: str, name: str, needs_tokenizer: bool) -> None:
        self._source, self._parts = source, choice.parts_of(source, file)
        self.name, self._needs_tokenizer = name, needs_tokenizer

    @property
    def title(self) -> str:
        return choice.stem_of(self._parts[0])

    @functools.cached_property
    def version(self) -> str:
        is_local = isinstance(self._source, Folder)
        files = fingerprint(list(map(self._source.fetch, self._parts))) if is_local else self._source.version
        return hashlib.sha256(f"{_CONVERSION} {self.name} {files}".encode()).hexdigest()

    def weight_sizes(self) -> Sizes:
        to_download = sum(self._source.sizes(part).to_download for part in self._parts)
        return Sizes(to_download, to_store=2 * sum(tensor.elements for _, tensor in self._tensors.values()))

    @functools.cached_property
    def _headers(self) -> dict[str, Header]:
        return {part: read_header(functools.partial(self._source.read, part)) for part in self._parts}

    @functools.cached_property
    def _metadata(self) -> Metadata:
        """With the architecture's name taken off the keys that start with it."""
        values = self._headers[self._parts[0]].metadata
        if (count := values.get("split.count") or 1) != len(self._parts):
            raise ModelError(
                f"This GGUF file is one part of {count}; their names must end as in -00001-of-{count:05}.gguf."
            )
        return Metadata(
            {key.removeprefix(f"{values['general.architecture']}."): value for key, value in values.items()}
        )

    @functools.cached_property
    def _tensors(self) -> dict[str, tuple[str, TensorInfo]]:
        """Each with the file that holds it."""
        return {name: (part, tensor) for part, each in self._headers.items() for name, tensor in each.tensors.items()}

    @functools.cached_property
    def _conversion(self) -> architectures.Conversion:
        conversion = architectures.conversion_for(Metadata(self._metadata | self._rope_table()), self._tensors)
        for name, (_, tensor) in self._tensors.items():
            _require_readable(tensor)
            if name != _ROPE_TABLE and _parsed(name)[1] not in (*conversion.names, *conversion.fused):
                raise ModelError(f"The GGUF file has a tensor {name}, which tabstop does not know how to read.")
        return conversion

    def _rope_table(self) -> dict[str, list[float]]:
        if _ROPE_TABLE not in self._tensors:
            return {}
        part, table = self._tensors[_ROPE_TABLE]
        return {"rope.table": list(memoryview(self._source.read(part, table.start, 4 * table.elements)).cast("f"))}

    def write_files(self, folder: Path) -> None:
        metadata = self._metadata
        config = self._conversion.config | {
            "vocab_size": self._tensors["token_embd.weight"][1].shape[0] if "token_embd.weight" in self._tensors else 0,
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": end_tokens(metadata) or None,
            "dtype": "float16",
            # The file is quantised already, so 16 bits would only be slower.
            "tabstop_precision": "int8",
            NAMES: [self.title, *(metadata[key] for key in ("general.name", "tokenizer.ggml.pre") if key in metadata)],
        }
        (folder / "config.json").write_text(json.dumps(config, indent=1))
        if self._needs_tokenizer:
            write_tokenizer(metadata, folder)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        paths = {part: self._source.fetch(part) for part in self._parts}
        for name, (part, tensor) in self._tensors.items():
            if name != _ROPE_TABLE:  # the config has it
                layer, kind, role = _parsed(name)
                for target, values in self._conversion.convert(kind, layer, _dequantise(paths[part], tensor)):
                    yield f"{target}.{role}", values


def _parsed(name: str) -> tuple[str, ...]:
    """A tensor's layer, its kind, and whether it is a weight or a bias."""
    found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
    return found.groups("") if found else ("", name, "")


def _require_readable(tensor: TensorInfo) -> None:
    import gguf
    import numpy as np

    try:
        kind = gguf.GGMLQuantizationType(tensor.type_code)
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, NotImplementedError):
        name = {each.value: each.name for each in gguf.GGMLQuantizationType}.get(tensor.type_code, tensor.type_code)
        raise ModelError(f"The GGUF type {name} cannot be read; choose another quantisation.") from None


def _dequantise(path: Path, tensor: TensorInfo) -> torch.Tensor:
    import gguf
    import numpy as np
    import torch

    kind = gguf.GGMLQuantizationType(tensor.type_code)
    try:
        *_, row_bytes = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        rows: Any = np.memmap(path, np.uint8, "r", tensor.start, (tensor.elements // tensor.shape[-1], row_bytes))
    except ValueError:
        raise damaged() from None
    number_type = torch.float32 if len(tensor.shape) == 1 else torch.float16
    # A few rows at a time, so that a large matrix never exists in float32.
    pieces = (torch.tensor(gguf.dequantize(rows[row : row + 1024], kind)) for row in range(0, len(rows), 1024))
    return torch.cat([piece.to(number_type) for piece in pieces]).reshape(tensor.shape)
