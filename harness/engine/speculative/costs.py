"""The cost model: acceptance rates, the time of a pass, and which drafts are worth their rows."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

MAX_DRAFTS = 23  # in one pass, for all requests: a larger pass is compute-bound on any CPU
DRAFT_SECONDS = 40e-6  # about what Python takes to guess a draft token, and to reject it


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
    """The seconds of a pass for so many requests, by its number of drafts.

    That is far from linear: rows are nearly free while memory is the limit, and kernels work in
    tiles. So a Kalman filter tracks the logarithm of the time for each number. Their errors are
    correlated, so that timing one number also informs its neighbours.
    """

    # Standard deviations, in logarithms.
    NOISE, DRIFT = 0.1, 0.03  # of one timing; of the machine's speed from one pass to the next
    SLOPE_ERROR, STEP_ERROR = 0.7, 0.04  # of the prior's whole slope; of each row's part in it
    # Estimates return to the prior over so many updates, or one bad spell could end speculation for
    # good. They do so sooner while no pass has drafts.
    MEMORY, PLAIN_MEMORY = 1000, 128
    # NumPy is slow after a pass has emptied the CPU's caches. So updates are made in groups, from
    # the latest few passes, after so many seconds of them.
    GROUP, GROUP_SECONDS = 8, 0.04

    def __init__(self, batch_size: int = 1) -> None:
        self.batch_size = batch_size
        drafts = np.arange(MAX_DRAFTS + 1)
        # One row is memory-bound, but a batch is nearer to compute-bound.
        self._prior = np.log1p(drafts * (0.06 if batch_size == 1 else 0.5 / batch_size))
        self._prior_covariance = self.SLOPE_ERROR**2 * np.outer(self._prior, self._prior)
        steps = np.minimum.outer(drafts, drafts) + np.eye(len(drafts)) / 2
        self._prior_covariance += (self.STEP_ERROR / batch_size) ** 2 * steps
        self._logs, self._covariance = self._prior.copy(), self._prior_covariance + 1
        self._seconds = [0.0] * len(drafts)  # until a pass has been timed
        self._pending: deque[tuple[int, float]] = deque(maxlen=self.GROUP)  # drafts and seconds
        self._pending_seconds = 0.0
        self._n_plain = 0  # updates since the last with drafts

    @property
    def plain(self) -> float:
        return self._seconds[0]

    @property
    def per_request(self) -> float:
        """One request's share of a plain pass."""
        return self._seconds[0] / self.batch_size

    @property
    def per_draft(self) -> float:
        """The mean seconds that each of the first six drafts adds."""
        return max(0.0, self._seconds[6] - self._seconds[0]) / 6

    def seconds_with(self, n_drafts: int) -> float:
        """One request's share of a pass in which each has so many drafts."""
        return self._seconds[n_drafts * self.batch_size] / self.batch_size

    def record(self, rows: int, seconds: float) -> None:
        drafts, seconds = rows - self.batch_size, max(seconds, 1e-9)
        if self.plain:
            self._pending.append((drafts, seconds))
            self._pending_seconds += seconds
            if self._pending_seconds < self.GROUP_SECONDS:
                return
            while self._pending:
                self._update(*self._pending.popleft())
        else:
            self._logs += math.log(seconds) - self._logs[drafts]
        self._seconds, self._pending_seconds = np.exp(self._logs).tolist(), 0.0

    def _update(self, drafts: int, seconds: float) -> None:
        logs, covariance = self._logs, self._covariance
        self._n_plain = 0 if drafts else self._n_plain + 1
        memory = self.PLAIN_MEMORY if self._n_plain > 16 else self.MEMORY
        gain = covariance[drafts] / (covariance[drafts, drafts] + self.NOISE**2)
        covariance -= np.outer(gain, covariance[drafts])
        covariance += (self._prior_covariance - covariance) * (2 / memory) + self.DRIFT**2
        # An error beyond the noise is a change in the whole machine's speed, and not in the cost
        # of these rows. Or it is an interruption, so a slow pass is believed less than a quick one.
        error = math.log(seconds) - float(logs[drafts])
        usual = min(max(error, -2 * self.NOISE), 2 * self.NOISE)
        logs += gain * usual + min(error - usual, self.NOISE) / 2
        logs += (self._prior + logs[0] - logs) / memory


def worth_verifying(drafts: list[Draft], cost: PassCost, saving: float) -> list[Draft]:
    """The first drafts, as many as gain most if each accepted one saves ``saving`` seconds."""
    best, least, saved = 0, cost.per_request, 0.0
    for count, draft in enumerate(drafts, 1):
        saving *= draft.rate
        saved += saving - DRAFT_SECONDS
        if (net := cost.seconds_with(count) - saved) < least:
            best, least = count, net
    return drafts[:best]


def expected_accepted(drafts: list[Draft]) -> float:
    return float(sum(accumulate((draft.rate for draft in drafts), operator.mul)))


def seconds_per_token(cost: PassCost, draft_seconds: float, rate: float) -> float:
    """The time of a token with the best number of a model's drafts in a pass, which may be none."""
    tokens = accumulate(rate**count for count in range(MAX_DRAFTS + 1))
    return min((cost.seconds_with(n) + n * draft_seconds) / made for n, made in enumerate(tokens))
