"""The arrays that the kernels work on. Widths are padded to whole vectors."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from harness.checkpoint import Checkpoint, Config, Tensor
from harness_backends.numba.intrinsics import LANES
from harness_backends.numba.jit import Array
from harness_backends.numba.product import TILE_ROWS, pack
from harness_backends.pages import zeroed_pages


class Weights(NamedTuple):
    """Matrices are panels (see product.py). A layer's arrays have the layer as first index."""

    n_heads: int
    n_kv_heads: int
    head_dim: int
    norm_eps: float
    cos: Array  # (seq_len, head_dim / 2)
    sin: Array
    embedding: Array
    attention_norm: Array
    qkv: Array  # the panels of wq, then of wk, then of wv
    wo: Array
    ffn_norm: Array
    gate: Array
    up: Array
    down: Array
    final_norm: Array
    classifier: Array


class Scratch(NamedTuple):
    """Activations, with a row for each token."""

    x: Array  # the residual stream
    found: Array  # what the latest block found, not yet added to x
    normed: Array
    qkv: Array
    gathered: Array  # the heads' results, side by side
    gate: Array
    up: Array
    scores: Array  # (pool size, TILE_ROWS, seq_len): each worker has its own
    head: Array  # (pool size, TILE_ROWS, head_dim)


def padded(width: int) -> int:
    return -(-width // LANES) * LANES


def zeros(*shape: int, huge: bool = False) -> Array:
    """An array aligned to cache lines, which costs nothing until written."""
    pages = zeroed_pages(4 * math.prod(shape), "arrays", huge)
    return np.frombuffer(pages, np.float32).reshape(shape)


def load_weights(checkpoint: Checkpoint) -> Weights:
    config = checkpoint.config
    layers = range(config.n_layers)

    def gains(name: str) -> Array:
        return np.stack([checkpoint.layer(index, name).float32() for index in layers])

    def matrices(*names: str) -> Array:
        return _packed([[checkpoint.layer(index, name) for name in names] for index in layers])

    cos, sin = checkpoint.rope_tables()
    embedding = _packed([[checkpoint.tensors["embedding"]]])[0]
    # Read-only arrays are another type to numba. The copies keep it to one compilation.
    return Weights(
        n_heads=config.n_heads,
        n_kv_heads=config.n_kv_heads,
        head_dim=config.head_dim,
        norm_eps=float(config.norm_eps),
        cos=cos.copy(),
        sin=sin.copy(),
        embedding=embedding,
        attention_norm=gains("attention_norm"),
        qkv=matrices("wq", "wk", "wv"),
        wo=matrices("wo"),
        ffn_norm=gains("ffn_norm"),
        gate=matrices("gate"),
        up=matrices("up"),
        down=matrices("down"),
        final_norm=checkpoint.tensors["final_norm"].float32().copy(),
        classifier=embedding if config.tied else _packed([[checkpoint.classifier]])[0],
    )


def _packed(layers: list[list[Tensor]]) -> Array:
    """(layers, panels, inputs, 16), with each of a layer's tensors starting a new panel."""
    outputs = sum(padded(tensor.shape[0]) for tensor in layers[0])
    packed = zeros(len(layers), outputs // LANES, layers[0][0].shape[1], LANES, huge=True)
    for panels, tensors in zip(packed, layers, strict=True):
        for tensor in tensors:
            for start, stop in tensor.blocks():
                pack(panels[start // LANES :], tensor.float32(start, stop))
            panels = panels[padded(tensor.shape[0]) // LANES :]
    return packed


def new_scratch(config: Config, rows: int, pool_size: int) -> Scratch:
    return Scratch(
        x=zeros(rows, config.dim),
        found=zeros(rows, padded(config.dim)),
        normed=zeros(rows, config.dim),
        qkv=zeros(rows, padded(config.q_dim) + 2 * padded(config.kv_dim)),
        gathered=zeros(rows, config.q_dim),
        gate=zeros(rows, padded(config.hidden_dim)),
        up=zeros(rows, padded(config.hidden_dim)),
        scores=zeros(pool_size, TILE_ROWS, padded(config.seq_len)),
        head=zeros(pool_size, TILE_ROWS, padded(config.head_dim)),
    )
