"""Packs int8 weights. Those stored as int8 keep their values; the rest are quantised by blocks."""

from __future__ import annotations

from collections.abc import Sequence

from harness.checkpoint import Tensor
from harness_backends.native._native import ffi, lib
from harness_backends.native.memory import Pointer
from harness_backends.native.weights import NUMBER_TYPES


class Int8Packer:
    def __init__(self, runtime: Pointer) -> None:
        self._runtime = runtime

    def choose_format(self, matrix: Pointer, tensors: Sequence[Tensor]) -> None:
        formats = {_stored_format(tensor) for tensor in tensors}
        stored = formats.pop() if len(formats) == 1 else None
        matrix.group, matrix.type = stored or (lib.OWN_GROUP, lib.BFLOAT16)

    def pack(self, matrix: Pointer, panel: int, step: int, tensor: Tensor, rows: range) -> None:
        if matrix.type == lib.BFLOAT16:  # no file has such scales
            floats = ffi.from_buffer("float[]", tensor.float32(rows.start, rows.stop))
            lib.pack_quantizing(self._runtime, matrix, panel, step, floats, len(rows))
        else:
            values = ffi.from_buffer("int8_t[]", tensor.stored(rows.start, rows.stop))
            scales = ffi.from_buffer(tensor.scales(rows.start, rows.stop))
            lib.pack_int8(self._runtime, matrix, panel, step, values, scales, len(rows))


def _stored_format(tensor: Tensor) -> tuple[int, int] | None:
    """The group size and scale type, if the kernels can use the tensor's own values."""
    if tensor.dtype != "int8" or tensor.group_size % 4:
        return None
    return tensor.group_size, NUMBER_TYPES[tensor.scales(0, 1).dtype.name]
