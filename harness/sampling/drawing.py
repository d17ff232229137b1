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
    return _draw(logits, best, temperature, top_p, random.uniform())[0]


def sample_with_margin(
    logits: Logits, temperature: float, top_p: float, random: Xorshift
) -> tuple[int, float]:
    """The same token, and roughly how far logits must move to change it. They are overwritten."""
    best = likeliest(logits)
    if temperature < COLDEST:
        highest, logits[best] = logits[best], -np.inf
        return best, float(highest - logits.max())
    uniform = random.uniform()
    token, rank, running = _draw(logits, best, temperature, top_p, uniform)
    # Moving one logit moves the odds of each edge between tokens by at most that factor.
    edges = [float(edge / running[-1]) for edge in running[max(0, rank - 1) : rank + 1]]
    ratios = [edge * (1 - uniform) / (uniform * (1 - edge) + 1e-30) for edge in edges]
    if 0 < top_p < 1:  # there, tokens of nearly the same weight change places too
        weights = np.diff(running[: rank + 2], prepend=0)[max(0, rank - 1) :]
        ratios += (weights[1:] / weights[:-1]).tolist()
    return token, temperature * min(abs(math.log(ratio + 1e-30)) for ratio in ratios)


def _draw(
    logits: Logits, best: int, temperature: float, top_p: float, uniform: float
) -> tuple[int, int, NDArray[np.float64]]:
    """The token, its place among those that could be drawn, and their running weights."""
    weights = logits - logits[best]
    if temperature != 1:
        weights *= np.float32(1 / temperature)
    np.exp(weights, out=weights)  # the largest is 1
    if not 0 < top_p < 1:
        running = weights.cumsum(dtype=np.float64)
        token = int(running.searchsorted(uniform * running[-1], "right"))
        return token, token, running
    candidates, falling, running = nucleus(weights, top_p, float(weights.sum()))
    rank = int(running.searchsorted(uniform * running[-1], "right"))
    weight = falling[rank]
    equals = candidates[weights[candidates] == weight]  # these are ranked by id
    place = rank - np.count_nonzero(falling > weight) if len(equals) > 1 else 0
    return int(equals[place]), rank, running
