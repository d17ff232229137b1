"""Running estimates of what a pass costs, and of how often each kind of guess is right."""

from __future__ import annotations

import math
import operator
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

MOST_GUESSES = 23  # a pass of more is bound by arithmetic on any CPU

MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
MATCH_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.85, 0.92)
MARGINS = (0, 0.03, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # in logits
MARGIN_PRIORS = (0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.99, 0.99)


class Chance:
    """The recent share of successes."""

    def __init__(self, prior: float) -> None:
        self.value, self._weight = prior, 4

    def record(self, success: bool) -> None:
        self._weight = min(self._weight + 1, 64)
        self.value += (success - self.value) / self._weight


class Guess(NamedTuple):
    token: int
    chance: Chance  # that it is right, if those before it are
    overall: Chance | None = None  # of all the guesses of its draft

    def record(self, right: bool) -> None:
        self.chance.record(right)
        if self.overall:
            self.overall.record(right)


class Chances:
    """A Chance for each range of some measure of confidence."""

    def __init__(self, starts: tuple[float, ...], priors: tuple[float, ...]) -> None:
        self._starts, self._chances = starts, [Chance(prior) for prior in priors]

    def at(self, confidence: float) -> Chance:
        return self._chances[bisect_right(self._starts, confidence) - 1]


class PassCost:
    """Seconds for a pass: ``first`` for one token, and ``further`` for each other."""

    USUAL_SHARE = 0.06

    def __init__(self) -> None:
        self.first = 0.0  # until one has been timed
        self._share, self._usual_rows = self.USUAL_SHARE, 1.0

    @property
    def further(self) -> float:
        return self.first * self._share

    def record(self, rows: int, seconds: float) -> None:
        size = 1 + self._share * (rows - 1)
        if not self.first:
            self.first = seconds / size
            return
        # Noise only ever slows a pass, so a slow one is believed less than a quick one.
        error = min(0.25, math.log(max(seconds, 1e-9) / (self.first * size)))
        self.first *= math.exp(error / 4)
        # An error that goes with the number of rows belongs to their share.
        self._share *= math.exp(error * (rows - self._usual_rows) / (rows + self._usual_rows))
        self._usual_rows += (rows - self._usual_rows) / 8
        if rows == 1:  # so that one bad spell cannot end guessing for good
            self._share += (self.USUAL_SHARE - self._share) / 128
        self._share = min(1.0, max(0.02, self._share))


def worth_checking(guesses: list[Guess], cost: float, gain: float) -> list[Guess]:
    """The first of them: those for which the ``gain`` of being kept outweighs the ``cost``."""
    for count, guess in enumerate(guesses):
        gain *= guess.chance.value
        if gain <= cost:
            return guesses[:count]
    return guesses


def expected_kept(guesses: list[Guess]) -> float:
    return float(sum(accumulate((guess.chance.value for guess in guesses), operator.mul)))


def seconds_per_token(cost: PassCost, guess_seconds: float, chance: float) -> float:
    """With the best number of guesses in each pass, which may be none."""
    best, tokens = cost.first, 1.0
    for count in range(1, MOST_GUESSES + 1):
        tokens += chance**count
        seconds = (cost.first + count * (guess_seconds + cost.further)) / tokens
        if seconds >= best:
            break
        best = seconds
    return best
