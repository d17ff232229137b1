"""The forward pass in NumPy, for judging a model of any size. It keeps none of the weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from harness.checkpoint import Checkpoint
from harness.numpy_pass import Array, forward, project
from harness.sampling.probabilities import log_softmax


def reference_loss(checkpoint: Checkpoint, tokens: Array, targets: Array) -> float:
    losses = []
    for sequence, wanted in zip(tokens, targets, strict=True):  # one at a time: logits are large
        [logits] = reference_logits(checkpoint, [sequence.tolist()])
        losses.append(-log_softmax(logits)[np.arange(len(wanted)), wanted])
    return float(np.mean(losses, dtype=np.float64))


def reference_logits(checkpoint: Checkpoint, sequences: Sequence[Sequence[int]]) -> Array:
    """(sequences, time, vocab), for sequences of one length."""
    steps = forward(checkpoint, checkpoint.tensors["embedding"], sequences)
    names, x = next(steps)
    while True:
        outputs = [project(x, checkpoint.tensors[name]) for name in names]
        if names[0] in ("embedding", "classifier"):
            return outputs[0]
        names, x = steps.send(outputs)
