"""Reads a GGUF file's header. The gguf package needs the whole file for that, and seconds for a vocabulary."""

import math
import struct
from collections.abc import Callable
from typing import Any

import attrs

from configs.errors import ModelError

MAGIC = b"GGUF"
# The format of each type of number, by its code.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_FIRST_READ, _LARGEST_HEADER = 1 << 16, 1 << 27


class Metadata(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise ModelError(f"The GGUF file is damaged: it has no {key}.")


@attrs.frozen
class TensorInfo:
    shape: tuple[int, ...]
    """In NumPy's order."""
    type_code: int
    start: int
    """In the file."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@attrs.frozen
class Header:
    metadata: Metadata
    tensors: dict[str, TensorInfo]


def read_header(read: Callable[[int, int], bytes]) -> Header:
    """`read` gives so many bytes from a position, which may be those of a file that has not been downloaded."""
    reader = _Reader(read)
    if reader.take(4) != MAGIC:
        raise ModelError(
            "This is not a GGUF file, whatever its name says; a pointer of Git LFS is not the file itself."
        )
    version, tensor_count, value_count = reader.numbers("IQQ")
    if version not in (2, 3):
        raise ModelError(f"tabstop reads little-endian GGUF files of version 2 and 3, not {version}.")
    metadata = Metadata({reader.text(): reader.value(*reader.numbers("I")) for _ in range(value_count)})
    entries = {reader.text(): reader.numbers(f"{reader.numbers('I')[0]}QIQ") for _ in range(tensor_count)}
    data_start = reader.position + -reader.position % (metadata.get("general.alignment") or 32)
    tensors = {
        name: TensorInfo(tuple(reversed(dimensions)), type_code, data_start + offset)
        for name, (*dimensions, type_code, offset) in entries.items()
    }
    return Header(metadata, tensors)


def damaged() -> ModelError:
    return ModelError("The GGUF file is damaged or cut short; download it again.")


class _Reader:
    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        self._read, self._data, self.position = read, b"", 0

    def take(self, count: int) -> bytes:
        start, end = self.position, self.position + count
        if len(self._data) < end <= _LARGEST_HEADER:
            self._data += self._read(len(self._data), max(_FIRST_READ, 3 * len(self._data), count))
        if len(self._data) < end:
            raise damaged()
        self.position = end
        return self._data[start:end]

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def text(self) -> str:
        return self.take(*self.numbers("Q")).decode(errors="replace")

    def value(self, code: int) -> Any:
        if code == _STRING:
            return self.text()
        if code in _NUMBERS:
            return self.numbers(_NUMBERS[code])[0]
        item, count = self.numbers("IQ")
        if code != _ARRAY or count > _LARGEST_HEADER:
            raise damaged()
        return (
            list(self.numbers(f"{count}{_NUMBERS[item]}"))
            if item in _NUMBERS
            else [self.value(item) for _ in range(count)]
        )
