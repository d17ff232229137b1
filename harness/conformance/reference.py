"""The forward pass in NumPy, for judging a model of any size. It keeps none of the weights."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint, Tensor
from harness.sampling.probabilities import log_softmax

Array = NDArray[Any]


def reference_loss(checkpoint: Checkpoint, tokens: Array, targets: Array) -> float:
    losses = []
    for sequence, wanted in zip(tokens, targets, strict=True):  # one at a time: logits are large
        [logits] = reference_logits(checkpoint, [sequence.tolist()])
        losses.append(-log_softmax(logits)[np.arange(len(wanted)), wanted])
    return float(np.mean(losses, dtype=np.float64))


def reference_logits(checkpoint: Checkpoint, sequences: Sequence[Sequence[int]]) -> Array:
    """(sequences, time, vocab), for sequences of one length."""
    config, embedding = checkpoint.config, checkpoint.tensors["embedding"]
    x = np.array([[embedding.float32(t, t + 1)[0] for t in tokens] for tokens in sequences])
    count, time = x.shape[:2]
    ages = np.arange(time)[:, None] - np.arange(time)  # of each key, as each query sees it

    @cache
    def turns(table: int) -> Array:
        cos, sin = checkpoint.rope_tables(table)
        return np.asarray((cos + 1j * sin)[:time], np.complex64)

    def norm(x: Array, gains: Tensor) -> Array:
        scale = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + config.norm_eps)
        return np.asarray(x / scale * gains.float32())

    def project(x: Array, matrix: Tensor) -> Array:
        return np.concatenate([x @ matrix.float32(*rows).T for rows in matrix.blocks()], axis=-1)

    def biased(x: Array, layer: int, name: str) -> Array:
        bias = checkpoint.layer(layer, f"{name}_bias").float32() if config.qkv_bias else 0
        return project(x, checkpoint.layer(layer, name)) + bias

    def heads(x: Array) -> Array:  # (sequences, n_heads, time, head_dim)
        split = x.reshape(count, time, -1, config.head_dim).swapaxes(1, 2)
        return np.repeat(split, config.n_heads // split.shape[1], axis=1)

    for index in range(config.n_layers):
        normed = norm(x, checkpoint.layer(index, "attention_norm"))
        q, k, v = (heads(biased(normed, index, name)) for name in ("wq", "wk", "wv"))
        window, table = config.layer_spec(index)
        if table is not None:
            q, k = ((each.view(np.complex64) * turns(table)).view(np.float32) for each in (q, k))
        seen = (ages >= 0) & (ages < (window or time))
        scores = np.where(seen, q @ k.swapaxes(2, 3) / config.head_dim**0.5, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        gathered = (weights / weights.sum(axis=-1, keepdims=True) @ v).swapaxes(1, 2)
        x = x + project(gathered.reshape(count, time, -1), checkpoint.layer(index, "wo"))
        normed = norm(x, checkpoint.layer(index, "ffn_norm"))
        gate, up = (project(normed, checkpoint.layer(index, w)) for w in ("gate", "up"))
        x = x + project(gate * (1 + np.tanh(gate / 2)) / 2 * up, checkpoint.layer(index, "down"))
    return project(norm(x, checkpoint.tensors["final_norm"]), checkpoint.classifier)
