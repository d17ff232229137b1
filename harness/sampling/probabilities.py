"""The arithmetic of distributions that samplers, scores and checks share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]  # (vocab_size)
Transform = Callable[[Logits, Sequence[int]], Logits]  # of the logits and the tokens so far


def log_softmax(logits: NDArray[np.float32], dtype: type = np.float64) -> NDArray[Any]:
    """Log-probabilities along the last axis."""
    shifted: NDArray[Any] = logits.astype(dtype, copy=False) - logits.max(axis=-1, keepdims=True)
    total = np.exp(shifted).sum(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(total, dtype=np.float64).astype(dtype))


def kl_divergence(
    reference: NDArray[np.float64], other: NDArray[np.float64]
) -> NDArray[np.float64]:
    """KL(reference || other) for each row of log-probabilities."""
    return np.asarray((np.exp(reference) * (reference - other)).sum(axis=-1))


def nucleus(
    weights: NDArray[np.float32], top_p: float, total: float
) -> tuple[NDArray[np.intp], NDArray[np.float32], NDArray[np.float64]]:
    """The heaviest tokens that together hold more than ``top_p`` of the total. The largest is 1.

    Returns candidates that include them, in order of id; then the nucleus's own weights, heaviest
    first; then the running sums of those.
    """
    needed = top_p * total
    # Everything lighter than the last floor weighs less than total - needed in all. Most
    # distributions get by with a far higher one, which leaves few tokens to sort.
    for floor in (2e-3, 1e-4, min(1, (total - needed) / len(weights))):
        candidates = (weights >= floor).nonzero()[0]
        rising = weights[candidates]
        rising.sort()
        falling = rising[::-1]
        running = falling.cumsum(dtype=np.float64)
        if running[-1] > needed:
            break
    size = int(running.searchsorted(needed, "right")) + 1
    return candidates, falling[:size], running[:size]
