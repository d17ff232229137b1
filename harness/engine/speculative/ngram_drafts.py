"""Guessing the next token from n-grams: those of the request's own text, and those of a corpus.

Each source in turn, from the longest match in the text to the shortest context in the corpus, takes
a share of the probability that is left. The constants were fitted to recorded replies of SmolLM2.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from functools import partial

from harness.engine.speculative.costs import Draft
from harness.engine.speculative.ngram_table import MAX_CONTEXT, Followers, NgramTable

LOOKUP_WINDOW = 16_384  # the latest tokens that prompt lookup searches
# By the length of a match, the share of the token that followed its latest occurrence.
MATCH_SHARES = {1: 0.1, 2: 0.3, 3: 0.2, 4: 0.35, 6: 0.25, 8: 0.3, 12: 0.4, 16: 0.5}
UNSEEN_WEIGHT = 0.5  # A token that is not yet in the text is less likely than the corpus says.

# The logit of a guess's acceptance rate is linear in that of its probability. Each request learns
# its own intercepts, so it stops trusting a source that fails, as the corpus does in French.
CORPUS_INTERCEPT, COPY_INTERCEPT, SLOPE = -0.68, -0.09, 0.85
TEMPERATURE_SLOPE, LEARNING_RATE = -0.28, 0.1


class NgramDrafts:
    """The text of one request, and what it has shown of how far each source can be trusted."""

    def __init__(self, prompt: Sequence[int], temperature: float) -> None:
        self.table: NgramTable | None = None
        self._text, self._seen = "", set[int]()
        shift = TEMPERATURE_SLOPE * min(temperature, 2.0)
        self._intercepts = {False: CORPUS_INTERCEPT + shift, True: COPY_INTERCEPT + shift}
        self.extend(prompt[-LOOKUP_WINDOW:])

    def extend(self, tokens: Sequence[int]) -> None:
        self._text = self._text[-LOOKUP_WINDOW:] + _as_characters(tokens)
        self._seen.update(tokens)

    def guess(self, after: Sequence[int]) -> Draft | None:
        """The likeliest token to follow the text and then ``after``."""
        text = self._text + _as_characters(after)
        copies = prompt_lookup(text)
        counted = self.table.followers([*map(ord, text[-MAX_CONTEXT:])]) if self.table else []
        weights: dict[int, float] = {}
        left = 1.0
        for followers in reversed(counted + copies):
            available = left
            for token, share in followers:
                weights[token] = weights.get(token, 0.0) + available * share
                left -= available * share
            left = max(left, 0.0)  # Contexts whose hashes collide can have shares above 1 in all.
        if not weights:
            return None
        for token in weights.keys() - self._seen:
            weights[token] *= UNSEEN_WEIGHT
        token = max(weights, key=weights.__getitem__)
        others = sum(weights.values()) - weights[token] + left
        is_copy = bool(copies) and copies[-1][0][0] == token
        logit = self._intercepts[is_copy] + SLOPE * math.log(
            (weights[token] + 0.01) / (others + 0.01)
        )
        rate = 1 / (1 + math.exp(-logit))
        return Draft(token, rate, partial(self._record, is_copy, rate))

    def _record(self, is_copy: bool, rate: float, accepted: bool) -> None:
        self._intercepts[is_copy] += LEARNING_RATE * (accepted - rate)


def prompt_lookup(text: str) -> list[Followers]:
    """What followed the latest earlier match of the text's end, for ever longer matches."""
    found, end = [], len(text) - 1
    for length, share in MATCH_SHARES.items():
        start = text.rfind(text[-length:], 0, end)
        if start < 0:
            break
        end = start + length
        found.append([(ord(text[end]), share)])
    return found


def _as_characters(tokens: Iterable[int]) -> str:
    """A character for each token, so that ``str.rfind`` can search for n-grams."""
    return "".join([chr(token % (sys.maxunicode + 1)) for token in tokens])
