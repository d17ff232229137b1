"""The n-gram table of the shipped corpus in a model's own tokens: finding it, and building it.

Building takes seconds, most of them with the GIL held. So it is done by another process,
on idle cores. That process outlives a short command, and leaves the table in the cache folder.
"""

from __future__ import annotations

import gzip
import os
import time
import zlib
from contextlib import suppress
from pathlib import Path

import harness_models
from harness.engine.speculative.ngram_table import VERSION, NgramTable
from harness.errors import HarnessError
from harness.files.paths import expand_user
from harness.tokenizer.base import Tokenizer

CORPUS = Path(harness_models.__file__).with_name("draft_corpus") / "corpus.txt.gz"
PROBE_CHARACTERS = 1000  # A tokenizer is known by its size, and by how it encodes so many.
POLL_SECONDS = 1.0  # between looks for a table that is being built
BUILD_SECONDS = 300.0  # A build that has not ended by then is taken to have died.


class CorpusTable:
    """One model's table. Until it exists, and if it cannot be cached, drafts go without it."""

    def __init__(self) -> None:
        self._table: NgramTable | None = None
        self._path: Path | None = None
        self._next_poll = 0.0

    def get(self, tokenizer: Tokenizer) -> NgramTable | None:
        """The table, if it is cached by now."""
        if self._table is None and time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + POLL_SECONDS
            with suppress(OSError):
                self._path = self._path or table_path(tokenizer)
                self._table = NgramTable.open(self._path)
        return self._table

    def start_build_if_missing(self, tokenizer: Tokenizer) -> None:
        """Call this after a reply, since sending a tokenizer takes tens of milliseconds."""
        self._next_poll = 0.0
        if self.get(tokenizer) is None and self._path:
            with suppress(Exception):  # No request should fail for lack of a table.
                _start_build(tokenizer, self._path)


def ensure_table(tokenizer: Tokenizer) -> None:
    """Build the table now unless it is cached, so that no timing overlaps its build."""
    with suppress(OSError, HarnessError):
        path = table_path(tokenizer)
        if NgramTable.open(path) is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            _build(CORPUS, tokenizer, path)


def table_path(tokenizer: Tokenizer) -> Path:
    """Tokenizers that share a path by chance get worse drafts, but none outside the vocabulary."""
    with gzip.open(CORPUS, "rt", encoding="utf-8") as file:
        probe = _encode(tokenizer, file.read(PROBE_CHARACTERS))
    key = zlib.crc32(CORPUS.read_bytes() + str(probe).encode())
    user_cache = expand_user(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = expand_user(os.environ.get("HARNESS_CACHE") or user_cache / "llama-harness")
    return folder / f"ngrams-v{VERSION}-{tokenizer.vocab_size}-{key:08x}.bin"


def _start_build(tokenizer: Tokenizer, path: Path) -> None:
    """Raises FileExistsError if a marker file shows that some process has lately started one."""
    from harness.system import background  # Few runs need it.

    if not background.can_start_python():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    marker = _marker(path)
    with suppress(FileNotFoundError):
        if abs(time.time() - marker.stat().st_mtime) > BUILD_SECONDS:
            marker.unlink()
    marker.touch(exist_ok=False)
    background.start_when_idle(_build, CORPUS, tokenizer, path)


def _build(corpus: Path, tokenizer: Tokenizer, path: Path) -> None:
    replies = gzip.decompress(corpus.read_bytes()).decode().split("\f")
    NgramTable.count([token for it in replies for token in _encode(tokenizer, it)]).save(path)
    _marker(path).unlink(missing_ok=True)


def _encode(tokenizer: Tokenizer, reply: str) -> list[int]:
    """A reply's tokens, after the newline that ends most chat prompts."""
    try:
        return tokenizer.encode_parts(["\n" + reply], continues=True)
    except HarnessError:  # A byte tokenizer may lack some of its characters.
        return []


def _marker(path: Path) -> Path:
    return path.with_suffix(".building")
