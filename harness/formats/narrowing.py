"""A model with its weights rounded to another float type."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint, DType, Tensor
from harness.errors import CheckpointError


def with_dtype(checkpoint: Checkpoint, dtype: DType, vectors: bool) -> Checkpoint:
    """Gains and biases are left as they are, unless ``vectors`` is set."""
    tensors = dict(checkpoint.tensors)
    for name, spec in checkpoint.config.tensor_specs().items():
        if tensors[name].dtype != dtype and (vectors or not spec.is_vector):
            tensors[name] = Tensor(name, spec.shape, dtype, partial(_rounded, tensors[name], dtype))
    return Checkpoint(checkpoint.config, tensors)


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
