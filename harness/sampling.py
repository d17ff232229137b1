"""From logits to a token by llama2.c's rules, and the valid range of each sampling value."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.contracts import Sampling
from harness.errors import CheckpointError, UsageError

Logits = NDArray[np.float32]  # (vocab_size)
Transform = Callable[[Logits, Sequence[int]], Logits]  # of the logits and the tokens so far
Draw = Callable[[Logits, Sampling, float], int]  # ``draw`` below, or an engine's faster one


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
    # The weights below the last floor sum to less than total - needed. For most
    # distributions a far higher floor is enough, which leaves few tokens to sort.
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


MASK = (1 << 64) - 1
SEED_FOR_ZERO = 0x9E3779B97F4A7C15  # a state of 0 would stay 0 for ever


class Xorshift:
    """The xorshift64* generator."""

    def __init__(self, seed: int) -> None:
        self._state = seed & MASK or SEED_FOR_ZERO

    def uniform(self) -> float:
        """A multiple of 2**-24 in [0, 1)."""
        state = self._state
        state ^= state >> 12
        state ^= (state << 25) & MASK
        state ^= state >> 27
        self._state = state
        return ((state * 0x2545F4914F6CDD1D & MASK) >> 40) / (1 << 24)


COLDEST = 1e-6  # float32 logits are too coarse to tell lower temperatures from greedy


def not_finite() -> CheckpointError:
    return CheckpointError(
        "The model's logits are NaN or infinite: its weights overflow float32. "
        "The file is damaged or its training diverged; use another checkpoint."
    )


def likeliest(logits: Logits) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise not_finite()
    return best


def draw(logits: Logits, sampling: Sampling, uniform: float) -> int:
    """The token that a random number in [0, 1) draws, or -1 if the logits are NaN or infinite."""
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        return -1
    return _draw(logits, best, *sampling, uniform)[0]


def sample(
    logits: Logits, temperature: float, top_p: float, random: Xorshift, draw: Draw = draw
) -> int:
    if temperature < COLDEST:
        return likeliest(logits)
    token = draw(logits, Sampling(temperature, top_p), random.uniform())
    if token < 0:
        raise not_finite()
    return token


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


class Rule(NamedTuple):
    expected: str  # completes "It must be ..."
    holds: Callable[[Any], bool]

    def require(self, name: str, value: Any) -> None:
        if not self.holds(value):
            raise UsageError(f"{name} must be {self.expected}, not {value!r:.80}.")


def number(expected: str, low: float, high: float, kind: type = Real) -> Rule:
    def holds(value: Any) -> bool:
        exact = value.item() if isinstance(value, np.generic) else value  # bounds overflow float16
        return isinstance(value, kind) and bool(low <= exact <= high)

    return Rule(expected, holds)


WHOLE = number("a whole number", -math.inf, math.inf, Integral)
COUNT = number("a whole number from 0 up", 0, math.inf, Integral)
POSITIVE_COUNT = number("a whole number from 1 up", 1, math.inf, Integral)
SHARE = number("a number from 0 to 1", 0, 1)
TEMPERATURE = number("0 or more, up to 1e30", 0, 1e30)
TOP_P = number(SHARE.expected, -math.inf, math.inf)  # as in llama2.c, anything outside is off
PENALTY = number("a number from 0.001 to 1,000", 1e-3, 1e3)
ADDED_PENALTY = number("a number from -2 to 2", -2, 2)
SURPRISE = number("a surprise from 0 to 100 bits", 0, 100)
TOKEN_ID = number("a token id", 0, 2**31, Integral)
BIAS = number("a number up to 1e30", -math.inf, 1e30)
