"""Symmetric int8 quantisation in groups, as llama2.c's version 2 stores it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray


def quantise(
    weights: NDArray[np.float32], group_size: int
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Values (groups, group_size) and scales (groups), over the flattened weights."""
    groups = weights.reshape(-1, group_size)
    scales = np.abs(groups).max(axis=1) / np.float32(127)
    values = np.rint(groups / np.where(scales > 0, scales, np.float32(1))[:, None])
    # A subnormal scale is so coarse that a value can pass 127.
    return values.clip(-127, 127).astype(np.int8), scales
