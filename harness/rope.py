"""Rotary position embedding: the angle by which each pair of a head rotates at each position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

__all__ = ["LinearScaling", "ListedScaling", "Llama3Scaling", "ProportionalScaling", "RopeScaling"]


def tables(
    frequencies: NDArray[np.float32], start: int, stop: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the cosines and sines at these positions, each (stop - start, head_dim / 2).

    Angles are rounded to float32, as they were when the models were trained.
    """
    angles = np.outer(np.arange(start, stop, dtype=np.float32), frequencies)
    return np.cos(angles), np.sin(angles)


def frequencies(head_dim: int, base: float) -> NDArray[np.float32]:
    """Return radians per position for each pair of a head, before scaling: (head_dim / 2,)."""
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    return np.float32(1) / (base ** exponents.astype(np.float64)).astype(np.float32)


def halves(width: int, head_dim: int, rotated: int) -> NDArray[np.intp]:
    """Return each column's place in Hugging Face's order, which pairs i with i + rotated / 2."""
    columns = np.arange(width).reshape(-1, head_dim)
    columns[:, :rotated] = columns[:, np.arange(rotated).reshape(2, -1).T.ravel()]
    return columns.ravel()


class RopeScaling(Protocol):
    """A rule that slows rotations down, to stretch a model's context."""

    def divisors(self, frequencies: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return what to divide each pair's frequency by."""


@dataclass(frozen=True)
class LinearScaling:
    """Every frequency is divided by ``factor``."""

    factor: float

    def divisors(self, frequencies: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.full_like(frequencies, self.factor)


@dataclass(frozen=True)
class Llama3Scaling:
    """Low frequencies are divided by ``factor``, high ones stay, and the rest are interpolated."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int

    def divisors(self, frequencies: NDArray[np.float32]) -> NDArray[np.float32]:
        turns = self.original_context * frequencies.astype(np.float64) / (2 * np.pi)
        smooth = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0.0, 1.0])
        return np.asarray(1 / (smooth + (1 - smooth) / self.factor), np.float32)


@dataclass(frozen=True)
class ProportionalScaling:
    """Only this share of the pairs rotates: those of the highest frequencies."""

    fraction: float

    def divisors(self, frequencies: NDArray[np.float32]) -> NDArray[np.float32]:
        rotates = np.arange(len(frequencies)) < int(self.fraction * len(frequencies))
        return np.where(rotates, np.float32(1), np.float32(np.inf))


@dataclass(frozen=True)
class ListedScaling:
    """Each pair has a divisor of its own, as in a GGUF file."""

    values: tuple[float, ...]

    def divisors(self, frequencies: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.array(self.values, np.float32)


def scaling_of(divisors: NDArray[np.float32], frequencies: NDArray[np.float32]) -> RopeScaling:
    """Return the rule that gives these divisors: Llama 3's if it fits, as config.json holds it."""
    llama3 = Llama3Scaling(float(divisors.max()), 1.0, 4.0, 8192)
    if np.allclose(llama3.divisors(frequencies), divisors, rtol=1e-5, atol=0):
        return llama3
    return ListedScaling(tuple(divisors.tolist()))
