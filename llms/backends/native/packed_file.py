"""A packed decoder in one file, whose arrays are mapped and not read.

The file is a checksum of the index, the index's length, the index, and the arrays. The index is a pickle without its
arrays, and a checksum of each.
"""

import contextlib
import hashlib
import mmap
import pickle
import struct
from typing import BinaryIO

import numpy as np

from llms.backends.native.memory import padded
from llms.backends.native.packed import PackedDecoder

_HEADER = struct.Struct("<32sQ")
_ALIGNMENT = 64
_PAGE = 4096


class UnusableError(Exception):
    pass


def _apart(decoder: PackedDecoder) -> tuple[bytes, list[memoryview]]:
    buffers: list[pickle.PickleBuffer] = []
    structure = pickle.dumps(decoder, protocol=5, buffer_callback=buffers.append)
    return structure, [buffer.raw() for buffer in buffers]


def size(decoder: PackedDecoder) -> int:
    structure, arrays = _apart(decoder)
    return len(structure) + sum(len(array) + 2 * _ALIGNMENT for array in arrays)


def write(file: BinaryIO, decoder: PackedDecoder, version: str) -> None:
    structure, arrays = _apart(decoder)
    index = pickle.dumps((version, structure, [(len(array), _checksum(array)) for array in arrays]))
    file.write(_HEADER.pack(hashlib.sha256(index).digest(), len(index)) + index)
    for array in arrays:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        file.write(array)


def read(file: BinaryIO, version: str) -> PackedDecoder:
    if len(header := file.read(_HEADER.size)) < _HEADER.size:
        raise UnusableError("damaged")
    (checksum, length), mapping = _HEADER.unpack(header), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    end = _HEADER.size + length
    if hashlib.sha256(index := mapping[_HEADER.size : min(end, len(mapping))]).digest() != checksum:
        raise UnusableError("damaged")
    found_version, structure, lengths_and_checksums = pickle.loads(index)
    if found_version != version:
        raise UnusableError("out of date")
    with contextlib.suppress(AttributeError, OSError):  # few file systems can
        mapping.madvise(mmap.MADV_HUGEPAGE)
    arrays = []
    for length, expected in lengths_and_checksums:
        start = padded(end, _ALIGNMENT)
        arrays.append(memoryview(mapping)[start : (end := start + length)])
        if end > len(mapping) or _checksum(arrays[-1]) != expected:
            raise UnusableError("damaged")
        if len(arrays) == 1:  # the embedding, of which few rows will be needed
            mapping.madvise(mmap.MADV_DONTNEED)
    decoder: PackedDecoder = pickle.loads(structure, buffers=arrays)
    return decoder


def _checksum(array: memoryview) -> bytes:
    """A hash of each page's sum. Sums run at the speed of memory, where hashing every byte would take seconds."""
    whole = len(array) // _PAGE * _PAGE
    sums = np.frombuffer(array[:whole], np.uint64).reshape(-1, _PAGE // 8).sum(axis=1)
    return hashlib.sha256(sums.tobytes() + array[whole:]).digest()
