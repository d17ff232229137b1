"""Parsing the header of a GGUF file: its metadata, and where its tensors are.

The weights' reader and the tokenizer's both need it. The gguf library's reader takes seconds over
a large vocabulary, and keeps the file mapped.
"""

from __future__ import annotations

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from harness.errors import CheckpointError
from harness.files.reading import starts_with

MAGIC = b"GGUF"
# Each limit is many times what any published model needs.
MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 1 << 15  # metadata keys, or tensors
MAX_ITEMS = 1 << 22  # in all the arrays together

WINDOW_BYTES = 1 << 17  # of an array of strings, parsed at once
SLOW_STRINGS = 1024  # parsed one by one, from a string that cannot be parsed in a window

_U32, _U64, _STRING, _ARRAY, _F32 = 4, 10, 8, 9, 6
# struct's code for each of the file's number types.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # outermost first, which is the reverse of the file's order
    kind: int  # ggml's number for its type
    offset: int  # from the start of the file


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def is_gguf(path: Path) -> bool:
    return starts_with(path, MAGIC)


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        parser = _Parser(path, file)
        metadata = dict(parser.key_value() for _ in range(parser.n_metadata))
        entries = dict(parser.tensor() for _ in range(parser.n_tensors))
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise parser.damaged(f"an alignment of {alignment!r:.40}")
        if any(entry.offset % alignment for entry in entries.values()):
            raise parser.damaged(f"a tensor that does not start at a multiple of {alignment}")
        if (len(metadata), len(entries)) != (parser.n_metadata, parser.n_tensors):
            raise parser.damaged("a name that occurs twice")
        body = file.tell() + -file.tell() % alignment
    tensors = {name: entry._replace(offset=body + entry.offset) for name, entry in entries.items()}
    return Header(metadata, tensors)


class _Parser:
    """Reads a header in order, and checks every count before it allocates for it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = os.fstat(file.fileno()).st_size
        self._bytes_left, self._items_left = min(self._size, MAX_HEADER_BYTES), MAX_ITEMS
        self._read(len(MAGIC))
        version = self._value(_U32)
        if version not in (2, 3):
            found = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise CheckpointError(
                f"{path} is a GGUF file {found}, but only little-endian versions 2 and 3 can be "
                "read. Convert the model again with a current llama.cpp."
            )
        self.n_tensors, self.n_metadata = self._value(_U64), self._value(_U64)
        if max(self.n_tensors, self.n_metadata) > MAX_ENTRIES:
            raise self.damaged(f"{self.n_tensors:,} tensors and {self.n_metadata:,} settings")

    def key_value(self) -> tuple[str, Any]:
        return self._string(), self._value(self._value(_U32))

    def tensor(self) -> tuple[str, TensorInfo]:
        name, rank = self._string(), self._value(_U32)
        if not 1 <= rank <= 4:
            raise self.damaged(f"a tensor of {rank:,} dimensions")
        *shape, kind, offset = struct.unpack(f"<{rank}QIQ", self._read(8 * rank + 12))
        return name, TensorInfo(tuple(reversed(shape)), kind, offset)

    def damaged(self, found: str) -> CheckpointError:
        return CheckpointError(
            f"{self._path} has an impossible GGUF header, with {found}. "
            "It is damaged; download or convert it again."
        )

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            (number,) = self._numbers(kind, 1)
            # The shortest decimal that rounds to it, so that an epsilon of 1e-5 stays 1e-5.
            return float(str(np.float32(number))) if kind == _F32 else number
        kind, count = self._value(_U32), self._value(_U64)
        self._items_left -= count
        if self._items_left < 0:
            raise self.damaged(f"an array of {count:,} items")
        if kind == _STRING:
            return self._strings(count)
        return self._numbers(kind, count)

    def _strings(self, count: int) -> list[str]:
        strings: list[str] = []
        while left := count - len(strings):
            start = self._file.tell()
            window = self._file.read(min(WINDOW_BYTES, 4096 * left, self._bytes_left))
            found, size = _leading_strings(window, left)
            self._file.seek(start + size)
            self._bytes_left -= size
            strings += found or [self._string() for _ in range(min(left, SLOW_STRINGS))]
        return strings

    def _numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in _NUMBERS:
            raise self.damaged(f"a value of type {kind:,}")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self._read(struct.calcsize(layout))))

    def _string(self) -> str:
        return self._read(int.from_bytes(self._read(8), "little")).decode(errors="replace")

    def _read(self, count: int) -> bytes:
        self._bytes_left -= count
        data = self._file.read(count) if self._bytes_left >= 0 else None
        if data is not None and len(data) == count:
            return data
        needed = self._file.tell() + count
        if needed > MAX_HEADER_BYTES:
            raise self.damaged(f"a length of at least {needed:,} bytes")
        raise CheckpointError(
            f"{self._path} is {self._size:,} bytes, but its header alone needs at least "
            f"{needed:,}. The file looks cut short; download or convert it again."
        )


def _leading_strings(window: bytes, limit: int) -> tuple[list[str], int]:
    """Parse strings from the start of ``window`` with array operations, and count their bytes.

    A string follows its 64-bit length, whose high bytes are zero, so the ends of runs of zeros are
    guesses at where strings start. Each guess is checked against the lengths before it. The result
    may be empty, as when a string is empty or holds a NUL.
    """
    data = np.frombuffer(bytearray(window), np.uint8)
    is_zero = data == 0
    offsets = np.flatnonzero(is_zero[6:-2] & is_zero[7:-1] & ~is_zero[8:])[:limit]  # of lengths
    if not len(offsets):
        return [], 0
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))  # One starts at every byte.
    ends = offsets + 8 + words[offsets].astype(np.int64)
    is_right = (offsets == np.append(0, ends[:-1])) & (ends <= len(data))
    count = len(offsets) if is_right.all() else int(is_right.argmin())
    size = int(ends[count - 1]) if count else 0
    words[offsets[:count]] = 0  # Each length becomes a separator.
    if np.count_nonzero(data[:size]) != size - 8 * count:
        return [], 0
    return str(data[:size].data, errors="replace").split("\0" * 8)[1:], size
