"""Feeds a server's own tokens to the reference pass, and measures how far its numbers are.

Models differ in how much rounding moves their log-probabilities. So the pass runs a second time
with rounded weights and activations, and the error of that run is the unit of every limit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np
from gguf.quants import Q4_0

from harness.checkpoint import Checkpoint, Tensor
from harness.endpoint.replies import ALTERNATIVES, Reply
from harness.numpy_pass import Values
from harness.numpy_pass.operations import ACROSS_POSITIONS, Array, Experts, Linear
from harness.numpy_pass.steps import TOKENS, steps_of
from harness.sampling import log_softmax

GROUP = 32  # This many values share a scale, as in GGUF's Q8_0 and Q4_0.


class Measured(NamedTuple):
    """One reply beside the reference, in nats. Positions run to the one after its last token."""

    reply: Reply
    shifts: Array  # at each position with alternatives, the mean error of their log-probabilities
    errors: Array  # the absolute error of each log-probability, apart from that shift
    noise: Array  # the same for the rounded variant, over each position's likeliest tokens
    best: list[int]  # the reference's greedy token at each position
    gaps: Array  # how far each of the reply's tokens trails that one
    stop_gap: float  # how far the likeliest stop token trails at the last position


Variant = Literal["exact", "int8", "q4_0", "q4_0 with int8"]
Rounding = Callable[[Array], Array] | None
Tokens = tuple[int, ...]


class Reference:
    """Runs each variant of a model on the replies' tokens, once, when it is first needed."""

    def __init__(
        self, checkpoint: Checkpoint, replies: Sequence[Reply], stop_ids: Collection[int]
    ) -> None:
        self._checkpoint = checkpoint
        self._stop_ids = [token for token in stop_ids if token < checkpoint.config.vocab_size]
        self._rows = {(*it.probe.ids, *it.tokens): len(it.tokens) + 1 for it in replies}
        self._logits = cache(self._run)

    def measure(self, reply: Reply, variant: Variant, rounded: Variant) -> Measured:
        """Compare the reply, and the ``rounded`` variant, with the first variant."""
        key = (*reply.probe.ids, *reply.tokens)
        expected, noisy = (log_softmax(self._logits(it)[key]) for it in (variant, rounded))
        top = np.argpartition(-noisy, ALTERNATIVES)[:, :ALTERNATIVES]
        noise = np.take_along_axis(noisy - expected, top, axis=1)
        errors, shifts = list[float](), []
        for row, wanted in zip(reply.logprobs, expected, strict=False):
            differences = np.array([*row.values()]) - wanted[[*row]]
            if len(row) > 1:
                shifts.append(differences.mean())
                differences -= shifts[-1]
            errors.extend(differences)
        gaps = expected.max(axis=1, keepdims=True) - expected
        return Measured(
            reply,
            np.array(shifts),
            np.abs(errors),
            np.abs(noise - noise.mean(axis=1, keepdims=True)).ravel(),
            expected.argmax(axis=1).tolist(),
            gaps[np.arange(len(reply.tokens)), reply.tokens],
            float(gaps[-1, self._stop_ids].min(initial=math.inf)),
        )

    def _run(self, variant: Variant) -> dict[Tokens, Array]:
        int8 = partial(_round, bits=8)
        # Beside Q4_0 layers, llama-quantize stores the classifier as Q6_K if its rows allow.
        q6_k = partial(_round, bits=6) if self._checkpoint.config.dim % 256 == 0 else int8
        roundings: dict[Variant, tuple[Rounding, Rounding, Rounding]] = {
            "exact": (None, None, None),
            "int8": (int8, int8, int8),
            "q4_0": (_q4_0, None, None),
            "q4_0 with int8": (_q4_0, q6_k, int8),
        }
        layers, others, inputs = roundings[variant]
        return _logits(_with_matrices(self._checkpoint, layers, others), self._rows, inputs)


def _logits(
    checkpoint: Checkpoint, wanted: dict[Tokens, int], round_inputs: Rounding
) -> dict[Tokens, Array]:
    """Return the last rows of each sequence's logits, as many as are wanted: (rows, vocab).

    The sequences are joined into one batch of rows, so each matrix is read once.
    """
    steps, ends = steps_of(checkpoint), np.cumsum([len(tokens) for tokens in wanted])
    counts = list(wanted.values())
    values = Values(steps, {TOKENS: np.concatenate(list(wanted))})
    for step in steps:
        inputs = values.take_inputs(step)
        if step.name == "logits":
            parts = zip(ends, counts, strict=True)
            inputs = [np.concatenate([inputs[0][end - count : end] for end, count in parts])]
        if isinstance(step.operation, Linear | Experts) and round_inputs:
            inputs[0] = round_inputs(inputs[0])
        if isinstance(step.operation, ACROSS_POSITIONS):
            sequences = zip(*(np.split(x, ends[:-1]) for x in inputs), strict=True)
            values[step.name] = np.concatenate([step.operation(*each) for each in sequences])
        else:
            values[step.name] = step.operation(*inputs)
    return dict(zip(wanted, np.split(values["logits"], np.cumsum(counts)[:-1]), strict=True))


def _with_matrices(checkpoint: Checkpoint, layers: Rounding, others: Rounding) -> Checkpoint:
    """Round the layers' matrices in one way, and the embedding and classifier in another."""

    def rounded(tensor: Tensor, rounding: Rounding) -> Tensor:
        if rounding is None:
            return tensor
        return Tensor(
            tensor.name, tensor.shape, "float32", lambda *rows: rounding(tensor.float32(*rows))
        )

    tensors = {
        name: rounded(checkpoint.tensors[name], others if spec.layer is None else layers)
        for name, spec in checkpoint.config.tensor_specs().items()
        if spec.is_quantisable
    }
    return replace(checkpoint, tensors={**checkpoint.tensors, **tensors})


def _round(x: Array, bits: int) -> Array:
    groups = x.reshape(-1, math.gcd(x.shape[-1], GROUP))
    scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(2 ** (bits - 1) - 1)
    scales[scales == 0] = 1
    return np.asarray(np.rint(groups / scales) * scales).reshape(x.shape)


def _q4_0(x: Array) -> Array:
    return x if x.shape[-1] % GROUP else Q4_0.dequantize(Q4_0.quantize(x))
