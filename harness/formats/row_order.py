"""RoPE turns adjacent pairs here, and pairs (i, i + head_dim / 2) in transformers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import RowReader, Tensor


def with_adjacent_pairs(tensor: Tensor, head_dim: int) -> Tensor:
    return _interleaved(tensor, head_dim, 2)


def with_split_pairs(tensor: Tensor, head_dim: int) -> Tensor:
    return _interleaved(tensor, head_dim, head_dim // 2)


def _interleaved(tensor: Tensor, head_dim: int, parts: int) -> Tensor:
    """Cut each head into equal parts, and take a row from each in turn."""

    def reordered(read: RowReader) -> RowReader:
        def read_rows(start: int, stop: int) -> NDArray[Any]:
            first = start - start % head_dim
            heads = read(first, stop + -stop % head_dim)
            cut = heads.reshape(-1, parts, head_dim // parts, *heads.shape[1:])
            rows = np.swapaxes(cut, 1, 2).reshape(heads.shape)[start - first : stop - first]
            return np.ascontiguousarray(rows)

        return read_rows

    scales, packed = tensor.read_scales, tensor.packed
    return replace(
        tensor,
        read_rows=reordered(tensor.read_rows),
        read_scales=reordered(scales) if scales else None,
        packed=packed._replace(read_rows=reordered(packed.read_rows)) if packed else None,
    )
