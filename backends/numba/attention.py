"""Attention, as two matrix products with a softmax between them.

A head's keys are stored as the panels of a matrix (positions, head_dim), and its values as those
of a matrix (head_dim, positions), so ``multiply`` serves for both.

Tokens arrive as spans: up to TILE_ROWS consecutive tokens of one sequence.
"""

from __future__ import annotations

import math

import numpy as np

from harness.checkpoint import Config
from harness_backends.numba.intrinsics import LANES, floats_at
from harness_backends.numba.jit import Array, Integers, kernel
from harness_backends.numba.layout import Scratch, Weights, padded, zeros
from harness_backends.numba.product import multiply
from harness_backends.numba.rowwise import rotate, softmax
from harness_backends.numba.thread_pool import Worker, claim, claimed

# A span's fields: its cache, the row and the position of its first token, and its length.
ADDRESS, CAPACITY, ROW, POSITION, LENGTH = range(5)


class KVCache:
    """One sequence's keys and values. Kernels get its address, so one call can take many."""

    def __init__(self, config: Config, capacity: int) -> None:
        self.capacity = capacity = padded(capacity)
        heads, size = config.n_layers * config.n_kv_heads, padded(config.head_dim)
        memory = zeros(heads, 2, capacity * size)
        self.address = memory.ctypes.data
        self.keys = memory[:, 0].reshape(heads, capacity // LANES, size, LANES)
        self.values = memory[:, 1].reshape(heads, size // LANES, capacity, LANES)


@kernel
def cache_of(span: Integers, head: int, head_dim: int) -> tuple[Array, Array]:
    """``keys[head]`` and ``values[head]`` of a span's KVCache. Heads count on through layers."""
    capacity, size = span[CAPACITY], -(-head_dim // LANES) * LANES
    n_bytes = 4 * capacity * size
    address = span[ADDRESS] + 2 * head * n_bytes
    keys = floats_at(address, (capacity // LANES, size, LANES))
    values = floats_at(address + n_bytes, (size // LANES, capacity, LANES))
    return keys, values


@kernel
def store_kv(worker: Worker, w: Weights, qkv: Array, spans: Integers, layer: int) -> None:
    """Turn the new keys by their positions, and store them with the new values."""
    size = w.head_dim
    kv_width = -(-w.n_kv_heads * size // LANES) * LANES
    while claim(worker, w.n_kv_heads):
        head = claimed(worker)
        value_start = qkv.shape[1] - kv_width + head * size
        for index in range(len(spans)):
            span = spans[index]
            keys, values = cache_of(span, layer * w.n_kv_heads + head, size)
            for token in range(span[LENGTH]):
                row, position = qkv[span[ROW] + token], span[POSITION] + token
                key, value = row[value_start - kv_width :], row[value_start:]
                rotate(key, w.cos[position], w.sin[position])
                for i in range(size):
                    keys[position // LANES, i, position % LANES] = key[i]
                    values[i // LANES, position, i % LANES] = value[i]


@kernel
def attend(worker: Worker, w: Weights, s: Scratch, spans: Integers, layer: int) -> None:
    """For each token and head: the average of the values, weighted by how well keys match."""
    size, group = w.head_dim, w.n_heads // w.n_kv_heads
    scale = np.float32(1 / math.sqrt(size))
    scores, result = s.scores[worker.number], s.head[worker.number]
    while claim(worker, w.n_heads * len(spans)):
        task = claimed(worker)
        head, span = task // len(spans), spans[task % len(spans)]
        keys, values = cache_of(span, layer * w.n_kv_heads + head // group, size)
        row, position, length, column = span[ROW], span[POSITION], span[LENGTH], head * size
        end = position + length
        n_panels = -(-end // LANES)

        for token in range(length):
            rotate(s.qkv[row + token][column:], w.cos[position + token], w.sin[position + token])
        queries = s.qkv[row : row + length, column : column + size]
        multiply(scores[:length, : n_panels * LANES], queries, keys[:n_panels])
        for token in range(length):
            visible = position + token + 1  # no token sees a later one
            softmax(scores[token][:visible], scale)
            for later in range(visible, end):
                scores[token, later] = 0
        multiply(result[:length, : len(values) * LANES], scores[:length, :end], values)
        for token in range(length):
            gathered = s.gathered[row + token][column:]
            for i in range(size):
                gathered[i] = result[token, i]
