"""Choosing a token from logits, by llama2.c's rules."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from harness.errors import CheckpointError
from harness.generation.xorshift import Xorshift

Logits = NDArray[np.float32]  # (vocab_size)

COLDEST = 1e-6  # float32 logits are too coarse to tell lower temperatures from greedy


def likeliest(logits: Logits) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise CheckpointError(
            "The model's logits are NaN or infinite: its weights overflow float32. "
            "The file is damaged or its training diverged; use another checkpoint."
        )
    return best


def sample(logits: Logits, temperature: float, top_p: float, random: Xorshift) -> int:
    best = likeliest(logits)
    if temperature < COLDEST:
        return best
    weights = logits - logits[best]
    if temperature != 1:
        weights *= np.float32(1 / temperature)
    np.exp(weights, out=weights)  # the largest is 1
    if 0 < top_p < 1:
        return _draw_from_nucleus(weights, top_p, random.uniform())
    running = weights.cumsum(dtype=np.float64)
    return int(running.searchsorted(random.uniform() * running[-1], "right"))


def _draw_from_nucleus(weights: NDArray[np.float32], top_p: float, uniform: float) -> int:
    """Draw among the likeliest tokens that together hold more than ``top_p`` of the weight."""
    total = float(weights.sum())
    needed = top_p * total
    # Everything lighter than the last floor weighs less than total - needed in all. Most
    # distributions get by with a far higher one, which leaves few tokens to sort.
    for floor in (2e-3, 1e-4, min(1, (total - needed) / len(weights))):
        tokens = (weights >= floor).nonzero()[0]
        kept = weights[tokens]
        if kept.sum(dtype=np.float64) > needed:
            break
    falling = np.sort(kept)[::-1]
    running = falling.cumsum(dtype=np.float64)
    last = min(int(running.searchsorted(needed, "right")), len(running) - 1)
    rank = int(running.searchsorted(uniform * running[last], "right"))
    # Tokens of equal weight are ranked by id.
    equals = tokens[kept == falling[rank]]
    return int(equals[rank - np.count_nonzero(kept > falling[rank])])
