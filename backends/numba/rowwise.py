"""Arithmetic on one contiguous row, in loops plain enough for LLVM to vectorise.

Constants are float32: a Python float would turn the whole expression into float64.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from harness_backends.numba.jit import Array, kernel, summing_kernel

ZERO, ONE = np.float32(0), np.float32(1)
LOG2_E = np.float32(math.log2(math.e))
LN2_HIGH = np.float32(355 / 512)  # as in Cephes's expf: so few bits that its multiples are exact
LN2_LOW = np.float32(math.log(2) - 355 / 512)
TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))
NEGLIGIBLE = np.float32(-60)  # exp of less counts as 0, well short of the slow subnormal numbers
GELU_LINEAR = np.float32(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = np.float32(0.044715 * GELU_LINEAR)


@kernel
def exp(x: Any) -> Any:
    """e ** x for x <= 0, as 2 ** n * e ** rest. A call to the C library would not vectorise."""
    n = np.rint(max(x, NEGLIGIBLE) * LOG2_E)
    rest = x - n * LN2_HIGH - n * LN2_LOW
    series = ZERO
    for coefficient in TAYLOR:
        series = series * rest + coefficient
    two_to_the_n = np.int32((np.int32(n) + 127) << 23).view(np.float32)
    return ZERO if x < NEGLIGIBLE else series * two_to_the_n


@summing_kernel
def total(x: Array) -> Any:
    result = ZERO
    for i in range(len(x)):
        result += x[i]
    return result


@summing_kernel
def dot(a: Array, b: Array) -> Any:
    result = ZERO
    for i in range(len(a)):
        result += a[i] * b[i]
    return result


@kernel
def inverse_rms(x: Array, epsilon: float) -> Any:
    return np.float32(1 / math.sqrt(dot(x, x) / len(x) + epsilon))


@kernel
def rmsnorm(out: Array, x: Array, gains: Array, epsilon: float) -> None:
    scale = inverse_rms(x, epsilon)
    for i in range(len(gains)):
        out[i] = x[i] * scale * gains[i]


@kernel
def softmax(scores: Array, scale: np.float32) -> None:
    """Replace scores with the softmax of ``scores * scale``."""
    top = scores[0]
    for i in range(len(scores)):
        top = max(top, scores[i])
    for i in range(len(scores)):
        scores[i] = exp((scores[i] - top) * scale)
    share = ONE / total(scores)
    for i in range(len(scores)):
        scores[i] *= share


@kernel
def windowed_softmax(scores: Array, visible: int, window: int, scale: np.float32) -> None:
    """Of the ``window`` scores that end at ``visible``. All others become 0."""
    first = max(0, visible - window)
    softmax(scores[first:visible], scale)
    for i in range(first):
        scores[i] = 0
    for i in range(visible, len(scores)):
        scores[i] = 0


@kernel
def sigmoid(x: Any) -> Any:
    small = exp(-abs(x))
    return (ONE if x > 0 else small) / (ONE + small)


@kernel
def openness(g: Any, gelu: bool) -> Any:
    """SiLU and GELU are both g times this."""
    return sigmoid(g * (GELU_LINEAR + GELU_CUBIC * g * g) if gelu else g)


@kernel
def apply_gate(gate: Array, up: Array, gelu: bool) -> None:
    """Replace gate with its activation times up."""
    for i in range(len(gate)):
        gate[i] *= openness(gate[i], gelu) * up[i]


@kernel
def add_bias(x: Array, bias: Array) -> None:
    for i in range(len(bias)):
        x[i] += bias[i]


@kernel
def rotate(head: Array, cos: Array, sin: Array) -> None:
    """RoPE: turn each adjacent pair by its angle."""
    for pair in range(len(cos)):
        a, b = head[2 * pair], head[2 * pair + 1]
        head[2 * pair] = a * cos[pair] - b * sin[pair]
        head[2 * pair + 1] = a * sin[pair] + b * cos[pair]
