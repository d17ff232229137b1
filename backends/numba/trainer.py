"""The Trainer. Python walks through the layers, and a pool runs each step on all the tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from harness.checkpoint import Checkpoint
from harness.contracts import Options
from harness.trainer import IGNORED, TOKENS_PER_PASS, AdamStep, Tokens, Trainer
from harness_backends.numba import training_kernels as kernels
from harness_backends.numba.intrinsics import LANES
from harness_backends.numba.jit import Array, compile_for
from harness_backends.numba.layout import zeros
from harness_backends.numba.product import TILE_PANELS
from harness_backends.numba.thread_pool import ThreadPool, workers


class NumbaTrainer(Trainer):
    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        super().__init__(checkpoint)
        self._weights, self._d_weights = self.named(self.parameters), self.named(self.gradients)
        self._cos, self._sin = (table.copy() for table in checkpoint.rope_tables())
        self._epsilon = float(self.config.norm_eps)
        self._pool = ThreadPool(size := options.threads)
        self._scratch = kernels.ThreadScratch(
            panels=zeros(size, TILE_PANELS, kernels.DEPTH, LANES),
            tile=zeros(size, kernels.ROWS, kernels.COLUMNS),
            shares=zeros(size, kernels.ROWS, self.config.seq_len),
            d_shares=zeros(size, kernels.ROWS, self.config.seq_len),
        )
        self._compiled = _compile(self._scratch)
        self._tape: dict[str, Array] = {}  # activations by name, reused from pass to pass
        self._batch = self._time = 0  # of the pass in hand

    def compute(self, tokens: Tokens, targets: Tokens, weight: float | None) -> float:
        size = max(1, TOKENS_PER_PASS // tokens.shape[1])
        parts = [slice(first, first + size) for first in range(0, len(tokens), size)]
        return sum(self._pass(tokens[part], targets[part].ravel(), weight) for part in parts)

    def sum_squares(self, span: slice) -> float:
        sums = np.empty(-(-(span.stop - span.start) // kernels.ELEMENTS), np.float32)
        self._run(kernels.sum_squares, sums, self.gradients[span])
        return float(sums.sum(dtype=np.float64))

    def apply(self, span: slice, step: AdamStep) -> None:
        buffers = self.parameters, self.gradients, self.first_moments, self.second_moments
        numbers = np.array([*step, 1 - step.beta1, 1 - step.beta2], np.float32)
        self._run(kernels.adam, tuple(buffer[span] for buffer in buffers), numbers)

    def release(self) -> None:
        del self._pool, self._scratch, self._tape

    def _pass(self, tokens: Tokens, targets: Tokens, weight: float | None) -> float:
        self._batch, self._time = tokens.shape
        layers = [f"layers.{index}." for index in range(self.config.n_layers)]
        stream, d_stream = self._rows("stream"), self._rows("d_stream")
        self._weights["embedding"].take(tokens.ravel(), axis=0, out=stream)
        for layer in layers:
            self._forward(layer, stream)
        loss = self._score(self._norm("final_norm", stream), targets, weight)
        if weight is not None:
            d_stream.fill(0)
            self._norm_backward("final_norm", d_stream)
            for layer in reversed(layers):
                self._backward(layer, d_stream)
            np.add.at(self._d_weights["embedding"], tokens.ravel(), d_stream)
        return loss

    def _forward(self, layer: str, stream: Array) -> None:
        normed = self._norm(layer + "attention_norm", stream)
        q, k, v, gathered = heads = self._heads(layer)
        for name, out in (("wq", q), ("wk", k), ("wv", v)):
            self._project(layer + name, normed, out)
        self._turn(q, k, self._sin[: self._time])
        self._attend(heads, heads, backward=False)
        self._project(layer + "wo", gathered, stream, add=True)

        normed = self._norm(layer + "ffn_norm", stream)
        gate, up, hidden = self._hidden(layer)
        self._project(layer + "gate", normed, gate)
        self._project(layer + "up", normed, up)
        self._run(kernels.gating, hidden, gate, up)
        self._project(layer + "down", hidden, stream, add=True)

    def _backward(self, layer: str, d_stream: Array) -> None:
        """d_stream comes in as the gradient of the layer's output, and leaves as its input's."""
        normed, d_normed = self._rows(layer + "ffn_norm.out"), self._rows("d_normed")
        gate, up, hidden = self._hidden(layer)  # each in turn is replaced with its gradient
        self._project_backward(layer + "down", hidden, d_stream, hidden)
        self._run(kernels.gating_backward, hidden, gate, up)
        self._project_backward(layer + "gate", normed, gate, d_normed)
        self._project_backward(layer + "up", normed, up, d_normed, add=True)
        self._norm_backward(layer + "ffn_norm", d_stream)

        normed, heads = self._rows(layer + "attention_norm.out"), self._heads(layer)
        d_q, d_k, d_v, d_gathered = d_heads = self._heads("d_")
        d_k[:] = d_v[:] = 0
        self._project_backward(layer + "wo", heads[-1], d_stream, d_gathered)
        self._attend(heads, d_heads, backward=True)
        self._turn(d_q, d_k, -self._sin[: self._time])
        for name, d_out in (("wq", d_q), ("wk", d_k), ("wv", d_v)):
            self._project_backward(layer + name, normed, d_out, d_normed, add=name != "wq")
        self._norm_backward(layer + "attention_norm", d_stream)

    def _score(self, normed: Array, targets: Tokens, weight: float | None) -> float:
        """The classifier, the loss and their gradients, on chunks of the tokens with a target."""
        classifier = "embedding" if self.config.tied else "classifier"
        scored, d_normed, loss = np.flatnonzero(targets != IGNORED), self._rows("d_normed"), 0.0
        d_normed.fill(0)
        for first in range(0, len(scored), TOKENS_PER_PASS):
            rows = scored[first : first + TOKENS_PER_PASS]
            x, losses = normed[rows], np.empty(len(rows), np.float32)
            logits = self._rows("logits", self.config.vocab_size)[: len(rows)]
            self._project(classifier, x, logits)
            wanted = targets[rows].astype(np.int64)
            self._run(kernels.cross_entropy, losses, logits, wanted, float(weight or 0))
            loss += float(losses.sum(dtype=np.float64))
            if weight is not None:
                self._project_backward(classifier, x, logits, x)
                d_normed[rows] = x
        return loss

    def _project(self, name: str, x: Array, out: Array, add: bool = False) -> None:
        self._run(kernels.product, self._scratch, out, x, self._weights[name].T, add)

    def _project_backward(
        self, name: str, x: Array, d_out: Array, d_x: Array, add: bool = False
    ) -> None:
        """d_x may be x itself."""
        self._run(kernels.product, self._scratch, self._d_weights[name], d_out.T, x, True)
        self._run(kernels.product, self._scratch, d_x, d_out, self._weights[name], add)

    def _norm(self, name: str, stream: Array) -> Array:
        self._rows(name + ".in")[:] = stream
        out = self._rows(name + ".out")
        self._run(kernels.norm, out, stream, self._weights[name], self._epsilon)
        return out

    def _norm_backward(self, name: str, d_stream: Array) -> None:
        gradients = d_stream, self._d_weights[name], self._rows("d_normed")
        inputs = self._rows(name + ".in"), self._weights[name], self._epsilon
        self._run(kernels.norm_backward, *gradients, *inputs)

    def _turn(self, q: Array, k: Array, sin: Array) -> None:
        for x in (q, k):
            self._run(kernels.turn, x, self._cos[: self._time], sin)

    def _attend(self, heads: list[Array], d_heads: list[Array], backward: bool) -> None:
        shape = self._batch, self._time, -1, self.config.head_dim
        split = [tuple(x.reshape(shape) for x in arrays) for arrays in (heads, d_heads)]
        self._run(kernels.attention, self._scratch, *split, backward)

    def _heads(self, prefix: str) -> list[Array]:
        q, kv = self.config.q_dim, self.config.kv_dim
        widths = {"q": q, "k": kv, "v": kv, "gathered": q}
        return [self._rows(prefix + name, width) for name, width in widths.items()]

    def _hidden(self, layer: str) -> list[Array]:
        return [self._rows(layer + n, self.config.hidden_dim) for n in ("gate", "up", "hidden")]

    def _rows(self, name: str, width: int | None = None) -> Array:
        """An array on the tape with a row for each token: by default, as wide as the stream."""
        rows = self._batch * self._time
        if len(self._tape.get(name, ())) < rows:
            self._tape[name] = zeros(rows, width or self.config.dim)
        return self._tape[name][:rows]

    def _run(self, step: Callable[..., None], *arguments: Any) -> None:
        self._pool.run(self._compiled[step], *arguments)


def _compile(scratch: kernels.ThreadScratch) -> dict[Any, Callable[..., None]]:
    """Every step, for the types that all models and batches have."""
    row, table, heads = (np.empty((2,) * rank, np.float32) for rank in (1, 2, 4))
    strided = heads[:, :, 0, 0]  # its type takes any matrix, transposed or not
    examples: dict[Any, tuple[Any, ...]] = {
        kernels.product: (scratch, strided, strided, strided, True),
        kernels.norm: (table, table, row, 0.0),
        kernels.norm_backward: (table, row, table, table, row, 0.0),
        kernels.gating: (table, table, table),
        kernels.gating_backward: (table, table, table),
        kernels.turn: (table, table, table),
        kernels.attention: (scratch, (heads,) * 4, (heads,) * 4, True),
        kernels.cross_entropy: (row, table, np.empty(0, np.int64), 0.0),
        kernels.sum_squares: (row, row),
        kernels.adam: ((row,) * 4, row),
    }
    return {step: compile_for(step, *workers(1), *types) for step, types in examples.items()}
