"""The ways in which a right port's tensors may differ from the reference's in order or scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.diff.rounding import rms
from harness.numpy_pass.operations import Array, Attention
from harness.numpy_pass.steps import Step


class Layout(NamedTuple):
    in_halves: bool = False  # The columns are in Hugging Face's order.
    is_assumed: bool = False  # The tensor is too wrong to show its order.
    scale: float = 1.0  # Attention's scale, if the port applies it to queries and not to scores

    def as_ours(self, step: Step, values: Array) -> Array:
        values = values / np.float32(self.scale)
        return (
            values[..., step.hf_columns]
            if self.in_halves and step.hf_columns is not None
            else values
        )


def layout_of(
    step: Step, steps: Sequence[Step], actual: Array, expected: Array, assume_halves: bool
) -> Layout:
    if step.hf_columns is None:
        return Layout()
    scale = _folded_scale(step, steps, actual, expected) if step.is_paired else 1.0
    # The closest position decides, since position 0 is right even where RoPE is wrong.
    as_pairs, as_halves = (
        rms(Layout(it, scale=scale).as_ours(step, actual) - expected, 1).min()
        for it in (False, True)
    )
    if max(as_pairs, as_halves) > 2 * min(as_pairs, as_halves):
        return Layout(bool(as_halves < as_pairs), scale=scale)
    return Layout(assume_halves, is_assumed=True, scale=scale)


def _folded_scale(step: Step, steps: Sequence[Step], actual: Array, expected: Array) -> float:
    """Neither RoPE nor the order of columns changes a row's length, so the lengths decide."""
    ratio = np.median(rms(actual, 1) / rms(expected, 1))
    for other in steps:
        if other.layer == step.layer and isinstance(other.operation, Attention):
            scale = other.operation.scale
            if step.kind.startswith("q") and abs(ratio / scale - 1) < 0.02 < abs(ratio - 1):
                return scale
    return 1.0
