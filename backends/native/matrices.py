"""Packs tensors as the C ``Matrix``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from harness.checkpoint import Tensor
from harness.errors import BackendError
from harness_backends.native._native import ffi, lib
from harness_backends.native.formats import WeightFormat
from harness_backends.native.memory import Pointer, zeroed_pages
from harness_backends.native.runtimes import Runtimes


class Plan(NamedTuple):
    """Tensors with the same columns, to be stored as one matrix."""

    matrix: Pointer
    format: WeightFormat
    tensors: list[Tensor]
    alternate: bool = False  # a panel of each in turn, and not one after another


def panels_for(rows: int) -> int:
    return int(-(-rows // lib.PANEL))


def allocate(matrices: Sequence[Pointer], huge: bool) -> Pointer:
    memory = free = zeroed_pages(sum(map(lib.matrix_bytes, matrices)), "weights", huge)
    for matrix in matrices:
        matrix.panels = free
        free += lib.matrix_bytes(matrix)
    return memory


def pack(runtimes: Runtimes, plans: Sequence[Plan]) -> Pointer:
    """Fill the matrices, and return the memory that they lie in."""
    for matrix, weight_format, tensors, alternate in plans:
        matrix.paired = alternate and len(tensors) == 2
        matrix.format, matrix.group = getattr(lib, weight_format.name), weight_format.group
        matrix.columns = tensors[0].shape[1]
        matrix.n_panels = sum(panels_for(tensor.shape[0]) for tensor in tensors)
    memory = allocate([plan.matrix for plan in plans], huge=True)

    for matrix, weight_format, tensors, alternate in plans:
        first, step = 0, len(tensors) if alternate else 1
        for tensor in tensors:
            for start, stop in tensor.blocks():
                rows = _source_rows(weight_format, tensor, start, stop)
                panel = first + panels_for(start) * step
                if not runtimes.call(lib.pack_matrix, matrix, panel, step, rows):
                    raise BackendError("Memory or threads ran out while loading the model.")
            first += 1 if alternate else panels_for(tensor.shape[0])
    return memory


def _source_rows(weight_format: WeightFormat, tensor: Tensor, start: int, stop: int) -> Pointer:
    if tensor.packed and weight_format.source == tensor.packed.type:
        rows = tensor.packed.read_rows(start, stop)
        return {"values": ffi.from_buffer(rows), "n_rows": len(rows), "row_bytes": rows.shape[1]}
    read = tensor.float32 if weight_format.source == "float32" else tensor.stored
    scales = ffi.from_buffer(tensor.scales(start, stop)) if weight_format.scales else ffi.NULL
    return {"values": ffi.from_buffer(read(start, stop)), "scales": scales, "n_rows": stop - start}
