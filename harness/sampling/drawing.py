"""Choosing a token from logits, by llama2.c's rules."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from harness.errors import CheckpointError
from harness.sampling.probabilities import Logits, nucleus
from harness.sampling.xorshift import Xorshift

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
    candidates, falling, running = nucleus(weights, top_p, float(weights.sum()))
    rank = int(running.searchsorted(uniform * running[-1], "right"))
    weight = falling[rank]
    equals = candidates[weights[candidates] == weight]  # these are ranked by id
    return int(equals[rank - np.count_nonzero(falling > weight) if len(equals) > 1 else 0])
