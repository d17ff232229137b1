"""Scoring windows of tokens: a model's loss, and its KL divergence from a reference model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.errors import BackendError
from harness.model import Model
from harness.sampling import kl_divergence, log_softmax

BLOCK_VALUES = 1 << 17  # This many logits are widened to float64 at a time.


class Window(NamedTuple):
    tokens: list[int]
    mask: list[bool] | None = None  # which tokens are scored; None means all but the first


@dataclass
class Score:
    """Sums over the tokens scored so far, in nats. The last three need a reference."""

    tokens: int = 0
    loss: float = 0.0
    reference_loss: float = 0.0
    kl: float = 0.0
    agreements: int = 0  # the positions at which both models have the same top-1 token

    def add(
        self, window: Window, models: Sequence[Model], on_block: Callable[[], object] = lambda: None
    ) -> None:
        """Score a window. A second model is the reference. ``on_block`` reports progress."""
        inputs, start = window.tokens[:-1], 1
        reference_blocks = _log_probabilities(models[1], inputs) if len(models) > 1 else None
        for block in _log_probabilities(models[0], inputs):
            span = slice(start, start + len(block))
            rows = slice(None) if window.mask is None else np.array(window.mask[span])
            block, start = block[rows], span.stop
            # This indexes each scored row at the token that really came next.
            targets = np.arange(len(block)), np.array(window.tokens[span])[rows]
            self.loss -= float(block[targets].sum())
            if reference_blocks:
                expected = next(reference_blocks)[rows]
                self.reference_loss -= float(expected[targets].sum())
                self.kl += float(kl_divergence(expected, block).sum())
                self.agreements += int((expected.argmax(axis=1) == block.argmax(axis=1)).sum())
            self.tokens += len(block)
            on_block()


def windows(tokens: Iterable[int], context: int, bos: int | None) -> Iterator[list[int]]:
    """Yield disjoint windows of up to ``context`` tokens, including ``bos`` at each start."""
    prefix = [] if bos is None else [bos]
    rest = iter(tokens)
    while len(window := [*prefix, *islice(rest, context - len(prefix))]) > 1:
        yield window


def joined_windows(tokens: Iterable[int], context: int) -> Iterator[list[int]]:
    """Yield windows that each start with the last one's final token, so every token is scored."""
    rest = iter(tokens)
    window = list(islice(rest, 1))
    while len(window := [*window[-1:], *islice(rest, context - 1)]) > 1:
        yield window


def _log_probabilities(model: Model, tokens: list[int]) -> Iterator[NDArray[np.float64]]:
    """Yield blocks of (rows, vocabulary), whose sizes depend only on the model's shape.

    ``Score.add`` relies on this to pair each block with the reference model's.
    """
    rows = max(1, BLOCK_VALUES // model.config.vocab_size)
    for logits in model.logit_chunks(tokens):
        if not np.isfinite(logits).all():
            raise BackendError(
                "The logits hold NaN or infinity. Run `harness check`: "
                "if the backend passes, the model's weights are too large for float32."
            )
        for start in range(0, len(logits), rows):
            yield log_softmax(logits[start : start + rows])
