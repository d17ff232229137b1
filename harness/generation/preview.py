"""Choosing tokens ahead of a text, as it would itself, without touching it."""

from __future__ import annotations

from collections.abc import MutableSequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from harness.sampling.drawing import sample_with_margin
from harness.sampling.probabilities import Logits
from harness.sampling.xorshift import Xorshift

if TYPE_CHECKING:
    from harness.generation.constraint import Constraint
    from harness.samplers import Chain


@dataclass
class Preview:
    """Each position gets the random number that it will really get, so like logits agree."""

    draw: tuple[float, float]  # temperature and top-p
    random: Xorshift
    chain: Chain | None
    constraint: Constraint | None  # the first step of the chain
    history: MutableSequence[int]

    def forced(self) -> list[int]:
        return self.constraint.forced() if self.constraint else []

    @property
    def complete(self) -> bool:
        return bool(self.constraint and self.constraint.complete)

    def choose(self, logits: Logits) -> tuple[int, float]:
        """The next token and its margin."""
        logits = logits.copy()
        if self.chain:
            with np.errstate(invalid="ignore"):
                logits = self.chain(logits, self.history)
        token, margin = sample_with_margin(logits, *self.draw, self.random)
        if self.chain:
            self.chain.accept(token)
            self.history.append(token)
        return token, margin
