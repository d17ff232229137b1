"""How to generate."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real

from harness.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_tokens: int | None = 256  # new tokens; None means no limit but the context
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 0.9  # off unless strictly between 0 and 1
    seed: int | None = None  # None draws a fresh one

    def __post_init__(self) -> None:
        limit = self.max_tokens
        if limit is not None and not (isinstance(limit, Integral) and int(limit) >= 0):
            raise UsageError(f"max_tokens must be a whole number from 0 up, not {limit!r}.")
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise UsageError(f"The temperature must be 0 or more, not {self.temperature}.")
        if not isinstance(self.top_p, Real) or math.isnan(self.top_p):
            raise UsageError(f"top_p must be a number from 0 to 1, not {self.top_p}.")
        if self.seed is not None and not isinstance(self.seed, Integral):
            raise UsageError(f"The seed must be a whole number, not {self.seed!r}.")
