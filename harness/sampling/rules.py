"""What each sampling value may be, for the keywords of ``generate`` and for the samplers alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from harness.errors import UsageError


class Rule(NamedTuple):
    expected: str  # completes "It must be ..."
    holds: Callable[[Any], bool]

    def require(self, name: str, value: Any) -> None:
        if not self.holds(value):
            raise UsageError(f"{name} must be {self.expected}, not {value!r:.80}.")


def number(expected: str, low: float, high: float, kind: type = Real) -> Rule:
    def holds(value: Any) -> bool:
        exact = value.item() if isinstance(value, np.generic) else value  # bounds overflow float16
        return isinstance(value, kind) and bool(low <= exact <= high)

    return Rule(expected, holds)


WHOLE = number("a whole number", -math.inf, math.inf, Integral)
COUNT = number("a whole number from 0 up", 0, math.inf, Integral)
POSITIVE_COUNT = number("a whole number from 1 up", 1, math.inf, Integral)
SHARE = number("a number from 0 to 1", 0, 1)
TEMPERATURE = number("0 or more, up to 1e30", 0, 1e30)
TOP_P = number(SHARE.expected, -math.inf, math.inf)  # as in llama2.c, anything outside is off
PENALTY = number("a number from 0.001 to 1,000", 1e-3, 1e3)
ADDED_PENALTY = number("a number from -2 to 2", -2, 2)
SURPRISE = number("a surprise from 0 to 100 bits", 0, 100)
TOKEN_ID = number("a token id", 0, 2**31, Integral)
BIAS = number("a number up to 1e30", -math.inf, 1e30)
