"""A model in one GGUF file or several. Only their headers are read until its weights are asked for."""

from __future__ import annotations

import collections
import functools
import hashlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from configs.errors import ModelError
from llms.store.blocks import BlockMatrix
from llms.store.checkpoint import NAMES, QUANTISATION
from llms.store.gguf import architectures, choice
from llms.store.gguf.conversion import Conversion
from llms.store.gguf.header import Header, Metadata, TensorInfo, damaged, read_header
from llms.store.gguf.tokenizer import end_tokens, write_tokenizer
from llms.store.sources import Converted, Folder, Sizes, Source, fingerprint

if TYPE_CHECKING:
    import torch

# Part of each version. Raise it when the conversion changes, so that a file is imported again.
_CONVERSION = 3
_ROPE_TABLE = "rope_freqs.weight"
_FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Types in published files that the gguf package cannot name: llama.cpp's retired and newest, and ik_llama.cpp's own.
_OTHER_TYPES = {
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    42: "Q2_0",
    43: "F8_E4M3",
    133: "Q6_0",
    137: "IQ2_K",
    138: "IQ3_K",
    139: "IQ4_K",
    140: "IQ5_K",
    141: "IQ6_K",
    144: "IQ4_KS",
    145: "IQ2_KS",
    146: "IQ4_KSS",
    152: "IQ5_KS",
    153: "IQ2_KT",
    154: "IQ3_KT",
    155: "IQ4_KT",
    156: "IQ3_KS",
    157: "IQ2_KL",
}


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
        tensors = (self._tensors | self._mtp_tensors).values()
        return Sizes(to_download, to_store=sum(math.prod(_byte_shape(tensor)) for _, tensor in tensors))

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
        """Each with the file that holds it. Last layers that only predict further tokens are left out."""
        count, spare = (self._metadata.get(key, 0) for key in ("block_count", "nextn_predict_layers"))
        return {
            name: (part, tensor)
            for part, each in self._headers.items()
            for name, tensor in each.tensors.items()
            if not (spare and (layer := re.match(r"blk\.(\d+)", name)) and int(layer[1]) >= count - spare)
        }

    @functools.cached_property
    def _mtp_tensors(self) -> dict[str, tuple[str, TensorInfo]]:
        """Those of the first such layer, if it can be run. A copy of the embedding or the head there is not needed."""
        conversion = self._conversion
        prefix = f"blk.{conversion.config['num_hidden_layers']}." if conversion.has_mtp else None
        return {
            name: (part, tensor)
            for part, each in self._headers.items()
            for name, tensor in each.tensors.items()
            if prefix and name.startswith(prefix) and _parsed(name)[1] in conversion.names
        }

    @functools.cached_property
    def _conversion(self) -> Conversion:
        metadata = Metadata(self._metadata | self._rope_table() | {"vocab_size": self._vocab_size})
        conversion = architectures.conversion_for(metadata, self._tensors)
        for name, (_, tensor) in self._tensors.items():
            _type_of(tensor)  # refuses one that cannot be read
            if name != _ROPE_TABLE and _parsed(name)[1] not in (*conversion.names, *conversion.fused):
                raise ModelError(f"The GGUF file has a tensor {name}, which tabstop does not know how to read.")
        return conversion

    @property
    def _vocab_size(self) -> int:
        return self._tensors["token_embd.weight"][1].shape[0] if "token_embd.weight" in self._tensors else 0

    def _rope_table(self) -> dict[str, list[float]]:
        if _ROPE_TABLE not in self._tensors:
            return {}
        part, table = self._tensors[_ROPE_TABLE]
        return {"rope.table": list(memoryview(self._source.read(part, table.start, 4 * table.elements)).cast("f"))}

    def write_files(self, folder: Path) -> None:
        metadata = self._metadata
        config = self._conversion.config | {
            "vocab_size": self._vocab_size,
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": end_tokens(metadata) or None,
            **self._number_types(),
            NAMES: [self.title, *(metadata[key] for key in ("general.name", "tokenizer.ggml.pre") if key in metadata)],
        }
        (folder / "config.json").write_text(json.dumps(config, indent=1))
        if self._needs_tokenizer:
            write_tokenizer(metadata, folder)

    def _number_types(self) -> dict[str, str]:
        import gguf

        weights: collections.Counter[str] = collections.Counter()
        for _, tensor in self._tensors.values():
            weights[_type_of(tensor).name] += tensor.elements
        kinds = [kind for kind, _ in weights.most_common()]
        if not (quantised := [kind for kind in kinds if kind not in _FLOAT_TYPES]):
            return {"dtype": _FLOAT_TYPES[kinds[0]] if kinds else "float32"}
        mixes = {each.value: each.name.removeprefix("MOSTLY_") for each in gguf.LlamaFileType if "Q" in each.name}
        return {"dtype": "float16", QUANTISATION: mixes.get(self._metadata.get("general.file_type"), quantised[0])}

    def tensors(self) -> Iterator[tuple[str, torch.Tensor | BlockMatrix]]:
        paths = {part: self._source.fetch(part) for part in self._parts}
        for name, (part, tensor) in self._tensors.items():
            if name == _ROPE_TABLE:  # the config has it
                continue
            layer, kind, role = _parsed(name)
            yield from self._conversion.stored(kind, layer, role, *_read(paths[part], tensor))
        for name, (part, tensor) in self._mtp_tensors.items():
            layer, kind, role = _parsed(name)
            for target, values in self._conversion.stored(kind, layer, role, *_read(paths[part], tensor)):
                yield target.replace(f"model.layers.{layer}.", "mtp.layers.0."), values


def _parsed(name: str) -> tuple[str, ...]:
    """A tensor's layer, its kind, and whether it is a weight or a bias."""
    found = re.fullmatch(r"(?:blk\.(\d+)\.)?((?:nextn\.)?\w+(?:\.scale)?)(?:\.(weight|bias))?", name)
    return found.groups("") if found else ("", name, "")


def _type_of(tensor: TensorInfo) -> Any:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(tensor.type_code)
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, NotImplementedError):
        names = _OTHER_TYPES | {each.value: each.name for each in gguf.GGMLQuantizationType}
        name = names.get(tensor.type_code, f"number {tensor.type_code}")
        raise ModelError(f"The GGUF type {name} cannot be read; choose another quantisation, such as Q4_K_M.") from None
    return kind


def _byte_shape(tensor: TensorInfo) -> tuple[int, ...]:
    import gguf

    try:
        return tuple(gguf.quant_shape_to_byte_shape(tensor.shape, _type_of(tensor)))
    except (ValueError, IndexError):
        raise damaged() from None


def _read(path: Path, tensor: TensorInfo) -> tuple[torch.Tensor, str | None]:
    """Floats, or rows of bytes and the name of their type."""
    import gguf
    import torch

    kind, shape = _type_of(tensor), _byte_shape(tensor)
    if tensor.start + math.prod(shape) > path.stat().st_size:
        raise damaged()
    data = np.fromfile(path, np.uint8, math.prod(shape), offset=tensor.start).reshape(shape)
    if len(shape) == 1:
        return torch.from_numpy(gguf.dequantize(data, kind)), None
    if kind.name in _FLOAT_TYPES:
        return torch.from_numpy(data).view(getattr(torch, _FLOAT_TYPES[kind.name])), None
    return torch.from_numpy(data), kind.name
