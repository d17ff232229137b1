"""The cost model: acceptance rates, the time of a pass, and which drafts are worth their rows."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

MAX_DRAFTS = 23  # in one pass, for all requests: a larger pass is compute-bound on any CPU


class Draft(NamedTuple):
    token: int
    rate: float  # the probability that it is accepted, if those before it are
    record: Callable[[bool], None]  # tells its source whether it was


class AcceptanceRate:
    """A moving average, which starts from a prior that is worth four observations."""

    def __init__(self, prior: float) -> None:
        self.value, self._weight = prior, 4

    def record(self, accepted: bool) -> None:
        self._weight = min(self._weight + 1, 64)
        self.value += (accepted - self.value) / self._weight


class PassCost:
    """The seconds of a pass for so many requests: ``plain``, and ``per_draft`` for each draft."""

    def __init__(self, batch_size: int = 1) -> None:
        self.batch_size = batch_size
        self.plain = 0.0  # until a pass has been timed
        # per_draft over plain. One row is memory-bound, but a batch is nearer to compute-bound.
        self._prior = self._share = 0.06 if batch_size == 1 else 0.5 / batch_size
        self._mean_drafts = 0.0

    @property
    def per_draft(self) -> float:
        return self.plain * self._share

    @property
    def per_request(self) -> float:
        """What an accepted draft saves: one request's share of a plain pass."""
        return self.plain / self.batch_size

    def seconds_with(self, n_drafts: int) -> float:
        """One request's share of a pass in which it has so many drafts."""
        return self.per_request + n_drafts * self.per_draft

    def record(self, rows: int, seconds: float) -> None:
        drafts = rows - self.batch_size
        relative = 1 + self._share * drafts
        if not self.plain:
            self.plain = seconds / relative
            return
        # Noise only ever slows a pass, so a slow one is believed less than a quick one.
        error = min(0.25, math.log(max(seconds, 1e-9) / (self.plain * relative)))
        self.plain *= math.exp(error / 4)
        # An error that is correlated with the number of drafts belongs to their share.
        excess = (drafts - self._mean_drafts) / (drafts + self._mean_drafts + 2)
        self._share *= math.exp(error * excess)
        self._mean_drafts += (drafts - self._mean_drafts) / 8
        if not drafts:  # Without this, one bad spell could end speculation for good.
            self._share += (self._prior - self._share) / 128
        self._share = min(1.0, max(0.02, self._share))


def worth_verifying(drafts: list[Draft], row_seconds: float, token_seconds: float) -> list[Draft]:
    """The first drafts, for which the expected saving of a token outweighs the cost of a row."""
    saving = token_seconds
    for count, draft in enumerate(drafts):
        saving *= draft.rate
        if saving <= row_seconds:
            return drafts[:count]
    return drafts


def expected_accepted(drafts: list[Draft]) -> float:
    return float(sum(accumulate((draft.rate for draft in drafts), operator.mul)))


def seconds_per_token(cost: PassCost, draft_seconds: float, rate: float) -> float:
    """The time of a token with the best number of a model's drafts in a pass, which may be none."""
    best, tokens = cost.plain, 1.0
    for count in range(1, MAX_DRAFTS + 1):
        tokens += rate**count
        seconds = (cost.plain + count * (draft_seconds + cost.per_draft)) / tokens
        if seconds >= best:
            break
        best = seconds
    return best
