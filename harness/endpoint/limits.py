"""What rounding explains. Limits are multiples of its mean error on the same tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from harness.endpoint.reference import Measured
from harness.tokenizer.base import Tokenizer

Precision = Literal["16-bit", "8-bit", "4-bit"]

# docs/checking.md has the measurements behind these.
MEAN_ERROR = 2.0  # of the log-probabilities of all replies
REPLY_ERROR = 4.0  # the median in one reply, since rounding can upset a single position
TOKEN_GAP = 20.0  # by which a token trails the model's best
MEAN_GAP = 1.5  # times the unit's square: a larger error flips more tokens, each by more
# These multiply the limits, whose unit is the error of int8, or for 4 bits that of Q4_0.
SLACK: dict[Precision, float] = {"16-bit": 0.25, "8-bit": 1.0, "4-bit": 0.7}
APPEARANCES = {0.003: "float32", 0.5: "16-bit floats", math.inf: "8-bit integers"}  # by mean error

SHIFT_SHARE = 0.5  # Rounding shifts the likeliest tokens by less than this share of its error.
MIN_SHIFT = 0.01  # nats; a float32 sum over a large vocabulary is biased by less
MIN_UNIT = 1e-3  # nats; servers may round the values that they print


@dataclass(frozen=True)
class Comparison:
    """Some replies beside one reference. Its methods name each fault, by case."""

    measured: Sequence[Measured]
    tokenizer: Tokenizer
    slack: float = 1.0  # It multiplies every limit.

    @property
    def unit(self) -> float:
        return max(MIN_UNIT, float(np.concatenate([it.noise for it in self.measured]).mean()))

    @property
    def error(self) -> float | None:
        """The mean error of the log-probabilities, if the server gave any."""
        errors = np.concatenate([it.errors for it in self.measured])
        return float(errors.mean()) if len(errors) else None

    @property
    def gaps(self) -> list[float]:
        return [gap for it in self.measured for gap in it.gaps[: self.judged_tokens(it)]]

    @property
    def is_within_limits(self) -> bool:
        return not (self.logprob_faults() or self.gap_faults())

    @property
    def shift(self) -> float | None:
        """The mean error that a position's log-probabilities share, if it is beyond chance."""
        shifts = np.concatenate([it.shifts for it in self.measured])
        if not len(shifts):
            return None
        chance = 4 * shifts.std() / math.sqrt(len(shifts))
        limit = MIN_SHIFT + SHIFT_SHARE * (self.error or 0) + chance
        return float(shifts.mean()) if abs(shifts.mean()) > limit else None

    def logprob_faults(self) -> dict[str, str]:
        faults, unit = {}, self.unit
        if (error := self.error) is not None and error > (limit := self.slack * MEAN_ERROR * unit):
            faults["overall"] = f"the mean error is {error:.2g}, over the limit of {limit:.2g}"
        for it in self.measured:
            limit = self.slack * REPLY_ERROR * max(unit, it.noise.mean())
            if len(it.errors) and (error := float(np.median(it.errors))) > limit:
                problem = f"the median error is {error:.2g}, over the limit of {limit:.2g}"
                faults[it.reply.probe.name] = problem
        return faults

    def gap_faults(self) -> dict[str, str]:
        faults, gaps = {}, self.gaps
        limit = MEAN_GAP * (self.slack * self.unit) ** 2 + self.token_limit / max(1, len(gaps))
        if gaps and (mean := np.mean(gaps)) > limit:
            faults["overall"] = (
                f"tokens trail the model's best by {mean:.2g} on average, "
                f"over the limit of {limit:.2g}"
            )
        for it in self.measured:
            for at in np.flatnonzero(it.gaps[: self.judged_tokens(it)] > self.token_limit)[:1]:
                faults[it.reply.probe.name] = (
                    f"token {at} is {self.named(it.reply.tokens[at])}, which trails "
                    f"{self.named(it.best[at])} by {it.gaps[at]:.2g}, "
                    f"over the limit of {self.token_limit:.2g}"
                )
        return faults

    @property
    def token_limit(self) -> float:
        return self.slack * TOKEN_GAP * self.unit

    def judged_tokens(self, it: Measured) -> int:
        """Count the tokens up to where a text may have been split otherwise by the server."""
        tokens, spell = it.reply.tokens, self.tokenizer.token_bytes
        for at in np.flatnonzero(it.gaps).tolist() if it.reply.is_retokenized else ():
            rest, best = b"".join(map(spell, tokens[at:])), spell(it.best[at])
            is_trimmed = at == 0 and rest.lstrip().startswith(best.lstrip())
            if best and (rest.startswith(best) or is_trimmed):
                return int(at)
        return len(tokens)

    def named(self, token: int) -> str:
        text = self.tokenizer.token_bytes(token).decode(errors="replace")
        return repr(text or self.tokenizer.piece(token))
