"""Tokens on disk, mapped into memory.

NAME.tokens holds the ids, NAME.starts where each document starts, and NAME.json, which is
written last, says what they were made from.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.files.atomic import atomic_write
from harness.text.tokenizer import Tokenizer
from harness.training.data.encoding import Ids

VERSION = 1
_POSITION = "<i8"


@dataclass(frozen=True)
class Stream:
    """A corpus as tokens."""

    tokens: NDArray[Any]
    starts: NDArray[np.int64]  # ascending
    digest: str  # of the tokens
    tally: Mapping[str, int]  # whatever was counted while tokenising


class TokenCache:
    def __init__(
        self, stem: Path, text_digest: str, tokenizer: Tokenizer, opener: int | None = None
    ) -> None:
        """A document starts at BOS, or at ``opener``, an id beyond any vocabulary."""
        self._tokens, self._starts, self._index = map(
            stem.with_suffix, (".tokens", ".starts", ".json")
        )
        self._opener = opener or (-1 if tokenizer.bos_id is None else tokenizer.bos_id)
        self._dtype = "<u2" if (opener or tokenizer.vocab_size) <= 1 << 16 else "<u4"
        files = hashlib.sha256(b"".join(data for _, data in sorted(tokenizer.files.items())))
        self._origin = {"version": VERSION, "text": text_digest, "tokenizer": files.hexdigest()}

    def read(self) -> Stream | None:
        """None if the cache is missing, cut short, or made from something else."""
        try:
            index = json.loads(self._index.read_bytes())
            return self._open(index) if index["origin"] == self._origin else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def write(self, blocks: Iterable[Ids], tally: Mapping[str, int] | None = None) -> Stream:
        """``tally`` is read once the blocks have run out."""
        digest, n_tokens, n_starts = hashlib.sha256(), 0, 0
        self._index.unlink(missing_ok=True)
        with atomic_write(self._tokens) as tokens, atomic_write(self._starts) as starts:
            for ids in blocks:
                stored, found = ids.astype(self._dtype), np.flatnonzero(ids == self._opener)
                tokens.write(stored.data)
                digest.update(stored.data)
                starts.write((found + n_tokens).astype(_POSITION).data)
                n_tokens, n_starts = n_tokens + len(ids), n_starts + len(found)
        index = {
            "origin": self._origin,
            "tokens": n_tokens,
            "starts": n_starts,
            "digest": digest.hexdigest(),
            "tally": tally or {},
        }
        with atomic_write(self._index) as file:
            file.write(json.dumps(index).encode())
        return self._open(index)

    def _open(self, index: dict[str, Any]) -> Stream:
        tokens = _mapped(self._tokens, self._dtype, index["tokens"])
        starts = _mapped(self._starts, _POSITION, index["starts"])
        return Stream(tokens, starts, index["digest"], index.get("tally", {}))


def _mapped(path: Path, dtype: str, count: int) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r", shape=(count,))) if count else np.empty(0, dtype)
