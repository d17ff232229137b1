"""Lazy operations on tensors, which are applied to each block of rows as it is read."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint, DType, FileRows, RowReader, Tensor
from harness.errors import CheckpointError


def with_adjacent_pairs(tensor: Tensor, head_dim: int) -> Tensor:
    """Reorder Q or K rows from transformers' RoPE pairs (i, i + head_dim / 2) to (2i, 2i + 1)."""
    return _interleaved(tensor, head_dim, 2)


def with_split_pairs(tensor: Tensor, head_dim: int) -> Tensor:
    """Undo ``with_adjacent_pairs``."""
    return _interleaved(tensor, head_dim, head_dim // 2)


def with_dtype(checkpoint: Checkpoint, dtype: DType) -> Checkpoint:
    """Cast every matrix. Norm weights and biases are left as they are."""
    specs, tensors = checkpoint.config.tensor_specs(), checkpoint.tensors
    matrices = {name: cast(tensors[name], dtype) for name in specs if not specs[name].is_vector}
    return Checkpoint(checkpoint.config, {**tensors, **matrices})


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    return Tensor(tensor.name, tensor.shape, dtype, partial(_cast_rows, tensor, dtype))


def with_offset(tensor: Tensor, offset: float) -> Tensor:
    """Add a constant to every value. Gemma's safetensors, for one, store norm weights minus 1."""

    def read_rows(start: int, stop: int) -> NDArray[np.float32]:
        return tensor.float32(start, stop) + np.float32(offset)

    return Tensor(tensor.name, tensor.shape, "float32", read_rows) if offset else tensor


def same_values(first: Tensor, second: Tensor) -> bool:
    """True if two tensors are equal. It converts to float32 only if their stored bits differ."""
    if first is second:
        return True
    if first.shape != second.shape:
        return False
    # Equal int8 bits prove nothing, since the scales may differ.
    is_one_type = first.dtype == second.dtype and first.dtype != "int8"

    def agree(start: int, stop: int) -> bool:
        if is_one_type and np.array_equal(first.stored(start, stop), second.stored(start, stop)):
            return True
        return np.array_equal(first.float32(start, stop), second.float32(start, stop))

    return all(agree(*rows) for rows in first.blocks())


def _interleaved(tensor: Tensor, head_dim: int, parts: int) -> Tensor:
    """Cut each head into equal parts, and take a row from each in turn."""

    def reordered(read: RowReader) -> RowReader:
        def read_rows(start: int, stop: int) -> NDArray[Any]:
            # Widen the range to whole heads, and view it as (heads, parts, rows of a part, ...).
            first = start - start % head_dim
            heads = read(first, stop + -stop % head_dim)
            cut = heads.reshape(-1, parts, head_dim // parts, *heads.shape[1:])
            rows = np.swapaxes(cut, 1, 2).reshape(heads.shape)[start - first : stop - first]
            return np.ascontiguousarray(rows)

        if isinstance(read, FileRows) and parts == 2 and not read.head_dim:
            return replace(read, read=read_rows, head_dim=head_dim)
        return read_rows

    scales, packed = tensor.read_scales, tensor.packed
    return replace(
        tensor,
        read_rows=reordered(tensor.read_rows),
        read_scales=reordered(scales) if scales else None,
        packed=packed._replace(read_rows=reordered(packed.read_rows)) if packed else None,
    )


def _cast_rows(tensor: Tensor, dtype: DType, start: int, stop: int) -> NDArray[Any]:
    values = tensor.float32(start, stop)
    if dtype == "bfloat16":  # to nearest, ties to even
        bits = values.view(np.uint32)
        return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)
    try:
        with np.errstate(over="raise"):
            return values.astype(dtype, copy=False)
    except FloatingPointError:
        raise CheckpointError(
            f"The tensor {tensor.name} has values too large for float16. Use bf16 or float32."
        ) from None
