"""Chooses how passes are run, such as on how many threads, by timing the real ones.

No setting changes a bit of the logits, so any pass can be an experiment. In a trial, the best
settings so far and a challenger take turns for some rounds. Only passes of the same size are
compared. A challenger that loses waits for its next trial in proportion to the time that it lost.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import product
from typing import NamedTuple

# Tuning starts in the middle of each range.
STREAMS, PREFETCH_BYTES = (1, 2, 4), (512, 2048, 5120)

TURN_SECONDS = 0.01  # longer than a time slice of the OS, so that a shared core shows
MIN_ROUNDS, MAX_ROUNDS = 4, 12
MIN_GAIN, CLEAR_LOSS = 0.02, 0.2  # as logarithms of the ratio of two times
# These count the time of passes, so an idle engine starts no trial.
MIN_WAIT_SECONDS, WAIT_PER_SECOND_LOST = 2.0, 1000
TURNS_BEFORE_FEWER_THREADS = 50  # That trial is the likeliest to lose, so a short job has none.


class Tuning(NamedTuple):
    """The fields of Settings in engine_api.h that are tuned."""

    threads: int
    streams: int
    prefetch_bytes: int


def thread_counts(start: int, most: int) -> list[int]:
    """The counts worth trying: 1, 2, 3, 4, 6, 8, 12 and so on, and the two that are given."""
    steps = {base << shift for base in (1, 3) for shift in range(most.bit_length())}
    return sorted(count for count in steps | {start, most} if count <= most)


class Tuner:
    """Hill climbing for one class of pass. Call ``choose`` before each, and ``record`` after it."""

    def __init__(self, start: Tuning, threads: Iterable[int], tunes_streams: bool) -> None:
        self.best = start
        self._threads, self._tunes_streams = list(threads), tunes_streams
        self._trial: Trial | None = None
        self._clock = self._next_trial = 0.0
        self._retry_at: dict[Tuning, float] = {}

    def choose(self, size: Hashable) -> Tuning:
        trial = self._trial
        return trial.challenger if trial and trial.challenges(size) else self.best

    def record(self, size: Hashable, seconds: float) -> None:
        self._clock += seconds
        if self._trial:
            has_won = self._trial.record(size, seconds)
            if has_won is not None:
                self._end_trial(self._trial, has_won)
        elif self._clock >= self._next_trial:
            self._start_trial(max(seconds, TURN_SECONDS))

    def _start_trial(self, turn_seconds: float) -> None:
        """Try the challenger that is most overdue, or else work out when to look again."""
        due = {}
        for other in self._challengers():
            has_fewer = other.threads < self.best.threads
            first = TURNS_BEFORE_FEWER_THREADS * turn_seconds if has_fewer else 0.0
            due[other] = self._retry_at.get(other, first)
        self._next_trial = min(due.values(), default=math.inf)
        if self._next_trial <= self._clock:
            self._trial = Trial(min(due, key=due.__getitem__))

    def _end_trial(self, trial: Trial, has_won: bool) -> None:
        loser = self.best if has_won else trial.challenger
        wait = max(MIN_WAIT_SECONDS, WAIT_PER_SECOND_LOST * trial.seconds_lost)
        self._retry_at[loser], self._trial = self._clock + wait, None
        if has_won:
            self.best = trial.challenger

    def _challengers(self) -> list[Tuning]:
        best = self.best
        others = [best._replace(threads=n) for n in _around(best.threads, self._threads)]
        if self._tunes_streams:  # The best distance depends on the streams, so both vary at once.
            streams = sorted(_around(best.streams, STREAMS), reverse=True)
            distances = _around(best.prefetch_bytes, PREFETCH_BYTES)
            others += [Tuning(best.threads, *pair) for pair in product(streams, distances)]
        return [other for other in others if other != best]


def _around(value: int, values: Sequence[int]) -> list[int]:
    """The value, and then its neighbours in the list."""
    place = values.index(value)
    return [value, *values[max(0, place - 1) : place], *values[place + 1 : place + 2]]


class Trial:
    """In each round the best settings have a turn, and then the challenger has one."""

    def __init__(self, challenger: Tuning) -> None:
        self.challenger = challenger
        self.seconds_lost = 0.0
        self._gains: list[float] = []  # the challenger's, in each round
        self._start_round()

    def _start_round(self) -> None:
        self._reference: defaultdict[Hashable, list[float]] = defaultdict(list)  # times, by size
        self._reference_seconds = 0.0
        self._taken = self._expected = 0.0  # by the challenger; for those passes without it

    def challenges(self, size: Hashable) -> bool:
        return self._reference_seconds >= TURN_SECONDS and size in self._reference

    def record(self, size: Hashable, seconds: float) -> bool | None:
        """Whether the challenger has won, once that is decided."""
        if not self.challenges(size):
            self._reference[size].append(seconds)
            self._reference_seconds += seconds
            return None
        self._taken += seconds
        self._expected += sum(self._reference[size]) / len(self._reference[size])
        if min(self._taken, self._expected) <= 0 or self._taken < TURN_SECONDS:
            return None
        self._gains.append(math.log(self._expected / self._taken))
        self.seconds_lost += self._taken - self._expected
        self._start_round()
        return self._verdict()

    def _verdict(self) -> bool | None:
        rounds = len(self._gains)
        mean = sum(self._gains) / rounds
        if mean < (-CLEAR_LOSS if rounds == 1 else 0):
            return False
        if rounds >= MIN_ROUNDS:
            variance = sum((gain - mean) ** 2 for gain in self._gains) / (rounds - 1)
            if mean > max(MIN_GAIN, 2 * math.sqrt(variance / rounds)):
                return True
        return False if rounds == MAX_ROUNDS else None
