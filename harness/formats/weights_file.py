"""Reading arrays from a file of weights, by position.

Unlike mmap, this keeps no page resident, and a file that shrinks gives an error, not SIGBUS.
"""

from __future__ import annotations

import math
import os
import re
import stat
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import DType, FileRows, Tensor
from harness.errors import CheckpointError
from harness.system.files import RandomAccessFile

FETCH_AGAIN = "download or export it again"
# NumPy's type for the stored bits of each float type.
STORED_TYPES: dict[DType, str] = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2"}

PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl")
PICKLE_REMEDY = (
    "Pickles can run code when opened, so they are never read. If you trust the model, save it as "
    "safetensors with transformers' save_pretrained, or export it with llama2.c's export.py."
)


class WeightsFile:
    """A file that stays open until the last reader made from it is collected."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(path.stat().st_mode):
            raise CheckpointError(f"{path} is not a regular file. Save the model to one first.")
        self.path = path
        self._file = RandomAccessFile(path)
        weakref.finalize(self, self._file.close)
        self.size = self._file.size()
        self._descriptor = self._file.fileno()
        self._modified = os.fstat(self._descriptor).st_mtime_ns

    def head(self, count: int) -> bytes:
        """Return the first ``count`` bytes, which the format's header needs."""
        if self.size < count:
            raise self.wrong_size(count, "its header alone")
        return self._read(0, (count,), "u1").tobytes()

    def rows(self, offset: int, shape: tuple[int, ...], dtype: str) -> FileRows:
        """Return a reader for the row-major array that starts at byte ``offset``."""
        row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize

        def read_rows(start: int, stop: int) -> NDArray[Any]:
            count = len(range(shape[0])[start:stop])
            return self._read(offset + start * row_bytes, (count, *shape[1:]), dtype)

        return FileRows(read_rows, self._descriptor, self._modified, offset, row_bytes)

    def tensor(self, name: str, shape: tuple[int, ...], dtype: DType, offset: int) -> Tensor:
        """Return a lazy float tensor that starts at byte ``offset``."""
        return Tensor(name, shape, dtype, self.rows(offset, shape, STORED_TYPES[dtype]))

    def wrong_size(self, expected: int, needed_by: str) -> CheckpointError:
        cause = "looks cut short" if self.size < expected else "is too long"
        return CheckpointError(
            f"{self.path} is {self.size:,} bytes, but {needed_by} needs {expected:,}. "
            f"The file {cause if self.size else 'is empty'}; {FETCH_AGAIN}."
        )

    def _read(self, offset: int, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        values = np.empty(shape, dtype)
        unfilled = values.reshape(-1).view(np.uint8).data
        while unfilled:  # one call reads at most 2 GiB
            try:
                count = self._file.read_into(unfilled[: 1 << 30], offset)
            except OSError as error:
                raise CheckpointError(
                    f"Cannot read {self.path}: {error.strerror}. Check the disk it is on."
                ) from error
            if count == 0:
                raise CheckpointError(
                    f"{self.path} shrank from {self.size:,} bytes to "
                    f"{self._file.size():,} while it was being read. "
                    "Wait until nothing is writing to it, then load it again."
                )
            unfilled, offset = unfilled[count:], offset + count
        return values


def is_pickle_name(name: str) -> bool:
    return name.endswith(PICKLE_SUFFIXES) or bool(re.fullmatch(r"pytorch_model.*\.bin", name))
