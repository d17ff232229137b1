"""Checks each contender's output on the very model that it is timed on.

Two contenders that disagree cannot say which is wrong, and one alone has nobody to disagree
with. So all are held to the reference pass.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.bench.contracts import Arithmetic, Workload, prompt_tokens
from harness.bench.embedding import reference_encoding
from harness.bench.workloads import training_batch
from harness.checkpoint import Checkpoint
from harness.numpy_pass import reference_logits, reference_loss
from harness.numpy_pass.operations import Array

Output = NDArray[np.float32] | list[int]  # logits for the checked tokens, or greedy tokens

CHECKED_TOKENS = 16
NEAR_TIE = 3  # a greedy token may trail the best by this many tolerances


class Tolerance(NamedTuple):
    logits: float  # RMS error over their spread, at the worst position; unrelated ones score 1.4
    loss: float  # in nats. Small, since a mean over random targets hides much of an error.


# Wider than the conformance limits, since rounding grows with depth and peers use f16 KV caches.
TOLERANCES: dict[Arithmetic, Tolerance] = {
    "float32": Tolerance(0.02, 1e-4),
    "bf16": Tolerance(0.2, 5e-3),  # correct arithmetic gives 0.06 on SmolLM2
    "int8": Tolerance(0.5, 0.0),  # correct arithmetic gives 0.2; nothing trains in int8
}


class OutputCheck:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        config = checkpoint.config
        self.tokens = prompt_tokens(config, min(CHECKED_TOKENS, config.seq_len))
        self._known: dict[tuple[int, ...], Array] = {}
        self._losses: dict[Workload, float] = {}

    def precompute(self, output: Iterable[Output]) -> None:
        """Run the reference pass for all of these outputs, in one pass over the weights."""
        if new := list({self._input(each) for each in output} - self._known.keys()):
            if self._checkpoint.config.encoder:
                expected = [reference_encoding(self._checkpoint, tokens) for tokens in new]
            else:
                expected = list(reference_logits(self._checkpoint, new))
            self._known.update(zip(new, expected, strict=True))

    def error(self, output: Output, arithmetic: Arithmetic) -> str | None:
        """Return what is wrong with a contender's logits or greedy tokens, or None."""
        self.precompute([output])
        expected = self._known[self._input(output)][: len(output)]
        spreads, limit = expected.std(axis=1), TOLERANCES[arithmetic].logits
        if isinstance(output, list):
            for at, (token, row) in enumerate(zip(output, expected, strict=False)):
                best = int(row.argmax())
                valid = 0 <= token < len(row)
                if not valid or row[best] - row[token] > NEAR_TIE * limit * spreads[at]:
                    return f"wrong output: greedy token {at} is {token}, but should be {best}"
            return None
        if output.shape != expected.shape or not output.size:
            return f"wrong logits: their shape is {output.shape}"
        with np.errstate(all="ignore"):
            errors = np.sqrt(np.mean(np.square(output - expected), axis=1))
            for at in map(int, np.flatnonzero(~(errors <= limit * spreads))):
                share = errors[at] / spreads[at]
                return f"wrong logits: off by {share:.0%} at position {at} (limit {limit:.0%})"
        return None

    def loss_error(self, loss: float, workload: Workload) -> str | None:
        """Return what is wrong with the loss of a contender's first training step, or None."""
        if workload not in self._losses:
            batch = training_batch(self._checkpoint.config, workload, 0)
            self._losses[workload] = reference_loss(self._checkpoint, *batch)
        expected = self._losses[workload]
        if abs(loss - expected) <= TOLERANCES[workload.training_precision].loss:
            return None
        return f"wrong loss: {loss:.5f}, but should be {expected:.5f}"

    def _input(self, output: Output) -> tuple[int, ...]:
        """Return the reference's input. Greedy tokens are fed back, so near ties do no harm."""
        if not isinstance(output, list):
            return tuple(self.tokens)
        vocab_size, count = self._checkpoint.config.vocab_size, len(self.tokens)
        return tuple([self.tokens[0], *(t % vocab_size for t in output), *[0] * count][:count])
