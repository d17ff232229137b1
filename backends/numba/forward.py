"""A whole forward pass, which every worker runs. Each step is one phase of thread_pool.py."""

from __future__ import annotations

import numpy as np

from harness_backends.numba.attention import attend, store_kv
from harness_backends.numba.intrinsics import LANES
from harness_backends.numba.jit import Array, Integers, kernel
from harness_backends.numba.layout import Scratch, Weights
from harness_backends.numba.product import claimed_panels, multiply, project, shares
from harness_backends.numba.rowwise import apply_gate, rmsnorm
from harness_backends.numba.thread_pool import Worker, claim, claimed

ROWS_PER_TASK = 8


def forward(
    worker: Worker,
    w: Weights,
    s: Scratch,
    tokens: Integers,  # of all the sequences, one after another
    spans: Integers,  # which sequence and position each token has: see attention.py
    wanted: Integers,  # the rows whose logits are wanted
    logits: Array,  # (len(wanted), padded vocabulary)
) -> None:
    rows = len(tokens)
    embed(worker, s.x, s.found, w.embedding, tokens)
    post_norm, scale = w.final_norm[:0], w.embedding_scale  # for what was found last
    for layer in range(len(w.qkv)):
        add_and_norm(worker, w, s, rows, post_norm, scale, w.attention_norm[layer])
        project(worker, s.qkv[:rows], s.normed[:rows], w.qkv[layer])
        store_kv(worker, w, s.qkv, spans, layer)
        attend(worker, w, s, spans, layer)
        project(worker, s.found[:rows], s.gathered[:rows], w.wo[layer])
        post_norm, scale = w.attention_post_norm[layer], w.residual_scale

        add_and_norm(worker, w, s, rows, post_norm, scale, w.ffn_norm[layer])
        widen(worker, w, layer, s.gate[:rows], s.up[:rows], s.normed[:rows])
        project(worker, s.found[:rows], s.gate[:rows], w.down[layer])
        post_norm = w.ffn_post_norm[layer]

    add_and_norm(worker, w, s, rows, post_norm, scale, w.final_norm)
    select(worker, s.x, s.normed, wanted)
    project(worker, logits, s.x[: len(wanted)], w.classifier)


@kernel
def embed(worker: Worker, x: Array, found: Array, embedding: Array, tokens: Integers) -> None:
    """Start each residual stream empty, with its token's embedding as the first thing to add."""
    while claim(worker, len(tokens)):
        row = claimed(worker)
        panel, lane = divmod(tokens[row], LANES)
        for i in range(x.shape[1]):
            x[row, i], found[row, i] = 0, embedding[panel, i, lane]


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
    """Add the latest block's findings to the stream, and normalise it for the next block."""
    while claim(worker, -(-rows // ROWS_PER_TASK)):
        task = claimed(worker)
        for row in range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, rows)):
            x, found = s.x[row], s.found[row]
            if len(post_norm):
                rmsnorm(found, found[: len(x)], post_norm, w.norm_eps)
            for i in range(len(x)):
                x[i] += found[i] * scale
            rmsnorm(s.normed[row], x, gains, w.norm_eps)


@kernel
def widen(worker: Worker, w: Weights, layer: int, gate: Array, up: Array, x: Array) -> None:
    """Project x twice, and let one result gate the other. The product is in ``gate``."""
    w_gate, w_up = w.gate[layer], w.up[layer]
    inputs = x[:, : w_gate.shape[1]]
    while claim(worker, shares(worker, len(w_gate))):
        start, stop = claimed_panels(worker, len(w_gate))
        left, right = start * LANES, stop * LANES
        multiply(gate[:, left:right], inputs, w_gate[start:stop])
        multiply(up[:, left:right], inputs, w_up[start:stop])
        for row in range(len(x)):
            apply_gate(gate[row][left:right], up[row][left:right], w.gelu)


@kernel
def select(worker: Worker, out: Array, x: Array, rows: Integers) -> None:
    """``out = x[rows]``."""
    while claim(worker, len(rows)):
        task = claimed(worker)
        for i in range(x.shape[1]):
            out[task, i] = x[rows[task], i]
