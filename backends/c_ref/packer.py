"""Packs float weights. 16-bit ones stay that size, and widen exactly in registers."""

from __future__ import annotations

from collections.abc import Sequence

from harness.checkpoint import Tensor
from harness_backends.native._native import ffi, lib
from harness_backends.native.memory import Pointer
from harness_backends.native.weights import NUMBER_TYPES


class FloatPacker:
    def choose_format(self, matrix: Pointer, tensors: Sequence[Tensor]) -> None:
        stored = {tensor.dtype for tensor in tensors}
        narrow = stored in ({"float16"}, {"bfloat16"})
        matrix.type = NUMBER_TYPES[stored.pop() if narrow else "float32"]

    def pack(self, matrix: Pointer, panel: int, step: int, tensor: Tensor, rows: range) -> None:
        read = tensor.float32 if matrix.type == lib.FLOAT32 else tensor.stored
        values = ffi.from_buffer(read(rows.start, rows.stop))
        lib.pack_floats(matrix, panel, step, values, len(rows))
