"""The encoder contract: a pass over whole texts, with no causal mask and no KV cache.

A backend that declares the feature "encoder" returns an Encoder from ``Backend.encoder``. It gives
the last layer's output. Pooling, normalising and a reranker's head are the core's.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Config
from harness.errors import BackendError, UsageError
from harness.system.resources import SharedResource

__all__ = ["Encoder", "EncoderInput", "PackedTexts"]


class EncoderInput(NamedTuple):
    """One text, or one pair of texts, with its special tokens."""

    tokens: Sequence[int]
    types: Sequence[int] | None = None  # each token's type: 1 in a pair's second text, and else 0


class PackedTexts(NamedTuple):
    """Checked texts, one after another with no padding. Each starts at position 0."""

    tokens: NDArray[np.int32]  # (tokens,)
    types: NDArray[np.int32]  # (tokens,)
    starts: NDArray[np.int32]  # (texts + 1,): text i is tokens[starts[i] : starts[i + 1]]


class Encoder(SharedResource):
    """A loaded encoder. Calls from several threads take turns."""

    def __init__(self, config: Config) -> None:
        super().__init__("The model is closed. Load it again.")
        assert config.encoder
        self.config, self._n_types = config, config.encoder.n_token_types

    @abstractmethod
    def compute(self, texts: PackedTexts, first_only: bool) -> Any:
        """Return the rows of ``encode`` as contiguous float32 values, in a fresh buffer."""

    def encode(
        self, texts: Sequence[EncoderInput], first_only: bool = False
    ) -> NDArray[np.float32]:
        """The last layer's output for every token in order, (tokens, dim).

        With ``first_only`` it is that of each text's first token, (texts, dim).
        """
        packed = self._packed(texts)
        rows, dim = len(texts) if first_only else len(packed.tokens), self.config.dim
        with self._lock:
            self._require_open()
            values = np.frombuffer(self.compute(packed, first_only) if rows else b"", np.float32)
        if values.size != rows * dim:
            raise BackendError(
                f"The backend returned {values.nbytes:,} bytes, but {rows:,} rows of {dim:,} "
                "float32 values were asked for."
            )
        return values.reshape(rows, dim)

    def _packed(self, texts: Sequence[EncoderInput]) -> PackedTexts:
        starts, context = np.zeros(len(texts) + 1, np.int32), self.config.seq_len
        lengths = [len(text.tokens) for text in texts]
        if lengths and not 1 <= min(lengths) <= max(lengths) <= context:
            raise UsageError(f"An encoder's text has from 1 to {context:,} tokens.")
        np.cumsum(lengths, out=starts[1:])
        tokens = np.fromiter(chain.from_iterable(text.tokens for text in texts), np.int64)
        types = np.zeros(len(tokens), np.int64)
        for index, text in enumerate(texts):
            if text.types is not None:
                if len(text.types) != lengths[index]:
                    raise UsageError("A text needs one token type for each token.")
                types[starts[index] : starts[index + 1]] = text.types
        limits = ("Token", tokens, self.config.vocab_size), ("Token type", types, self._n_types)
        for name, ids, limit in limits:
            if (wrong := ids[(ids < 0) | (ids >= limit)]).size:
                raise UsageError(f"{name} {wrong[0]} is not one of this model's {limit:,}.")
        return PackedTexts(tokens.astype(np.int32), types.astype(np.int32), starts)
