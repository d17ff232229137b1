"""Taking a batch through a Trainer, with little work spent on padding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from harness.trainer import IGNORED, Tokens, Trainer

# A call reads every weight and rewrites every gradient, which costs about as much as this many
# tokens. So rows share a call until their padding would cost more than another call.
CALL_COST = 32


@dataclass(frozen=True)
class Work:
    """Some rows of a batch. Each row has a target, and is padding after its last."""

    tokens: Tokens
    targets: Tokens
    batch_targets: int  # in the whole batch, over which the loss is a mean
    most_rows: int  # in one call
    backward: bool

    @classmethod
    def of(cls, batch: tuple[Tokens, Tokens], most_rows: int, backward: bool) -> Work:
        return cls(*batch, int(np.count_nonzero(batch[1] != IGNORED)), most_rows, backward)

    @property
    def lengths(self) -> NDArray[np.intp]:
        padding = np.argmax(self.targets[:, ::-1] != IGNORED, axis=1)
        return np.asarray(self.targets.shape[1] - padding)

    def divided(self, count: int) -> list[Work]:
        """Shares of about equal length. With too few rows, the last shares are empty."""
        order = np.argsort(-self.lengths, kind="stable")
        shares = (order[first::count] for first in range(count))
        return [replace(self, tokens=self.tokens[r], targets=self.targets[r]) for r in shares]

    def run(self, trainer: Trainer) -> float:
        """These rows' part of the batch's mean loss. Going backward adds that of its gradient."""
        loss = 0.0
        for tokens, targets in self._calls():
            share = int(np.count_nonzero(targets != IGNORED)) / self.batch_targets
            if self.backward:
                loss += share * trainer.backward(tokens, targets, share)
            else:
                loss += share * trainer.loss(tokens, targets)
        return loss

    def _calls(self) -> Iterator[tuple[Tokens, Tokens]]:
        lengths = self.lengths
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            rows, width = order[: self.most_rows], lengths[order[0]]
            rows = rows[np.cumsum(width - lengths[rows]) <= CALL_COST]
            yield self.tokens[rows, :width], self.targets[rows, :width]
            order = order[len(rows) :]
