"""The reference forward pass, in NumPy, as a list of named steps.

``bench`` and ``check`` take their expected logits from it, the quantiser its matrices' inputs, and
``trace`` and ``diff`` every step. All values are float32, and shaped (..., positions, width).
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness import rope
from harness.checkpoint import Checkpoint, Tensor
from harness.sampling import log_softmax

Array = NDArray[Any]
Operation = Callable[..., Array]
Pass = Generator[tuple[list[str], Array], list[Array], None]

TOKENS = "tokens"  # the first step's input: ids, (..., positions)


class Step(NamedTuple):
    name: str  # of its output, as in a tensor dump
    operation: Operation
    inputs: tuple[str, ...]
    width: int
    layer: int | None = None
    head_dim: int | None = None  # set if its columns are heads, side by side
    is_paired: bool = False  # Its columns are in RoPE's order, which Hugging Face has otherwise.

    @property
    def kind(self) -> str:
        """Its name within a layer."""
        return self.name.rpartition(".")[2]


def steps_of(checkpoint: Checkpoint) -> list[Step]:
    config, tensors = checkpoint.config, checkpoint.tensors
    embedding = Embedding(tensors["embedding"], config.embedding_scale)
    steps = [Step("embedding", embedding, (TOKENS,), config.dim)]
    for index in range(config.n_layers):
        steps += _layer_steps(checkpoint, index, steps[-1].name)
    final_norm = Norm(tensors["final_norm"], config.norm_eps)
    classifier = Linear(checkpoint.classifier, divisor=config.logit_divisor)
    return [
        *steps,
        Step("final_norm", final_norm, (steps[-1].name,), config.dim),
        Step("logits", classifier, ("final_norm",), config.vocab_size),
    ]


def _layer_steps(checkpoint: Checkpoint, index: int, stream: str) -> list[Step]:
    config, prefix = checkpoint.config, f"layers.{index}."
    dim, head_dim, (window, table) = config.dim, config.head_dim, config.layer_spec(index)
    steps: list[Step] = []

    def add(name: str, operation: Operation, width: int, *inputs: str, **layout: Any) -> str:
        steps.append(Step(prefix + name, operation, inputs, width, index, **layout))
        return prefix + name

    def norm(name: str, width: int, x: str, **layout: Any) -> str:
        return add(name, Norm(checkpoint.layer(index, name), config.norm_eps), width, x, **layout)

    def linear(name: str, weights: str, x: str, **layout: Any) -> str:
        matrix = checkpoint.layer(index, weights)
        bias = checkpoint.tensors.get(f"{prefix}{weights}_bias")
        return add(name, Linear(matrix, bias), matrix.shape[0], x, **layout)

    def residual(name: str, stream: str, block: str, post_norm: str) -> str:
        if config.post_norms:
            block = norm(post_norm, dim, block)
        return add(name, Residual(config.residual_scale), dim, stream, block)

    paired = {"head_dim": head_dim, "is_paired": True}
    x = norm("attention_norm", dim, stream)
    q, k = linear("q", "wq", x, **paired), linear("k", "wk", x, **paired)
    v = linear("v", "wv", x, head_dim=head_dim)
    if config.qk_norm:
        q, k = norm("q_norm", config.q_dim, q, **paired), norm("k_norm", config.kv_dim, k, **paired)
    rotate = Rope(None if table is None else config.rope_frequencies(table))
    q = add("q_rope", rotate, config.q_dim, q, **paired)
    k = add("k_rope", rotate, config.kv_dim, k, **paired)
    attention = Attention(head_dim, config.score_scale, window)
    x = add("attention", attention, config.q_dim, q, k, v, head_dim=head_dim)
    x = linear("attention_out", "wo", x)
    stream = residual("attention_residual", stream, x, "attention_post_norm")

    x = norm("ffn_norm", dim, stream)
    gate, up = linear("gate", "gate", x), linear("up", "up", x)
    x = add("ffn_hidden", Gate(gelu_tanh if config.gelu else silu), config.hidden_dim, gate, up)
    residual("out", stream, linear("ffn_out", "down", x), "ffn_post_norm")
    return steps


# The operations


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

    def __call__(self, x: Array) -> Array:
        return self.finish(matmul(x, self.matrix))

    def finish(self, product: Array) -> Array:
        if self.bias:
            product += self.bias.float32()
        if self.divisor != 1:
            product /= np.float32(self.divisor)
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
class Gate:
    activation: Callable[[Array], Array]

    def __call__(self, gate: Array, up: Array) -> Array:
        out = np.empty_like(up)
        for sequence in np.ndindex(up.shape[:-2]):  # One sequence fits the CPU's cache.
            out[sequence] = up[sequence] * self.activation(gate[sequence])
        return out


@dataclass(frozen=True)
class Residual:
    scale: float

    def __call__(self, stream: Array, block: Array) -> Array:
        return stream + block * np.float32(self.scale)


def by_head(x: Array, head_dim: int) -> Array:
    return x.reshape(*x.shape[:-1], -1, head_dim)


def matmul(x: Array, matrix: Tensor) -> Array:
    """Return ``x @ matrix.T``, reading the matrix a block of rows at a time."""
    flat, out = x.reshape(-1, x.shape[-1]), np.empty((*x.shape[:-1], matrix.shape[0]), np.float32)
    for start, stop in matrix.blocks():
        out.reshape(len(flat), -1)[:, start:stop] = flat @ matrix.float32(start, stop).T
    return out


def silu(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(x / 2)) / 2)


def gelu_tanh(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(x * (0.7978846 + 0.03567741 * x * x))) / 2)


# Running the steps


class Values(dict[str, Array]):
    """The outputs of steps, by name. Each is dropped once the last step that reads it has run."""

    def __init__(self, steps: Sequence[Step], given: dict[str, Array]) -> None:
        super().__init__(given)
        self._last_readers = {name: step.name for step in steps for name in step.inputs}

    def take_inputs(self, step: Step) -> list[Array]:
        last = self._last_readers
        return [self.pop(name) if last[name] == step.name else self[name] for name in step.inputs]


def trace(checkpoint: Checkpoint, tokens: Array) -> Iterator[tuple[Step, Array]]:
    """Yield each step with its output."""
    steps = steps_of(checkpoint)
    values = Values(steps, {TOKENS: tokens})
    for step in steps:
        values[step.name] = step.operation(*values.take_inputs(step))
        yield step, values[step.name]


def reference_logits(checkpoint: Checkpoint, sequences: Sequence[Sequence[int]]) -> Array:
    """Return the logits of sequences of one length: (sequences, time, vocab)."""
    outputs = trace(checkpoint, np.array(sequences))
    return next(output for step, output in outputs if step.name == "logits")


def reference_loss(checkpoint: Checkpoint, tokens: Array, targets: Array) -> float:
    """Return the mean cross-entropy. Tokens and targets are (batch, time)."""
    losses = []
    for sequence, wanted in zip(tokens, targets, strict=True):  # one at a time: logits are large
        [logits] = reference_logits(checkpoint, [sequence.tolist()])
        losses.append(-log_softmax(logits)[np.arange(len(wanted)), wanted])
    return float(np.mean(losses, dtype=np.float64))


def forward(checkpoint: Checkpoint, embedding: Tensor, sequences: Sequence[Sequence[int]]) -> Pass:
    """Run sequences of one length through the model, and leave every matmul to the caller.

    The generator yields the names of some matrices with their shared input, (sequences, time,
    columns), and is sent their products. That lets the quantiser see each input before it rounds a
    matrix. The classifier comes last, and needs no reply.
    """
    _, *steps = steps_of(checkpoint)
    keys = {id(tensor): key for key, tensor in checkpoint.tensors.items()}
    embed = Embedding(embedding, checkpoint.config.embedding_scale)
    values = Values(steps, {"embedding": embed(np.array(sequences))})
    for _, group in groupby(steps, key=lambda step: step.inputs):
        sharing = list(group)
        first = sharing[0]
        if not isinstance(first.operation, Linear):
            values[first.name] = first.operation(*values.take_inputs(first))
            continue
        linears = {it.name: it.operation for it in sharing if isinstance(it.operation, Linear)}
        names = [keys[id(linear.matrix)] for linear in linears.values()]
        products = yield names, values.take_inputs(sharing[-1])[0]
        for name, linear in linears.items():
            values[name] = linear.finish(products.pop(0))
