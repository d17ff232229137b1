"""Encoding a text that may be huge, in bounded memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

from harness.errors import PromptTooLong
from harness.tokenizer.base import Tokenizer

BLOCK = 1 << 16  # characters
MARGIN = 256  # characters on each side of a cut that are encoded to test it
# A text is refused if so many times the usual characters still do not fill a limit of tokens.
MAX_SPARSE_GROWTH = 63
TO_LAST_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)  # No token spans the gap between two words.
_BREAK = re.compile(r"(?<=\S)(?=\s)|(?<=\w)(?=\W)")


def reject_huge_prompt(tokenizer: Tokenizer, text: str, context: int) -> None:
    """Raise PromptTooLong if a prefix of a huge text already overflows the context."""
    size = max(BLOCK, 8 * context)
    while size < len(text):
        if len(tokenizer.encode(text[:size])) > context + MARGIN:
            raise PromptTooLong(
                f"The prompt is {len(text):,} characters long, far more than the model's context "
                f"of {context:,} tokens holds. Shorten it."
            )
        size *= 4


def encode_in_blocks(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """Yield the ids of ``tokenizer.encode(text)``, one block of text at a time."""
    start = 0
    while True:
        end = _safe_cut(tokenizer, text, start + BLOCK)
        if start:
            yield tokenizer.encode_parts(tokenizer.split(text[start:end]), continues=True)
        else:
            yield tokenizer.encode(text[:end])
        if end == len(text):
            return
        start = end


def _safe_cut(tokenizer: Tokenizer, text: str, start: int) -> int:
    """Return a position from ``start`` on at which cutting the text changes no token."""

    def ids(first: int, end: int) -> list[int]:
        return tokenizer.encode_parts(tokenizer.split(text[first:end]), continues=True)

    for first in range(start, len(text), BLOCK):
        for found in islice(_BREAK.finditer(text, first, first + BLOCK), 16):
            left, cut, right = found.start() - MARGIN, found.start(), found.start() + MARGIN
            if ids(left, cut) + ids(cut, right) == ids(left, right):
                return cut
    return len(text)


def encode_starts(tokenizer: Tokenizer, texts: list[str], limit: int) -> list[list[int]]:
    """As ``tokenizer.encode_batch``, but a text of over ``limit`` tokens may lose later ones.

    Only as much of a huge text is encoded as it takes to pass the limit.
    """

    def start(text: str, size: int) -> str:
        """Cut at the end of a word, if one is near, since all of a word decides its tokens."""
        space = text.find(" ", size, size + BLOCK)
        return text[: size + BLOCK if space < 0 else space]

    size = 8 * (limit + MARGIN)
    encoded = tokenizer.encode_batch([it if len(it) <= size else start(it, size) for it in texts])
    for index, text in enumerate(texts):
        end = size
        while end < len(text) and len(encoded[index]) <= limit + MARGIN:
            if end > MAX_SPARSE_GROWTH * size:
                raise PromptTooLong(
                    f"A text is {len(text):,} characters long, and its first {end:,} hold almost "
                    "no tokens. Remove its padding or binary data."
                )
            end *= 4
            [encoded[index]] = tokenizer.encode_batch([start(text, end)])
    return encoded
