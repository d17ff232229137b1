"""A model with its weights rounded to another float type."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint, DType, Tensor
from harness.errors import CheckpointError


def with_dtype(checkpoint: Checkpoint, dtype: DType) -> Checkpoint:
    """Gains and biases are left as they are."""
    specs, tensors = checkpoint.config.tensor_specs(), checkpoint.tensors
    matrices = {name: narrowed(tensors[name], dtype) for name in specs if not specs[name].is_vector}
    return Checkpoint(checkpoint.config, {**tensors, **matrices})


def narrowed(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    return Tensor(tensor.name, tensor.shape, dtype, partial(_rounded, tensor, dtype))


def _rounded(tensor: Tensor, dtype: DType, start: int, stop: int) -> NDArray[Any]:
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
