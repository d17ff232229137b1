"""The values that a block type lets each weight take, fitted to a matrix; and its bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Grid(NamedTuple):
    """weight = scale * code + offset, with one scale and offset for each group of a row."""

    scales: Array  # (rows, groups)
    offsets: Array
    lowest: int  # code
    highest: int
    header: Array  # (rows, blocks, bytes): the scales as the type stores them


class BlockFormat(NamedTuple):
    fit: Callable[[Array, Array], Grid]  # weights (rows, columns), and each column's importance
    pack: Callable[[Array, Array], Array]  # header, and codes less the lowest: (rows, blocks, n)


def inverse(values: Array) -> Array:
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=abs(values) > 1e-30))


def _groups(weights: Array, importance: Array, size: int) -> tuple[Array, Array]:
    """With a group's members on the first axis, so that sums over it are of whole arrays."""
    grouped = np.ascontiguousarray(weights.reshape(len(weights), -1, size).transpose(2, 0, 1))
    return grouped, importance.reshape(-1, size).T[:, None].astype(np.float32)


def _largest(values: Array, axis: int) -> Array:
    """The value of greatest size, with its sign."""
    high, low = values.max(axis), values.min(axis)
    return np.asarray(np.where(high > -low, high, low))


def _symmetric_scales(weights: Array, importance: Array, size: int, zero: int) -> Array:
    """The best of some ways to place the largest weight, each refitted by least squares."""
    x, weight = _groups(weights, importance, size)
    weighted, unit = x * weight, x * inverse(_largest(x, 0))
    best, best_gain = np.zeros_like(x[0]), np.zeros_like(x[0])
    for place in np.linspace(-1.2, 1.2, 9) - zero if zero < 64 else [1 - zero]:
        codes = np.rint(unit * np.float32(place)).clip(-zero, zero - 1)
        along, length = (codes * weighted).sum(0), (codes * codes * weight).sum(0)
        scales = along * inverse(length)
        best = np.where(scales * along > best_gain, scales, best)
        best_gain = np.maximum(scales * along, best_gain)
    return np.asarray(best)


def _affine_scales(weights: Array, importance: Array, top: int) -> tuple[Array, Array]:
    """Scales, and the offsets to subtract, which may not be negative."""
    x, weight = _groups(weights, importance, 32)
    weight = weight / weight.sum(0)
    low, mean = np.minimum(x.min(0), 0), (x * weight).sum(0)
    unit = (x - low) * inverse(x.max(0) - low)
    best, best_error = np.zeros((2, *mean.shape), np.float32), np.full_like(mean, np.inf)
    for stretch in (-0.6, -0.2, 0.2, 0.6, 1.2):
        for shift in (0.2, 0.5, 0.8):  # how much of the stretch falls below the lowest code
            placed = unit * np.float32(top + stretch) - np.float32(stretch * shift)
            codes = np.rint(placed).clip(0, top)
            centred = codes - (middle := (codes * weight).sum(0))
            scale = (centred * x * weight).sum(0) * inverse((centred * centred * weight).sum(0))
            offset = np.maximum(scale * middle - mean, 0)
            error = (np.square(codes * scale - offset - x) * weight).sum(0)
            best = np.where(error < best_error, [scale, offset], best)
            best_error = np.minimum(error, best_error)
    return best[0], best[1]


def _in_steps(values: Array, per_block: int, lowest: int, highest: int) -> tuple[Array, Array]:
    """Each block's values as small integers times one float16."""
    blocks = values.reshape(len(values), -1, per_block)
    step = (_largest(blocks, 2) / (lowest or highest)).astype("<f2")[..., None]
    return step, np.rint(blocks * inverse(step.astype(np.float32))).clip(lowest, highest)


def _fit_symmetric(weights: Array, importance: Array, zero: int) -> Grid:
    stored = _symmetric_scales(weights, importance, 32, zero).astype("<f2")
    scales, lowest = stored.astype(np.float32), max(-zero, -127)
    return Grid(scales, np.zeros_like(scales), lowest, zero - 1, stored[..., None].view(np.uint8))


def _fit_q6_k(weights: Array, importance: Array) -> Grid:
    step, counts = _in_steps(_symmetric_scales(weights, importance, 16, 32), 16, -128, 127)
    scales = (counts * step).reshape(len(weights), -1)
    header = np.concatenate([counts.astype(np.int8).view(np.uint8), step.view(np.uint8)], 2)
    return Grid(scales, np.zeros_like(scales), -32, 31, header)


def _fit_q4_k(weights: Array, importance: Array) -> Grid:
    fitted = [_in_steps(each, 8, 0, 63) for each in _affine_scales(weights, importance, 15)]
    scales, offsets = ((counts * step).reshape(len(weights), -1) for step, counts in fitted)
    s, t = (counts.astype(np.uint8) for _, counts in fitted)
    # The first four of each are whole, and lend their top bits to the other four.
    firsts = [each[..., :4] | each[..., 4:] >> 4 << 6 for each in (s, t)]
    steps = [step.view(np.uint8) for step, _ in fitted]
    header = np.concatenate([*steps, *firsts, s[..., 4:] & 15 | t[..., 4:] << 4], 2)
    return Grid(scales, -offsets, 0, 15, header)


def _nibbles(codes: Array, span: int) -> Array:
    """Each byte holds the low bits of two codes that lie ``span`` apart."""
    pairs = codes.reshape(*codes.shape[:2], -1, 2, span) & 15
    return np.asarray((pairs[..., 0, :] | pairs[..., 1, :] << 4).reshape(*codes.shape[:2], -1))


def _pack_q6_k(header: Array, codes: Array) -> Array:
    high = codes.reshape(*codes.shape[:2], 2, 4, 32) >> 4 << np.array([[0], [2], [4], [6]], "u1")
    high = np.bitwise_or.reduce(high, axis=3).reshape(*codes.shape[:2], -1)
    return np.concatenate([_nibbles(codes, 64), high, header], 2)


def _pack_q5_0(header: Array, codes: Array) -> Array:
    return np.concatenate([header, np.packbits(codes >> 4, 2, "little"), _nibbles(codes, 16)], 2)


def _pack_nibbles(header: Array, codes: Array, span: int) -> Array:
    return np.concatenate([header, _nibbles(codes, span)], 2)


def _pack_q8_0(header: Array, codes: Array) -> Array:
    return np.concatenate([header, codes - np.uint8(127)], 2)  # it wraps round to int8


FORMATS = {
    "Q4_0": BlockFormat(partial(_fit_symmetric, zero=8), partial(_pack_nibbles, span=16)),
    "Q5_0": BlockFormat(partial(_fit_symmetric, zero=16), _pack_q5_0),
    "Q8_0": BlockFormat(partial(_fit_symmetric, zero=128), _pack_q8_0),
    "Q4_K": BlockFormat(_fit_q4_k, partial(_pack_nibbles, span=32)),
    "Q6_K": BlockFormat(_fit_q6_k, _pack_q6_k),
}
