"""How much error rounding explains, found by running the same steps with random noise added.

That follows each model's own outliers and cancellations, and any number of steps between two
dumped tensors, as no fixed tolerance could.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from harness.numpy_pass.operations import (
    Array,
    Attention,
    Embedding,
    Experts,
    Linear,
    Rope,
    Router,
    Routing,
)
from harness.numpy_pass.steps import Step

Precision = Literal["float32", "float16", "bf16", "int8"]
PRECISIONS: tuple[Precision, ...] = ("float32", "float16", "bf16", "int8")

# The relative RMS error of one operation. float32's allows for long sums.
BF16_ERROR, FLOAT16_ERROR, FLOAT32_ERROR = 1.7e-3, 2.1e-4, 4e-6
ANGLE_ERROR = 1e-7  # for each position, since a float32 angle loses digits as it grows
# int8's error is relative to a row's RMS, and covers both the weights and the inputs.
INT8_ERRORS: dict[type, float] = {Linear: 0.012, Embedding: 0.008, Attention: 0.005}
INT8_ERRORS |= {Router: 0.012, Experts: 0.02}
# Rounding may swap two experts whose scores differ by less than this many times its typical error.
TIE_MARGIN = 3

# An error may be this many times the simulated one, in any position or any column.
ROW_MARGIN, COLUMN_MARGIN = 5, 10
# A few large scores can decide attention's error, so it varies more from one run to another.
ATTENTION_MARGIN = 2.5
# The median over this many positions varies little, so across a whole block it has its own margin.
MANY_POSITIONS, MEDIAN_MARGIN = 8, 3
DOUBTFUL_MEDIAN = 1.5  # Right ports stay below this, but large outliers might take one past it.

# The last four sequences of a batch are noisy: two as bf16, and two as int8 on top of that.
NOISY, BF16_SEQUENCES, INT8_SEQUENCES = slice(-4, None), slice(-4, -2), slice(-2, None)


class Noise:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def run(self, step: Step, inputs: Sequence[Array]) -> Array:
        """Run a step on a batch, (sequences, positions, width), as rounding would disturb it."""
        int8_error = INT8_ERRORS.get(type(step.operation), 0)
        if isinstance(step.operation, Embedding):
            return self._disturbed(step.operation(*inputs), int8_error)
        disturbed = [self._disturbed(x, int8_error) for x in inputs]
        if isinstance(step.operation, Experts):  # An expert that is not chosen has no error.
            disturbed[1] *= inputs[1] != 0
        for x in disturbed:  # A rounded score or scale has one error for a whole row.
            x[NOISY] *= 1 + self._draw(x[NOISY, :, :1], BF16_ERROR)
        if isinstance(step.operation, Routing):
            return self._disturbed(_swap_near_ties(step.operation, *disturbed), 0)
        return self._disturbed(step.operation(*disturbed), 0)

    def _disturbed(self, x: Array, int8_error: float) -> Array:
        x = x.copy()
        x[NOISY] *= 1 + self._draw(x[NOISY], BF16_ERROR)
        if int8_error:
            rows = x[INT8_SEQUENCES]
            rows += self._draw(rows, int8_error) * rms(rows, -1)[..., None]
        return x

    def _draw(self, like: Array, spread: float) -> Array:
        uniform = self._random.random(like.shape, np.float32)
        return (uniform - np.float32(0.5)) * np.float32(spread * math.sqrt(12))


def _swap_near_ties(routing: Routing, logits: Array) -> Array:
    """Make the noisy sequences take the runner-up wherever a right port might.

    A swap is rare and its error large, so a few random samples would seldom show it.
    """
    scores, used = routing.biased_scores(logits), routing.spec.n_used
    if used < routing.spec.n_experts:
        exact = scores[NOISY.start - 1]
        ranked = -np.sort(-exact, axis=-1)
        last, runner_up = ranked[:, used - 1, None], ranked[:, used, None]
        is_close = last - runner_up < TIE_MARGIN * rms(scores[NOISY] - exact, -1)[..., None]
        is_last = np.argsort(-exact, axis=-1, kind="stable").argsort(axis=-1) == used - 1
        scores[NOISY] = np.where(is_close & is_last, -np.inf, scores[NOISY])
    return routing.weights(routing.scores(logits), routing.choose(scores))


class Profile(NamedTuple):
    """The RMS of a (positions, width) array along each axis."""

    rows: Array
    columns: Array

    @classmethod
    def of(cls, *arrays: Array) -> Profile:
        """With several arrays, the largest counts."""
        return cls(*(np.max([rms(x, axis) for x in arrays], axis=0) for axis in (1, 0)))


class Tolerance:
    """The error that each precision would give one dumped tensor."""

    def __init__(self, segment: Sequence[Step], expected: Array, batch: Array) -> None:
        """``segment`` has the steps that led to it from other dumped tensors."""
        self.size = size = Profile.of(expected)
        self._bf16 = _smoothed(Profile.of(*(batch[BF16_SEQUENCES] - expected)), size)
        self._int8 = _smoothed(Profile.of(*(batch[INT8_SEQUENCES] - expected)), size)
        has_attention = any(isinstance(step.operation, Attention) for step in segment)
        self._row_margin = ROW_MARGIN * (ATTENTION_MARGIN if has_attention else 1)
        has_matmul = any(isinstance(step.operation, Linear) for step in segment)
        self._limits_median = has_attention and has_matmul and len(expected) >= MANY_POSITIONS
        self._routes = any(isinstance(step.operation, Routing) for step in segment)
        has_rope = any(isinstance(step.operation, Rope) for step in segment)
        self._float32_error = FLOAT32_ERROR + (ANGLE_ERROR * len(expected) if has_rope else 0)

    def noise(self, precision: Precision) -> Profile:
        if precision == "int8":
            return self._int8
        error = {"float32": self._float32_error, "float16": FLOAT16_ERROR, "bf16": BF16_ERROR}
        return Profile(*(it * (error[precision] / BF16_ERROR) for it in self._bf16))

    def _worst_noise(self, precision: Precision) -> Profile:
        """A swap of experts is no smaller at a finer precision, so allow for the next coarser."""
        coarser: dict[Precision, Precision] = {"float16": "bf16", "bf16": "int8"}
        return self.noise(coarser.get(precision, precision) if self._routes else precision)

    def typical_ratio(self, error: Profile, precision: Precision) -> float:
        return float(np.median(np.nan_to_num(error.rows / self.noise(precision).rows, nan=np.inf)))

    def is_doubtful(self, error: Profile, precision: Precision) -> bool:
        return self._limits_median and self.typical_ratio(error, precision) > DOUBTFUL_MEDIAN

    def row_limits(self, precision: Precision) -> Array:
        return self._row_margin * self._worst_noise(precision).rows

    def wrong_rows(self, error: Profile, precision: Precision) -> Array:
        if self._limits_median and self.typical_ratio(error, precision) > MEDIAN_MARGIN:
            return ~(error.rows <= MEDIAN_MARGIN * self.noise(precision).rows)
        return ~(error.rows <= self.row_limits(precision))

    def wrong_columns(self, error: Profile, precision: Precision) -> Array:
        return ~(error.columns <= COLUMN_MARGIN * self._worst_noise(precision).columns)

    def allows(self, error: Profile, precision: Precision) -> bool:
        return not (
            self.wrong_rows(error, precision).any() or self.wrong_columns(error, precision).any()
        )


def _smoothed(noise: Profile, size: Profile) -> Profile:
    """A few samples can be small by chance, so no row or column counts for less than is typical."""
    tiny = np.finfo(np.float32).smallest_normal / FLOAT32_ERROR
    share = max(BF16_ERROR, np.median(noise.rows / np.maximum(size.rows, tiny)))
    typical = max(float(tiny), float(rms(noise.columns, 0)))
    return Profile(
        np.maximum(noise.rows, share * size.rows + tiny),
        np.maximum(noise.columns, np.maximum(typical, share * size.columns)),
    )


def rms(x: Array, axis: int | None = None) -> Array:
    return np.asarray(np.sqrt(np.mean(np.square(x), axis=axis)))
