"""Reading and writing the tensors of one safetensors file.

The library validates the file. Rows are then read by position, since its own slices either keep
mapped pages resident or read the whole tensor each time.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness.checkpoint import DType, Tensor
from harness.errors import CheckpointError
from harness.files.atomic import atomic_write
from harness.files.reading import read_start
from harness.formats.weights_file import FETCH_AGAIN, STORED_TYPES, WeightsFile

DTYPES: dict[str, DType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
LENGTH_BYTES = 8  # the file starts with the length of its JSON header
MAX_HEADER_BYTES = 16 << 20  # the deepest model that Config allows needs about 1 MB

Shape = tuple[int, ...]


def read_tensors(
    path: Path, buffers: tuple[str, ...] = (), reshape: Callable[[Shape], Shape] = tuple
) -> dict[str, Tensor]:
    """Tensors whose names end in one of ``buffers`` are left out, whatever their type."""
    from safetensors import SafetensorError, safe_open

    file = WeightsFile(path)
    read_start(path, CheckpointError)
    try:
        body, entries = _read_header(file)
        with safe_open(path, "numpy"):
            pass
    except (SafetensorError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(
            f"{path} ({file.size:,} bytes) is not a valid safetensors file ({error}); "
            f"{FETCH_AGAIN}."
        ) from error

    tensors = {}
    for name, entry in entries.items():
        if name.endswith(buffers):
            continue
        if entry["dtype"] not in DTYPES:
            raise CheckpointError(
                f"{path} stores {name} as {entry['dtype']}, but only {', '.join(DTYPES)} can be "
                "read. If the model is quantised, use the original that it was made from."
            )
        offset = body + entry["data_offsets"][0]
        shape = reshape(tuple(entry["shape"]))
        tensors[name] = file.tensor(name, shape, DTYPES[entry["dtype"]], offset)
    return tensors


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape] | None = None
) -> None:
    """Write a block of rows at a time; the library would need every tensor in memory at once.

    ``shapes`` go in the header in place of the tensors' own, which have as many values.
    """
    stored_as = {dtype: name for name, dtype in DTYPES.items()}
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        dtype, width = stored_as[tensor.dtype], np.dtype(STORED_TYPES[tensor.dtype]).itemsize
        start, end = end, end + width * math.prod(tensor.shape)
        shape = shapes[name] if shapes else tensor.shape
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % LENGTH_BYTES)  # aligns the data
    with atomic_write(path) as file:
        file.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)
        for tensor in tensors.values():
            file.writelines(tensor.stored(*rows).data for rows in tensor.blocks())


def _read_header(file: WeightsFile) -> tuple[int, dict[str, Any]]:
    """Return the offset at which the data starts, and each tensor's entry."""
    length = int.from_bytes(file.head(LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError(
            f"its header claims {length:,} bytes, over the {MAX_HEADER_BYTES:,} allowed"
        )
    body = LENGTH_BYTES + length
    entries = dict(json.loads(file.head(body)[LENGTH_BYTES:]))
    entries.pop("__metadata__", None)
    expected = body + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    if file.size != expected:
        raise file.wrong_size(expected, "its header")
    return body, entries
