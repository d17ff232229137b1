"""The reference pass's operations. All values are float32, and shaped (..., positions, width)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import rope
from harness.checkpoint import DeltaSpec, ExpertSpec, Tensor

Array = NDArray[Any]
Operation = Callable[..., Array]
Activation = Callable[[Array], Array]


@dataclass(frozen=True)
class Embedding:
    table: Tensor
    scale: float

    def __call__(self, tokens: Array) -> Array:
        distinct, places = np.unique(tokens, return_inverse=True)
        rows = np.array([self.table.float32(token, token + 1)[0] for token in distinct.tolist()])
        return np.asarray(rows[places.reshape(tokens.shape)] * np.float32(self.scale))


@dataclass(frozen=True)
class Norm:
    """RMSNorm. If the gains are narrower than the input, each head is normalised apart."""

    gains: Tensor
    epsilon: float

    def __call__(self, x: Array) -> Array:
        parts = by_head(x, self.gains.shape[0])
        scale = np.sqrt(np.mean(parts * parts, axis=-1, keepdims=True) + self.epsilon)
        return np.asarray(parts / scale * self.gains.float32()).reshape(x.shape)


@dataclass(frozen=True)
class Linear:
    matrix: Tensor
    bias: Tensor | None = None
    divisor: float = 1.0
    softcap: float | None = None

    def __call__(self, x: Array) -> Array:
        return self.finish(matmul(x, self.matrix))

    def finish(self, product: Array) -> Array:
        if self.bias:
            product += self.bias.float32()
        if self.divisor != 1:
            product /= np.float32(self.divisor)
        if self.softcap:
            return np.asarray(np.tanh(product / self.softcap) * np.float32(self.softcap))
        return product


@dataclass(frozen=True)
class Rope:
    """Rotates the adjacent pairs of each head."""

    frequencies: NDArray[np.float32] | None  # None in a layer that has no RoPE
    first_position: int = 0

    def __call__(self, x: Array) -> Array:
        if self.frequencies is None:
            return x
        stop = self.first_position + x.shape[-2]
        cos, sin = rope.tables(self.frequencies, self.first_position, stop)
        pairs = by_head(np.ascontiguousarray(x), 2 * len(self.frequencies)).view(np.complex64)
        rotated = pairs * np.asarray((cos + 1j * sin)[:, None], np.complex64)
        return np.asarray(rotated.view(np.float32).reshape(x.shape))


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention. Adjacent query heads share a KV head."""

    head_dim: int
    scale: float
    window: int | None
    min_distance: int = 0  # from a query back to a key that it sees; 0 is the causal mask

    def __call__(self, q: Array, k: Array, v: Array) -> Array:
        if q.ndim > 2:  # The scores are large, so sequences take turns.
            return np.array([self(*each) for each in zip(q, k, v, strict=True)])
        time, (k, v) = len(q), (by_head(each, self.head_dim) for each in (k, v))
        distances = np.arange(time)[:, None] - np.arange(time)  # (query, key)
        is_visible = (distances >= self.min_distance) & (distances < (self.window or time))
        grouped = q.reshape(time, k.shape[1], -1, self.head_dim).transpose(1, 2, 0, 3)
        scores = grouped @ k.transpose(1, 2, 0)[:, None] * np.float32(self.scale)
        scores += np.where(is_visible, 0, -np.inf).astype(np.float32)
        scores -= scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores, out=scores)
        heads = weights @ v.swapaxes(0, 1)[:, None] / weights.sum(axis=-1, keepdims=True)
        return np.asarray(heads.transpose(2, 0, 1, 3).reshape(time, -1))


@dataclass(frozen=True)
class AttentionGate:
    """Multiplies attention's output by a gate for each element, or for each head."""

    activation: Activation

    def __call__(self, x: Array, gates: Array) -> Array:
        return np.asarray(x * self.activation(gates).repeat(x.shape[-1] // gates.shape[-1], -1))


@dataclass(frozen=True)
class Convolution:
    """A causal depthwise convolution. The last tap meets the current token."""

    taps: Tensor  # (channels, taps)
    activation: Activation | None = None

    def __call__(self, x: Array) -> Array:
        out = np.zeros_like(x)
        for distance, weights in enumerate(self.taps.float32().T[::-1][: x.shape[-2]]):
            out[..., distance:, :] += x[..., : x.shape[-2] - distance, :] * weights
        return self.activation(out) if self.activation else out


@dataclass(frozen=True)
class ShortConvolution:
    """C * conv(B * x), of an input that holds B, C and x side by side."""

    convolution: Convolution

    def __call__(self, projected: Array) -> Array:
        b, c, x = np.split(projected, 3, axis=-1)
        return np.asarray(c * self.convolution(b * x))


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule, token by token. Its methods are the parts that ``diff`` varies."""

    spec: DeltaSpec
    rates: Tensor  # -exp(A_log)
    alpha_bias: Tensor

    def __call__(self, qkv: Array, alphas: Array, betas: Array) -> Array:
        if qkv.ndim > 2:  # One sequence's state fits the CPU's cache.
            return np.array([self(*each) for each in zip(qkv, alphas, betas, strict=True)])
        spec, width = self.spec, self.spec.n_key_heads * self.spec.key_dim
        q, k, v = np.split(qkv, [width, 2 * width], axis=-1)
        q, k = (self.normalised(by_head(x, spec.key_dim))[:, self.key_heads()] for x in (q, k))
        v, decays, betas = by_head(v, spec.value_dim), self.decays(alphas), self.betas(betas)
        state = np.zeros((spec.n_value_heads, spec.key_dim, spec.value_dim), np.float32)
        out = np.empty_like(v)
        for at in range(len(qkv)):
            self.update(state, k[at], v[at], decays[at, :, None, None], betas[at, :, None])
            out[at] = recall(state, q[at])
        return np.asarray(out.reshape(len(qkv), -1) * np.float32(self.scale()))

    def key_heads(self) -> Array:
        """Return the key head that each value head reads."""
        return np.arange(self.spec.n_value_heads) % self.spec.n_key_heads

    def normalised(self, heads: Array) -> Array:
        return np.asarray(heads / np.sqrt(np.sum(heads * heads, axis=-1, keepdims=True) + 1e-6))

    def decays(self, alphas: Array) -> Array:
        softplus = np.logaddexp(np.float32(0), alphas + self.alpha_bias.float32())
        return np.asarray(np.exp(self.rates.float32() * softplus))

    def betas(self, logits: Array) -> Array:
        return sigmoid(logits)

    def scale(self) -> float:
        return 1 / math.sqrt(self.spec.key_dim)

    def update(self, state: Array, k: Array, v: Array, decay: Array, beta: Array) -> None:
        """Decay the state, (heads, key_dim, value_dim), then move its recall of k towards v."""
        state *= decay
        state += k[:, :, None] * (beta * (v - recall(state, k)))[:, None]


@dataclass(frozen=True)
class GatedNorm:
    """Normalises each head, and then multiplies it by the activation of a gate."""

    norm: Norm
    activation: Activation

    def __call__(self, x: Array, gate: Array) -> Array:
        return np.asarray(self.norm(x) * self.activation(gate))


@dataclass(frozen=True)
class Gate:
    activation: Activation

    def __call__(self, gate: Array, up: Array) -> Array:
        out = np.empty_like(up)
        for sequence in np.ndindex(up.shape[:-2]):  # One sequence fits the CPU's cache.
            out[sequence] = up[sequence] * self.activation(gate[sequence])
        return out


@dataclass(frozen=True)
class Router:
    """Gives the experts' logits. It is not a Linear, because it is never quantised."""

    matrix: Tensor

    def __call__(self, x: Array) -> Array:
        return matmul(x, self.matrix)


@dataclass(frozen=True)
class Routing:
    """From a router's logits to a weight for each expert, which is 0 unless it is chosen."""

    spec: ExpertSpec
    bias: Tensor | None

    def __call__(self, logits: Array) -> Array:
        return self.weights(self.scores(logits), self.choose(self.biased_scores(logits)))

    def scores(self, logits: Array) -> Array:
        return logits if self.spec.scoring == "softmax" else sigmoid(logits)

    def biased_scores(self, logits: Array) -> Array:
        return self.scores(logits) + (self.bias.float32() if self.bias else 0)

    def choose(self, scores: Array) -> Array:
        """Return a mask of the highest scores. A tie goes to the first."""
        ranks = np.argsort(-scores, axis=-1, kind="stable").argsort(axis=-1)
        return np.asarray(ranks < self.spec.n_used)

    def weights(self, scores: Array, is_chosen: Array) -> Array:
        if self.spec.scoring == "softmax":
            weights = softmax(np.where(is_chosen, scores, -np.inf))
        else:
            weights = scores * is_chosen
            if self.spec.normalised:
                weights /= weights.sum(axis=-1, keepdims=True) + 1e-6
        return np.asarray(weights * np.float32(self.spec.scale))


@dataclass(frozen=True)
class Experts:
    """The weighted sum of the experts' feed-forward networks. Each runs on its own tokens."""

    matrices: tuple[tuple[Tensor, Tensor, Tensor], ...]  # each expert's gate, up and down
    gate: Operation

    def __call__(self, x: Array, weights: Array) -> Array:
        out = np.zeros_like(x)
        for expert, (gate, up, down) in enumerate(self.matrices):
            if (rows := weights[..., expert] != 0).any():
                hidden = self.gate(matmul(x[rows], gate), matmul(x[rows], up))
                out[rows] += matmul(hidden, down) * weights[rows][:, expert, None]
        return out


@dataclass(frozen=True)
class ScaledSum:
    scale: float

    def __call__(self, a: Array, b: Array) -> Array:
        return np.asarray((a + b) * np.float32(self.scale))


@dataclass(frozen=True)
class PerLayerGate:
    """Multiplies a gate's activation by one layer's part of the per-layer embeddings."""

    activation: Activation
    layer: int

    def __call__(self, gate: Array, embeddings: Array) -> Array:
        own = by_head(embeddings, gate.shape[-1])[..., self.layer, :]
        return np.asarray(self.activation(gate) * own)


@dataclass(frozen=True)
class LayerScale:
    scalar: Tensor

    def __call__(self, stream: Array) -> Array:
        return np.asarray(stream * self.scalar.float32())


@dataclass(frozen=True)
class Residual:
    scale: float

    def __call__(self, stream: Array, block: Array) -> Array:
        return stream + block * np.float32(self.scale)


# In these, a row of the output depends on its position or on earlier rows.
ACROSS_POSITIONS = Rope, Attention, Convolution, ShortConvolution, DeltaRule


def by_head(x: Array, head_dim: int) -> Array:
    return x.reshape(*x.shape[:-1], -1, head_dim)


def matmul(x: Array, matrix: Tensor) -> Array:
    """Return ``x @ matrix.T``, reading the matrix a block of rows at a time."""
    flat, out = x.reshape(-1, x.shape[-1]), np.empty((*x.shape[:-1], matrix.shape[0]), np.float32)
    for start, stop in matrix.blocks():
        out.reshape(len(flat), -1)[:, start:stop] = flat @ matrix.float32(start, stop).T
    return out


def recall(state: Array, keys: Array) -> Array:
    """(heads, key_dim, value_dim) and (heads, key_dim) -> (heads, value_dim)"""
    return np.asarray((keys[:, None] @ state)[:, 0])


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(np.float32(0), -x)))  # It cannot overflow.


def silu(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(x / 2)) / 2)


def gelu_tanh(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(x * (0.7978846 + 0.03567741 * x * x))) / 2)
