"""Guessing that the text goes on as it did when it last ended this way."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from harness.generation.speculation.estimates import MATCH_LENGTHS, Chances, Guess

WINDOW = 16_384  # tokens


def as_characters(tokens: Iterable[int]) -> str:
    """A character for each token, so that ``str`` does the searching."""
    return "".join([chr(token % (sys.maxunicode + 1)) for token in tokens])


def copied(text: str, most: int, chances: Chances, least: float = 0.0) -> list[Guess]:
    """What followed the latest of the longest earlier matches of the text's end.

    It ends with the first guess that brings the chance of them all down to ``least``.
    """
    start, end, matched = max(0, len(text) - WINDOW), len(text) - 1, 0
    for length in MATCH_LENGTHS:
        if (found := text.rfind(text[-length:], start, end)) < 0:
            break
        end, matched = found + length, length
    if not matched:
        return []
    following = (text[end : end + most] * most)[:most]  # a match near the end is a loop
    guesses, chance = [], 1.0
    for length, character in enumerate(following, matched):
        guesses.append(Guess(ord(character), chances.at(length)))
        if (chance := chance * guesses[-1].chance.value) <= least:
            break
    return guesses
