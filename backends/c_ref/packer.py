"""Packs float weights. 16-bit ones stay that size, and widen exactly in registers."""

from __future__ import annotations

from collections.abc import Sequence

from harness.checkpoint import Tensor
from harness_backends.native._native import ffi, lib
from harness_backends.native.memory import Pointer
from harness_backends.native.weights import NUMBER_TYPES


class FloatPacker:
    def __init__(self, matrix: Pointer, tensors: Sequence[Tensor]) -> None:
        stored = {tensor.dtype for tensor in tensors}
        self._matrix = matrix
        self._narrow = stored in ({"float16"}, {"bfloat16"})
        matrix.type = NUMBER_TYPES[stored.pop() if self._narrow else "float32"]
        matrix.panel_bytes = matrix.columns * lib.PANEL * (2 if self._narrow else 4)

    def pack(self, tensor: Tensor, start: int, stop: int, panel: int, step: int) -> None:
        rows = tensor.stored(start, stop) if self._narrow else tensor.float32(start, stop)
        lib.pack_floats(self._matrix, panel, step, ffi.from_buffer(rows), stop - start)
