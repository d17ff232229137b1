"""Attention, as two matrix products with a softmax between them.

A head's keys are stored as the panels of a matrix (positions, head_dim), and its values as those
of a matrix (head_dim, positions), so ``multiply`` serves for both.

Tokens arrive as spans: up to TILE_ROWS consecutive tokens of one sequence.
"""

from __future__ import annotations

from harness.checkpoint import Config
from harness_backends.numba.intrinsics import LANES, floats_at
from harness_backends.numba.jit import Array, Integers, kernel
from harness_backends.numba.layout import Scratch, Weights, padded, zeros
from harness_backends.numba.product import multiply
from harness_backends.numba.rowwise import add_bias, rmsnorm, rotate, windowed_softmax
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
def cache_of(span: Integers, head: int, head_dim: int, start: int) -> tuple[Array, Array]:
    """``keys[head]`` and ``values[head]`` of a span's KVCache. Heads count on through layers.

    Both begin at the position ``start``, a multiple of LANES.
    """
    capacity, size = span[CAPACITY], -(-head_dim // LANES) * LANES
    n_bytes = 4 * capacity * size
    address = span[ADDRESS] + 2 * head * n_bytes
    keys = floats_at(address + 4 * start * size, (capacity // LANES, size, LANES))
    values = floats_at(address + n_bytes + 4 * start * LANES, (size // LANES, capacity, LANES))
    return keys, values


@kernel
def finish_head(head: Array, bias: Array, gains: Array, w: Weights, layer: int, at: int) -> None:
    """What a query or a key goes through after its matrix."""
    add_bias(head, bias)
    if len(gains):
        rmsnorm(head, head, gains, w.norm_eps)
    table = w.ropes[layer]
    if table >= 0:
        rotate(head, w.cos[table, at], w.sin[table, at])


@kernel
def store_kv(worker: Worker, w: Weights, qkv: Array, spans: Integers, layer: int) -> None:
    """Turn the new keys by their positions, and store them with the new values."""
    size = w.head_dim
    kv_width = -(-w.n_kv_heads * size // LANES) * LANES
    while claim(worker, w.n_kv_heads):
        head = claimed(worker)
        own = slice(head * size, (head + 1) * size)
        value_start = qkv.shape[1] - kv_width + head * size
        for index in range(len(spans)):
            span = spans[index]
            keys, values = cache_of(span, layer * w.n_kv_heads + head, size, 0)
            for token in range(span[LENGTH]):
                row, position = qkv[span[ROW] + token], span[POSITION] + token
                key, value = row[value_start - kv_width :][:size], row[value_start:]
                finish_head(key, w.k_bias[layer][own], w.k_norm[layer], w, layer, position)
                add_bias(value, w.v_bias[layer][own])
                for i in range(size):
                    keys[position // LANES, i, position % LANES] = key[i]
                    values[i // LANES, position, i % LANES] = value[i]


@kernel
def attend(worker: Worker, w: Weights, s: Scratch, spans: Integers, layer: int) -> None:
    """For each token and head: the average of the values, weighted by how well keys match."""
    size, group = w.head_dim, w.n_heads // w.n_kv_heads
    scores, result = s.scores[worker.number], s.head[worker.number]
    while claim(worker, w.n_heads * len(spans)):
        task = claimed(worker)
        head, span = task // len(spans), spans[task % len(spans)]
        row, position, length, column = span[ROW], span[POSITION], span[LENGTH], head * size
        start = max(0, position + 1 - w.windows[layer]) // LANES * LANES  # scores count from here
        keys, values = cache_of(span, layer * w.n_kv_heads + head // group, size, start)
        end = position + length - start
        n_panels = -(-end // LANES)

        for token in range(length):
            query, bias = s.qkv[row + token][column:][:size], w.q_bias[layer][column:][:size]
            finish_head(query, bias, w.q_norm[layer], w, layer, position + token)
        queries = s.qkv[row : row + length, column : column + size]
        multiply(scores[:length, : n_panels * LANES], queries, keys[:n_panels])
        for token in range(length):
            visible = position + token + 1 - start  # no token sees a later one
            windowed_softmax(scores[token][:end], visible, w.windows[layer], w.score_scale)
        multiply(result[:length, : len(values) * LANES], scores[:length, :end], values)
        for token in range(length):
            gathered = s.gathered[row + token][column:]
            for i in range(size):
                gathered[i] = result[token, i]
