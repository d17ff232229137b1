"""How large a pattern may be. llguidance recurses, and some of its work is quadratic."""

from __future__ import annotations

import re

MAX_LENGTH = 500_000  # characters
MAX_OPERATORS = 5_000  # groups and repetitions
MAX_GRAMMAR_DEPTH = 2_000
MAX_SCHEMA_DEPTH = 500
MAX_PROPERTIES = 1_000  # of one object
MAX_FORCED_BYTES = 100_000  # they are tokenized again for every token


class PatternError(Exception):
    """What is wrong with a pattern. Whoever catches it knows what to call the pattern."""


def require_within(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise PatternError(f"it has {count:,} {what}, and the limit is {limit:,}. Simplify it.")


def require_simple_regex(regex: str) -> None:
    require_within(MAX_LENGTH, len(regex), "characters")
    operators = re.findall(r"\\.|(\(\??|[?*+{])", regex)
    require_within(MAX_OPERATORS, sum(map(bool, operators)), "groups and repetitions")
