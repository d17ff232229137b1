"""Lazy operations on tensors, which are applied to each block of rows as it is read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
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
    """Cast every matrix. Vectors, convolution taps and routers are left as they are."""
    specs, tensors = checkpoint.config.tensor_specs(), checkpoint.tensors
    matrices = {name: cast(tensors[name], dtype) for name in specs if specs[name].is_quantisable}
    return Checkpoint(checkpoint.config, {**tensors, **matrices})


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    return Tensor(tensor.name, tensor.shape, dtype, partial(_cast_rows, tensor, dtype))


def with_offset(tensor: Tensor, offset: float) -> Tensor:
    """Add a constant to every value. Gemma's safetensors, for one, store norm weights minus 1."""
    return mapped(tensor, lambda values: values + np.float32(offset)) if offset else tensor


def mapped(tensor: Tensor, function: Callable[[NDArray[np.float32]], NDArray[Any]]) -> Tensor:
    """Apply an elementwise function in float32."""

    def read_rows(start: int, stop: int) -> NDArray[Any]:
        with np.errstate(all="ignore"):  # Tensor reports what is not finite
            return function(tensor.float32(start, stop))

    return Tensor(tensor.name, tensor.shape, "float32", read_rows)


def sliced(tensor: Tensor, first: int, count: int) -> Tensor:
    """Take consecutive rows. They keep their stored type, and their position in a file."""

    def moved(read: RowReader) -> RowReader:
        def read_rows(start: int, stop: int) -> NDArray[Any]:
            return read(first + start, first + min(stop, count))

        if isinstance(read, FileRows) and not read.head_dim:
            return replace(read, read=read_rows, offset=read.offset + first * read.row_bytes)
        return read_rows

    return _with_readers(tensor, count, moved)


def with_rows(tensor: Tensor, order: NDArray[np.intp]) -> Tensor:
    """Take distinct rows by their indices. They keep their stored type."""

    def gathered(read: RowReader) -> RowReader:
        def read_rows(start: int, stop: int) -> NDArray[Any]:
            ascending = np.sort(order[start:stop])
            runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1)
            rows = np.concatenate([read(int(run[0]), int(run[-1]) + 1) for run in runs])
            return rows[np.searchsorted(ascending, order[start:stop])]

        return read_rows

    return _with_readers(tensor, len(order), gathered)


def with_columns(tensor: Tensor, order: NDArray[np.intp]) -> Tensor:
    """Reorder a matrix's columns. That breaks up quantised groups, so those become float32."""
    source = cast(tensor, "float32") if tensor.dtype == "int8" else tensor

    def read_rows(start: int, stop: int) -> NDArray[Any]:
        return source.read_rows(start, stop).take(order, axis=1)

    return Tensor(source.name, source.shape, source.dtype, read_rows)


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    """Put tensors one below another. They keep their stored type if it is the same for all."""
    if len(parts) == 1:
        return parts[0]
    if len({(it.dtype, it.group_size, it.packed and it.packed.type) for it in parts}) > 1:
        parts = [Tensor(it.name, it.shape, "float32", it.float32) for it in parts]
    *firsts, total = accumulate((part.shape[0] for part in parts), initial=0)

    def joined(readers: Sequence[RowReader]) -> RowReader:
        def read_rows(start: int, stop: int) -> NDArray[Any]:
            return np.concatenate(
                [
                    read(max(start - first, 0), min(stop - first, part.shape[0]))
                    for read, part, first in zip(readers, parts, firsts, strict=True)
                    if start < first + part.shape[0] and first < stop
                ]
            )

        return read_rows

    scales = [part.read_scales for part in parts if part.read_scales]
    blocks, packed = [part.packed.read_rows for part in parts if part.packed], parts[0].packed
    return replace(
        parts[0],
        shape=(total, *parts[0].shape[1:]),
        read_rows=joined([part.read_rows for part in parts]),
        read_scales=joined(scales) if scales else None,
        packed=packed._replace(read_rows=joined(blocks)) if packed else None,
    )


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

    return _with_readers(tensor, tensor.shape[0], reordered)


def _with_readers(tensor: Tensor, n_rows: int, wrap: Callable[[RowReader], RowReader]) -> Tensor:
    """Apply one operation on rows to a tensor's values, its scales and its packed blocks."""
    scales, packed = tensor.read_scales, tensor.packed
    return replace(
        tensor,
        shape=(n_rows, *tensor.shape[1:]),
        read_rows=wrap(tensor.read_rows),
        read_scales=wrap(scales) if scales else None,
        packed=packed._replace(read_rows=wrap(packed.read_rows)) if packed else None,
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
