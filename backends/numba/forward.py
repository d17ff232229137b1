"""A whole forward pass, which every worker runs. Each call in it is a phase of thread_pool.py.

Attention is two matmuls with a softmax between them. The KV cache stores a head's keys as the
panels of a matrix (positions, head_dim), and its values as those of a matrix (head_dim, positions),
so one matmul kernel serves for both.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from harness_backends.numba.intrinsics import LANES, floats_at
from harness_backends.numba.jit import Array, Integers, kernel
from harness_backends.numba.kernels import (
    add_bias,
    apply_gate,
    apply_rope,
    claimed_panels,
    linear,
    matmul,
    rmsnorm,
    task_count,
    windowed_softmax,
)
from harness_backends.numba.thread_pool import Worker, claim, claimed

ROWS_PER_TASK = 8

# A span is up to TILE_ROWS consecutive tokens of one sequence.
# Its fields are: its KV cache, the row and the position of its first token, and its length.
ADDRESS, CAPACITY, ROW, POSITION, LENGTH = range(5)


class Weights(NamedTuple):
    """Matrices are panels (see kernels.py). A layer's arrays have the layer as first index.

    A vector that the model lacks is empty.
    """

    n_heads: int
    n_kv_heads: int
    head_dim: int
    norm_eps: float
    gelu: bool
    embedding_scale: np.float32
    score_scale: np.float32
    residual_scale: np.float32
    windows: Integers
    ropes: Integers  # which table, or -1 for none
    cos: Array  # (tables, seq_len, head_dim / 2)
    sin: Array
    embedding: Array
    attention_norm: Array
    qkv: Array  # the panels of wq, then of wk, then of wv
    q_bias: Array
    k_bias: Array
    v_bias: Array
    q_norm: Array
    k_norm: Array
    wo: Array
    attention_post_norm: Array
    ffn_norm: Array
    gate: Array
    up: Array
    down: Array
    ffn_post_norm: Array
    final_norm: Array  # divided by logit_divisor
    classifier: Array


class Scratch(NamedTuple):
    """Activations, with a row for each token."""

    x: Array  # the residual stream
    block_out: Array  # the latest block's output, not yet added to x
    normed: Array
    qkv: Array
    attn_out: Array  # the heads' outputs, side by side
    gate: Array
    up: Array
    scores: Array  # (pool size, TILE_ROWS, seq_len): each worker has its own
    head: Array  # (pool size, TILE_ROWS, head_dim)


def forward(
    worker: Worker,
    w: Weights,
    s: Scratch,
    tokens: Integers,  # of all the sequences, one after another
    spans: Integers,  # which sequence and position each token has
    wanted: Integers,  # the rows whose logits are wanted
    logits: Array,  # (len(wanted), padded vocabulary)
    hidden_states: Array,  # (n_layers + 1, tokens, dim), or empty if none are wanted
) -> None:
    rows = len(tokens)
    embed(worker, s.x, s.block_out, w.embedding, tokens)
    post_norm, scale = w.final_norm[:0], w.embedding_scale  # apply to s.block_out
    for layer in range(len(w.qkv)):
        add_and_norm(worker, w, s, rows, post_norm, scale, w.attention_norm[layer])
        if len(hidden_states):
            copy_rows(worker, hidden_states[layer], s.x)
        linear(worker, s.qkv[:rows], s.normed[:rows], w.qkv[layer])
        store_kv(worker, w, s.qkv, spans, layer)
        attend(worker, w, s, spans, layer)
        linear(worker, s.block_out[:rows], s.attn_out[:rows], w.wo[layer])
        post_norm, scale = w.attention_post_norm[layer], w.residual_scale

        add_and_norm(worker, w, s, rows, post_norm, scale, w.ffn_norm[layer])
        gate_and_up(worker, w, layer, s.gate[:rows], s.up[:rows], s.normed[:rows])
        linear(worker, s.block_out[:rows], s.gate[:rows], w.down[layer])
        post_norm = w.ffn_post_norm[layer]

    add_and_norm(worker, w, s, rows, post_norm, scale, w.final_norm)
    if len(hidden_states):
        copy_rows(worker, hidden_states[-1], s.normed)
    gather_rows(worker, s.x, s.normed, wanted)
    linear(worker, logits, s.x[: len(wanted)], w.classifier)


@kernel
def embed(worker: Worker, x: Array, block_out: Array, embedding: Array, tokens: Integers) -> None:
    """Zero each residual stream, and leave its token's embedding for ``add_and_norm`` to add."""
    while claim(worker, len(tokens)):
        row = claimed(worker)
        panel, lane = divmod(tokens[row], LANES)
        for i in range(x.shape[1]):
            x[row, i], block_out[row, i] = 0, embedding[panel, i, lane]


@kernel
def add_and_norm(
    worker: Worker,
    w: Weights,
    s: Scratch,
    rows: int,
    post_norm: Array,
    scale: np.float32,
    gains: Array,
) -> None:
    """Add the latest block's output to the residual stream, and normalise that for the next."""
    while claim(worker, -(-rows // ROWS_PER_TASK)):
        task = claimed(worker)
        for row in range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, rows)):
            x, block_out = s.x[row], s.block_out[row]
            if len(post_norm):
                rmsnorm(block_out, block_out[: len(x)], post_norm, w.norm_eps)
            for i in range(len(x)):
                x[i] += block_out[i] * scale
            rmsnorm(s.normed[row], x, gains, w.norm_eps)


@kernel
def store_kv(worker: Worker, w: Weights, qkv: Array, spans: Integers, layer: int) -> None:
    """Apply RoPE to the new keys, and store them in the KV cache with the new values."""
    size = w.head_dim
    kv_width = -(-w.n_kv_heads * size // LANES) * LANES
    while claim(worker, w.n_kv_heads):
        head = claimed(worker)
        columns = slice(head * size, (head + 1) * size)
        value_start = qkv.shape[1] - kv_width + head * size
        for index in range(len(spans)):
            span = spans[index]
            keys, values = cache_of(span, layer * w.n_kv_heads + head, size, 0)
            for token in range(span[LENGTH]):
                row, position = qkv[span[ROW] + token], span[POSITION] + token
                key, value = row[value_start - kv_width :][:size], row[value_start:]
                bias_norm_rope(key, w.k_bias[layer][columns], w.k_norm[layer], w, layer, position)
                add_bias(value, w.v_bias[layer][columns])
                for i in range(size):
                    keys[position // LANES, i, position % LANES] = key[i]
                    values[i // LANES, position, i % LANES] = value[i]


@kernel
def attend(worker: Worker, w: Weights, s: Scratch, spans: Integers, layer: int) -> None:
    """Write ``attn_out``: for each token and head, the values averaged by attention weight."""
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
            bias_norm_rope(query, bias, w.q_norm[layer], w, layer, position + token)
        queries = s.qkv[row : row + length, column : column + size]
        matmul(scores[:length, : n_panels * LANES], queries, keys[:n_panels])
        for token in range(length):
            visible = position + token + 1 - start  # no token sees a later one
            windowed_softmax(scores[token][:end], visible, w.windows[layer], w.score_scale)
        matmul(result[:length, : len(values) * LANES], scores[:length, :end], values)
        for token in range(length):
            attn_out = s.attn_out[row + token][column:]
            for i in range(size):
                attn_out[i] = result[token, i]


@kernel
def bias_norm_rope(head: Array, bias: Array, gains: Array, w: Weights, layer: int, at: int) -> None:
    """Apply the bias, the QK norm and RoPE to one query or key head at position ``at``."""
    add_bias(head, bias)
    if len(gains):
        rmsnorm(head, head, gains, w.norm_eps)
    table = w.ropes[layer]
    if table >= 0:
        apply_rope(head, w.cos[table, at], w.sin[table, at])


@kernel
def cache_of(span: Integers, head: int, head_dim: int, start: int) -> tuple[Array, Array]:
    """Return a span's ``keys[head]`` and ``values[head]``. Heads count on through the layers.

    Both begin at the position ``start``, a multiple of LANES.
    """
    capacity, size = span[CAPACITY], -(-head_dim // LANES) * LANES
    n_bytes = 4 * capacity * size
    address = span[ADDRESS] + 2 * head * n_bytes
    keys = floats_at(address + 4 * start * size, (capacity // LANES, size, LANES))
    values = floats_at(address + n_bytes + 4 * start * LANES, (size // LANES, capacity, LANES))
    return keys, values


@kernel
def gate_and_up(worker: Worker, w: Weights, layer: int, gate: Array, up: Array, x: Array) -> None:
    """Compute both projections of x, and leave activation(gate) * up in ``gate``."""
    w_gate, w_up = w.gate[layer], w.up[layer]
    inputs = x[:, : w_gate.shape[1]]
    while claim(worker, task_count(worker, len(w_gate))):
        start, stop = claimed_panels(worker, len(w_gate))
        left, right = start * LANES, stop * LANES
        matmul(gate[:, left:right], inputs, w_gate[start:stop])
        matmul(up[:, left:right], inputs, w_up[start:stop])
        for row in range(len(x)):
            apply_gate(gate[row][left:right], up[row][left:right], w.gelu)


@kernel
def copy_rows(worker: Worker, out: Array, x: Array) -> None:
    """``out = x[: len(out)]``."""
    while claim(worker, len(out)):
        row = claimed(worker)
        for i in range(x.shape[1]):
            out[row, i] = x[row, i]


@kernel
def gather_rows(worker: Worker, out: Array, x: Array, rows: Integers) -> None:
    """``out = x[rows]``."""
    while claim(worker, len(rows)):
        task = claimed(worker)
        for i in range(x.shape[1]):
            out[task, i] = x[rows[task], i]
