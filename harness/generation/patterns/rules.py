"""A grammar as flat rules: a group is a rule of its own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

ROOT = "root"

Ranges = tuple[tuple[int, int], ...]  # both ends are included


@dataclass(frozen=True)
class Characters:
    """One character, by its code point. Without ranges it matches nothing."""

    ranges: Ranges


@dataclass(frozen=True)
class Tokens:
    """One whole token, by its id or its spelling."""

    named: Ranges | str
    negated: bool = False


@dataclass(frozen=True)
class Repeat:
    rule: str
    least: int
    most: int | None


Item = Characters | Tokens | Repeat | str  # a string is the name of a rule
Alternative = tuple[Item, ...]
Rules = dict[str, list[Alternative]]


def references(alternatives: Iterable[Alternative]) -> list[str]:
    """The rules that these use, once for each use."""
    return [
        item if isinstance(item, str) else item.rule
        for alternative in alternatives
        for item in alternative
        if isinstance(item, str | Repeat)
    ]


def edges(rules: Rules) -> dict[str, list[str]]:
    return {name: references(alternatives) for name, alternatives in rules.items()}


def add_rule(rules: Rules, alternatives: list[Alternative]) -> str:
    """Give them a name that no user's rule can have."""
    name = f"({len(rules)})"
    while name in rules:  # rules were removed
        name += "'"
    rules[name] = alternatives
    return name
