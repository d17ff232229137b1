"""llama2.c's random numbers, so that a seed tells the same story in both programs."""

from __future__ import annotations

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
