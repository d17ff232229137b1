"""How far results may differ from the golden ones. A backend cannot loosen these limits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from harness.contracts import CacheType, Precision, TrainingPrecision
from harness.sampling import kl_divergence, log_softmax

Rows = NDArray[np.float32]  # (positions, vocab)
Measure = Callable[[Rows, Rows], NDArray[np.floating]]  # (expected, actual) -> one error a row
Limits = tuple[tuple[str, Measure, float], ...]


def _largest(expected: Rows, actual: Rows) -> NDArray[np.floating]:
    return np.asarray(np.abs(actual - expected).max(axis=1))


def _relative_rms(expected: Rows, actual: Rows) -> NDArray[np.floating]:
    return np.asarray(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))


def _kl(expected: Rows, actual: Rows) -> NDArray[np.floating]:
    return kl_divergence(log_softmax(expected), log_softmax(actual))


# Each limit holds at every position. The golden logits have a spread of about 1.
LIMITS: Mapping[Precision, Limits] = MappingProxyType(
    {
        "float32": (("largest error", _largest, 1e-4),),
        "int8": (("relative RMS error", _relative_rms, 0.08), ("KL divergence", _kl, 0.005)),
    }
)
# A float16 KV cache moves the golden logits by up to 0.01. int8's limits allow for that.
FLOAT16_CACHE_LIMITS: Mapping[Precision, Limits] = MappingProxyType(
    {**LIMITS, "float32": (("largest error", _largest, 0.02),)}
)
# A limit on |error| / |golden values|. bfloat16 rounds each input by up to 0.4%.
TRAINING_LIMITS: Mapping[TrainingPrecision, float] = MappingProxyType(
    {"float32": 1e-4, "bf16": 0.04}
)


def first_wrong_row(
    expected: Rows, actual: Rows, precision: Precision, cache: CacheType = "float32"
) -> tuple[int, str] | None:
    """Return the first row that is out of tolerance and by how much, or None."""
    limits = (FLOAT16_CACHE_LIMITS if cache == "float16" else LIMITS)[precision]
    with np.errstate(all="ignore"):
        errors = [(name, error(expected, actual), limit) for name, error, limit in limits]
    for row, logits in enumerate(actual):
        if not np.isfinite(logits).all():
            return row, "the values hold NaN or infinity"
        for name, sizes, limit in errors:
            if not sizes[row] <= limit:
                return row, f"{name} {sizes[row]:.3g}, over the limit of {limit:g}"
    return None


def training_error(
    expected: ArrayLike, actual: ArrayLike, precision: TrainingPrecision = "float32"
) -> str | None:
    """Return by how much a loss or a tensor is out of tolerance, or None."""
    if not np.isfinite(actual).all():
        return "NaN or infinity"
    error = np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)
    if error <= (limit := TRAINING_LIMITS[precision]):
        return None
    return f"relative error {error:.3g}, over the limit of {limit:g}"
