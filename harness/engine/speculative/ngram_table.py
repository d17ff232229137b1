"""A table of the tokens that most often follow each context of 1 to 4 tokens, and its file.

The table is a sorted array of 64-bit entries. From its highest bits, an entry holds the hash of a
context, a probability and a token. The file is a header and then the entries, little-endian.
"""

from __future__ import annotations

import mmap
import struct
import zlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.files.atomic import write_file

VERSION = 1
MAGIC, HEADER = b"HARNESS-NGRAMS\0\0", struct.Struct("<16sII")  # the version; the entries' CRC-32

MAX_CONTEXT = 4
MAX_FOLLOWERS = 4  # entries for one context
DISCOUNT = 0.7  # Absolute discounting takes this from each count, for shorter contexts to share.

TOKEN_BITS, PROBABILITY_BITS = 20, 8
TOKEN_MASK, PROBABILITY_MASK = (1 << TOKEN_BITS) - 1, (1 << PROBABILITY_BITS) - 1
CONTEXT_STEP = 1 << (TOKEN_BITS + PROBABILITY_BITS)
CONTEXT_MASK = (1 << 64) - CONTEXT_STEP
MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio

Followers = list[tuple[int, float]]  # tokens with their probabilities, which sum to less than 1


class NgramTable:
    def __init__(self, entries: NDArray[np.uint64]) -> None:
        self._entries = entries.data  # A memoryview is much quicker to index than an array.

    @classmethod
    def count(cls, tokens: Sequence[int]) -> NgramTable:
        return cls(np.sort(np.concatenate([*_entries(np.array(tokens, np.uint64))])))

    @classmethod
    def open(cls, path: Path) -> NgramTable | None:
        """Map a file. None if it is missing, damaged or of another version."""
        try:
            with path.open("rb") as file:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            entries = np.frombuffer(pages, np.uint64, offset=HEADER.size)
        except (OSError, ValueError):
            return None
        return cls(entries) if pages[: HEADER.size] == _header(entries.data) else None

    def save(self, path: Path) -> None:
        write_file(path, _header(self._entries) + self._entries.tobytes())

    def followers(self, context: Sequence[int]) -> list[Followers]:
        """What follows the last token of ``context``, its last two, and so on while any does."""
        entries, found, hashed = self._entries, [], 0
        for token in context[: -MAX_CONTEXT - 1 : -1]:
            hashed = (hashed + token + 1) * MULTIPLIER % (1 << 64)
            first = hashed & CONTEXT_MASK
            start = bisect_left(entries, first)
            followers = [
                (entry & TOKEN_MASK, (entry >> TOKEN_BITS & PROBABILITY_MASK) / PROBABILITY_MASK)
                for entry in entries[start : start + MAX_FOLLOWERS]
                if entry < first + CONTEXT_STEP
            ]
            if not followers:
                break
            found.append(followers)
        return found


def _entries(tokens: NDArray[np.uint64]) -> Iterator[NDArray[np.uint64]]:
    """Yield the entries for each length of context."""
    hashed = np.zeros_like(tokens)  # of the context before each of tokens[length:]
    for length in range(1, MAX_CONTEXT + 1):
        hashed = (hashed[1:] + tokens[:-length] + 1) * MULTIPLIER
        ngrams = (hashed & CONTEXT_MASK) | (tokens[length:] & TOKEN_MASK)
        ngrams, counts = np.unique(ngrams, return_counts=True)
        _, starts, context = np.unique(
            ngrams & CONTEXT_MASK, return_index=True, return_inverse=True
        )
        totals = np.bincount(context, counts)[context]
        probabilities = (PROBABILITY_MASK * (counts - DISCOUNT) / totals).astype(np.uint64)
        ranks = np.empty_like(counts)  # within a context, from its commonest follower
        ranks[np.lexsort((-counts, context))] = np.arange(len(counts)) - starts[context]
        is_kept = ranks < MAX_FOLLOWERS
        if length == MAX_CONTEXT:  # Those seen once would be a third of the table, and add little.
            is_kept &= totals > 1
        yield np.bitwise_or(ngrams, probabilities << TOKEN_BITS)[is_kept]


def _header(entries: memoryview) -> bytes:
    return HEADER.pack(MAGIC, VERSION, zlib.crc32(entries))
