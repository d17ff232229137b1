"""Judging each contender's output on the very model that it is timed on.

Two contenders that disagree cannot say which is wrong, and one alone has nobody to disagree
with. So all are held to one NumPy pass, which streams the weights and keeps none.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.bench.contracts import Workload, prompt_tokens
from harness.bench.steps import training_batch
from harness.checkpoint import Checkpoint, Tensor
from harness.contracts import Precision, TrainingPrecision
from harness.generation.scoring import log_softmax

Array = NDArray[Any]
Evidence = NDArray[np.float32] | list[int]  # logits for the referee's tokens, or greedy tokens

CHECKED_TOKENS = 16
# Error over the logits' spread, at the worst position. Wider than the conformance limits, since
# rounding grows with depth and peers keep 16-bit caches. Honest int8 scores 0.2 on SmolLM2, and
# unrelated logits about 1.4.
TOLERANCES: dict[Precision, float] = {"float32": 0.02, "int8": 0.5}
ROUNDED_TOLERANCE = 0.2  # rounding each product's input to bf16 scores 0.06 on SmolLM2
NEAR_TIE = 3  # a greedy token may trail the best by this many tolerances
# In nats. Small, since a mean over random targets hides much of an error.
LOSS_TOLERANCES: dict[TrainingPrecision, float] = {"float32": 1e-4, "bf16": 5e-3}


class Referee:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        config = checkpoint.config
        self.tokens = prompt_tokens(config, min(CHECKED_TOKENS, config.seq_len))
        self._known: dict[tuple[int, ...], Array] = {}
        self._losses: dict[Workload, float] = {}

    def study(self, evidence: Iterable[Evidence]) -> None:
        """Work out what all of these need in one pass over the weights."""
        if new := list({self._input(each) for each in evidence} - self._known.keys()):
            self._known.update(zip(new, reference_logits(self._checkpoint, new), strict=True))

    def objection(
        self, evidence: Evidence, precision: Precision, rounds_inputs: bool = False
    ) -> str | None:
        self.study([evidence])
        expected = self._known[self._input(evidence)][: len(evidence)]
        spreads, limit = expected.std(axis=1), TOLERANCES[precision]
        if rounds_inputs and self._checkpoint.layer(0, "up").dtype == "bfloat16":
            limit = max(limit, ROUNDED_TOLERANCE)
        if isinstance(evidence, list):
            for at, (token, row) in enumerate(zip(evidence, expected, strict=False)):
                best = int(row.argmax())
                valid = 0 <= token < len(row)
                if not valid or row[best] - row[token] > NEAR_TIE * limit * spreads[at]:
                    return f"wrong output: greedy token {at} is {token}, but should be {best}"
            return None
        if evidence.shape != expected.shape or not evidence.size:
            return f"wrong logits: their shape is {evidence.shape}"
        with np.errstate(all="ignore"):
            errors = np.sqrt(np.mean(np.square(evidence - expected), axis=1))
            for at in map(int, np.flatnonzero(~(errors <= limit * spreads))):
                share = errors[at] / spreads[at]
                return f"wrong logits: off by {share:.0%} at position {at} (limit {limit:.0%})"
        return None

    def loss_objection(self, loss: float, workload: Workload) -> str | None:
        """``loss`` is that of the first training step."""
        if workload not in self._losses:
            batch = training_batch(self._checkpoint.config, workload, 0)
            self._losses[workload] = reference_loss(self._checkpoint, *batch)
        expected = self._losses[workload]
        if abs(loss - expected) <= LOSS_TOLERANCES[workload.training_precision]:
            return None
        return f"wrong loss: {loss:.5f}, but should be {expected:.5f}"

    def _input(self, evidence: Evidence) -> tuple[int, ...]:
        """Greedy tokens are fed back, so that one near tie does not spoil those after it."""
        if not isinstance(evidence, list):
            return tuple(self.tokens)
        vocab_size, count = self._checkpoint.config.vocab_size, len(self.tokens)
        return tuple([self.tokens[0], *(t % vocab_size for t in evidence), *[0] * count][:count])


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
    cos, sin = checkpoint.rope_tables()
    turn = (cos + 1j * sin)[:time].astype(np.complex64)
    future = np.triu(np.full((time, time), -np.inf, np.float32), 1)

    def norm(x: Array, gains: Tensor) -> Array:
        scale = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + config.norm_eps)
        return np.asarray(x / scale * gains.float32())

    def project(x: Array, matrix: Tensor) -> Array:
        return np.concatenate([x @ matrix.float32(*rows).T for rows in matrix.blocks()], axis=-1)

    def heads(x: Array) -> Array:  # (sequences, n_heads, time, head_dim)
        split = x.reshape(count, time, -1, config.head_dim).swapaxes(1, 2)
        return np.repeat(split, config.n_heads // split.shape[1], axis=1)

    for index in range(config.n_layers):
        normed = norm(x, checkpoint.layer(index, "attention_norm"))
        q, k, v = (heads(project(normed, checkpoint.layer(index, w))) for w in ("wq", "wk", "wv"))
        q, k = ((each.view(np.complex64) * turn).view(np.float32) for each in (q, k))
        scores = q @ k.swapaxes(2, 3) / config.head_dim**0.5 + future
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        gathered = (weights / weights.sum(axis=-1, keepdims=True) @ v).swapaxes(1, 2)
        x = x + project(gathered.reshape(count, time, -1), checkpoint.layer(index, "wo"))
        normed = norm(x, checkpoint.layer(index, "ffn_norm"))
        gate, up = (project(normed, checkpoint.layer(index, w)) for w in ("gate", "up"))
        x = x + project(gate * (1 + np.tanh(gate / 2)) / 2 * up, checkpoint.layer(index, "down"))
    return project(norm(x, checkpoint.tensors["final_norm"]), checkpoint.classifier)
